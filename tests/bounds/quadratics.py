"""Problems whose errors are known exactly, to hold the bounds against."""

from dataclasses import dataclass

import numpy as np

from polyak.bounds import Assumptions


@dataclass
class Quadratic:
    """fₖ(θ) = aθ²/2 + εθ in one dimension, where (a, ε) is one of a few equally likely pairs and E ε = 0."""

    curvatures: np.ndarray
    noises: np.ndarray
    start: float

    @classmethod
    def random(cls, rng):
        curvatures = rng.uniform(0, 1, 4) ** rng.choice([0, 1, 6]) * 10 ** rng.uniform(-1, 1)
        noises = rng.normal(size=4) * rng.choice([0, 0.1, 1, 10])
        return cls(curvatures, noises - noises.mean(), rng.choice([0, 0.1, 1, 10]))

    def assumptions(self, smooth_samples=True):
        a, noises = self.curvatures, self.noises
        L = a.max() if smooth_samples else np.sqrt(np.mean(a**2))
        return Assumptions(
            delta0=self.start**2,
            mu=min(a.mean(), L),
            L=L,
            sigma=np.sqrt(np.mean(noises**2)),
            M=0,
            trace=np.mean(noises**2) / a.mean() ** 2,
            smooth_samples=smooth_samples,
        )

    def paired(self):
        """The same problem with mini-batches of two."""
        a, noises = (np.add.outer(x, x).ravel() / 2 for x in (self.curvatures, self.noises))
        return Quadratic(a, noises, self.start)

    def errors(self, steps, average_from=0):
        """Every quantity after each step, from the second moments of (θ, the sum of the iterates, 1)."""
        state = np.array([self.start, 0, 1])
        moments, last, average = np.outer(state, state), [], []
        moves = np.tile(np.eye(3), (len(self.noises), 1, 1))
        for k, gamma in enumerate(steps, 1):
            moves[:, 0, 0], moves[:, 0, 2] = 1 - gamma * self.curvatures, -gamma * self.noises
            moves[:, 1, 0] = k > average_from
            moments = (moves @ moments @ moves.transpose(0, 2, 1)).mean(axis=0)
            last.append(moments[0, 0])
            average.append(moments[1, 1] / max(k - average_from, 1) ** 2)
        last, average, half = np.array(last), np.array(average), self.curvatures.mean() / 2
        return {"dist2_last": last, "dist2_avg": average, "gap_last": half * last, "gap_avg": half * average}


def errors_over_all_paths(f, slope, noise, start, steps, radius=np.inf):
    """Every quantity after each step, when the gradient is slope(θ) ± noise and f is least at f(0) = 0."""
    theta, total, rows = np.array([float(start)]), np.zeros(1), []
    for k, gamma in enumerate(steps, 1):
        total = np.repeat(total + theta, 2)
        theta = np.clip((theta - gamma * slope(theta))[:, None] + [gamma * noise, -gamma * noise], -radius, radius)
        theta = theta.ravel()
        rows.append([np.mean(theta**2), np.mean((total / k) ** 2), np.mean(f(theta)), np.mean(f(total / k))])
    return dict(zip(["dist2_last", "dist2_avg", "gap_last", "gap_avg"], np.transpose(rows), strict=True))


def huber(width):
    """The Huber function and its slope."""

    def f(theta):
        return np.where(np.abs(theta) <= width, theta**2 / 2, width * (np.abs(theta) - width / 2))

    return f, lambda theta: np.clip(theta, -width, width)


def power_steps(C, alpha, n):
    return C * np.arange(1.0, n + 1) ** -alpha
