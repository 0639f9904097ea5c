"""Bounds on the error of SGD after any finite number of steps, after Bach and Moulines (2011, 2013), and a planner.

>>> known = Assumptions(delta0=1, mu=0.1, L=1, sigma=1)
>>> print(bound(known, steps=(1, 0.5), n=10_000))
E‖θ_n − θ*‖² ≤ 0.0864983 at n = 10,000 (Theorem 1, recursion)
"""

from polyak.bounds.assumptions import Assumptions
from polyak.bounds.evaluate import Bound, Curve, bound, curve
from polyak.bounds.planner import Plan, plan
from polyak.bounds.rates import cramer_rao, rate
from polyak.bounds.regimes import step_warnings
from polyak.bounds.steps import PowerLaw
from polyak.bounds.theorems import THEOREMS, Theorem

__all__ = [
    "THEOREMS",
    "Assumptions",
    "Bound",
    "Curve",
    "Plan",
    "PowerLaw",
    "Theorem",
    "bound",
    "cramer_rao",
    "curve",
    "plan",
    "rate",
    "step_warnings",
]
