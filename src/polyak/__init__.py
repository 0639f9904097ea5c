"""Convex models on raw data of any size, by stochastic approximation.

Names are imported on first use, so that the command line starts at once and nobody pays for what they leave alone.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from polyak.io import fork as _fork  # noqa: F401  (it must be watching before any fork)

if TYPE_CHECKING:
    from polyak import bounds as bounds
    from polyak import estimators as estimators
    from polyak import kernels as kernels
    from polyak.api.fit import fit as fit
    from polyak.api.guarantees import constants as constants
    from polyak.api.guarantees import guarantee as guarantee
    from polyak.api.online import Online as Online
    from polyak.api.paths import path as path
    from polyak.engine.loss import Loss as Loss
    from polyak.engine.losses import Huber as Huber
    from polyak.engine.losses import Quantile as Quantile
    from polyak.engine.losses import RidgedLogistic as RidgedLogistic
    from polyak.engine.losses import Tweedie as Tweedie
    from polyak.errors import ConvergenceWarning as ConvergenceWarning
    from polyak.errors import DivergenceError as DivergenceError
    from polyak.errors import InputError as InputError
    from polyak.errors import SkippedDataWarning as SkippedDataWarning
    from polyak.errors import UnseenLevelWarning as UnseenLevelWarning
    from polyak.errors import UnusualValueWarning as UnusualValueWarning
    from polyak.model.comparison import compare as compare
    from polyak.model.model import Model as Model
    from polyak.model.model import load as load
    from polyak.solvers.textbook.minimize import minimize as minimize
    from polyak.solvers.textbook.settings import SAG as SAG
    from polyak.solvers.textbook.settings import SAGA as SAGA
    from polyak.solvers.textbook.settings import SGD as SGD
    from polyak.solvers.textbook.settings import AdaGrad as AdaGrad
    from polyak.solvers.textbook.settings import GradientAveraging as GradientAveraging
    from polyak.solvers.textbook.settings import Momentum as Momentum

__version__ = "0.1.0"

_HOMES = {
    "engine.loss": ["Loss"],
    "engine.losses": ["Huber", "Quantile", "RidgedLogistic", "Tweedie"],
    "errors": [
        "ConvergenceWarning",
        "DivergenceError",
        "InputError",
        "SkippedDataWarning",
        "UnseenLevelWarning",
        "UnusualValueWarning",
    ],
    "api.fit": ["fit"],
    "api.guarantees": ["constants", "guarantee"],
    "api.online": ["Online"],
    "api.paths": ["path"],
    "solvers.textbook.minimize": ["minimize"],
    "solvers.textbook.settings": ["SGD", "Momentum", "GradientAveraging", "AdaGrad", "SAG", "SAGA"],
    "model.comparison": ["compare"],
    "model.model": ["Model", "load"],
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}
_PACKAGES = ("bounds", "estimators", "kernels")
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"polyak.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'polyak' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"polyak.{_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted([*_MODULES, *_PACKAGES, "__version__"])
