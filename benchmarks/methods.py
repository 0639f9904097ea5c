"""Draw every method's gap against passes on the raw flights data, for docs/methods.md."""

import warnings
from pathlib import Path

import problems

import polyak
from polyak.solvers.textbook.settings import METHODS

X, y = problems.flights()
X, y = X[::7], y[::7]  # small enough that every run is watched on all rows at no cost in passes
warnings.simplefilter("ignore", polyak.ConvergenceWarning)
models = {"auto": polyak.fit(X, y, l2=1 / len(y), tol=1e-10)}
models |= {name: polyak.fit(X, y, l2=1 / len(y), method=name, passes=40, tol=1e-10) for name in METHODS}
first, *others = models.values()
figure = first.plot(*others, labels=list(models))
figure.axes[0].set_ylim(1e-10, 3)
figure.savefig(Path(__file__).resolve().parents[1] / "docs" / "figures" / "methods.png", dpi=110)
