"""What a user meant by a name that does not exist."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from polyak.errors import InputError, formula_hint

_MOST_COMPARED = 5000  # names; a search among more would hold up the message

# What scikit-learn, R, statsmodels and pandas call our options, where spelling alone would not find them.
_OTHER_NAMES = {
    "loss": ("family", "objective", "link", "quantile"),
    "l2": ("alpha", "C", "lambda", "lambda_", "penalty", "l1_ratio", "ridge"),
    "l1": ("alpha", "lambda", "lambda_", "penalty", "l1_ratio", "lasso"),
    "lower": ("positive",),
    "target": ("label", "response"),
    "weights": ("sample_weight", "freq_weights", "var_weights"),
    "formula": ("fml", "fe", "absorb", "random"),
    "missing": ("na_action", "dropna"),
    "separator": ("sep", "delimiter"),
    "inference": ("cov_type", "vcov"),
    "cluster": ("groups",),
    "method": ("solver", "optimizer", "learning_rate", "lr", "eta0"),
    "passes": ("max_iter", "maxiter", "n_iter", "epochs"),
    "start": ("warm_start", "start_params"),
    "seed": ("random_state",),
    "threads": ("n_jobs",),
    "progress": ("verbose",),
}
# The same for the values of options, in lower case.
_OTHER_VALUES = {
    "squared": ("gaussian", "normal", "ols", "mse", "squared_error", "linear"),
    "logistic": ("logit", "log_loss", "log", "bernoulli", "binary", "quasibinomial"),
    "softmax": ("multinomial", "multiclass", "mnlogit"),
    "poisson": ("quasipoisson", "negative_binomial", "negbin", "nb"),  # whose robust error bars allow for the rest
    "quantile": ("mae", "absolute_error", "pinball"),
    "classical": ("iid", "nonrobust", "ols"),
    "robust": ("hetero", "hc1", "hc2", "hc3", "sandwich"),
}


class UnknownOptionError(InputError, TypeError):
    """A keyword that no option has."""


def meant_by(guess: str, known: Collection[str]) -> list[str]:
    """Return those of the known options that other tools call by this name."""
    return [name for name, others in _OTHER_NAMES.items() if guess in others and name in known]


def refuse_unknown(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            meant = " or ".join(map(repr, meant_by(name, known)))
            hint = f"; did you mean {meant}?" if meant else suggestion(name, known)
            raise UnknownOptionError(f"there is no option `{name}`{hint}")


def given_data(first: Any, options: dict[str, Any]) -> Any:
    """Return the data, given first or by name. Python's own refusal of `fit("y ~ x", data=d)` would not say why."""
    if "data" not in options:
        if first is None:
            raise InputError("give the data as the first argument, or as `data`")
        return first
    if first is not None:
        raise InputError(f"give the data once{formula_hint(first) if isinstance(first, str) else ''}")
    return options.pop("data")


def value_hint(guess: object, accepts: Callable[[str], bool]) -> str:
    """Suggest the value that an option accepts in place of this one, if another tool or letter case explains it."""
    word = (text := guess if isinstance(guess, str) else "").lower()
    meant = filter(accepts, [word, *(value for value, others in _OTHER_VALUES.items() if word in others)])
    return next((f"; did you mean {value!r}?" for value in meant if value), formula_hint(text))


def suggestion(word: object, choices: Sequence[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(str(word), choices[:_MOST_COMPARED], 1)
    return f"; did you mean {close[0]!r}?" if close else ""
