"""Bring the theorems of `polyak.bounds` to a data set: measure their constants, and bound a run of SGD."""

from polyak.api.guarantees.measure import constants
from polyak.api.guarantees.report import Constant, DataConstants
from polyak.api.guarantees.runs import Guarantee, guarantee

__all__ = ["Constant", "DataConstants", "Guarantee", "constants", "guarantee"]
