"""Bring the theorems of `polyak.bounds` to a data set: measure their constants, and bound a run of SGD."""

from polyak.fitting.guarantees.measure import constants
from polyak.fitting.guarantees.report import Constant, DataConstants
from polyak.fitting.guarantees.runs import Guarantee, guarantee

__all__ = ["Constant", "DataConstants", "Guarantee", "constants", "guarantee"]
