"""When a kernel fit may stop."""

from dataclasses import dataclass

import numpy as np

from polyak.errors import InputError
from polyak.solvers.monitor import Monitor, Solution

# At a well-chosen l2 the penalty is about (degrees of freedom)/2n, which is also the loss that sampling noise costs on
# new rows. A pass over a large kernel matrix is too dear to spend on errors far below that.
SHARE_OF_PENALTY = 0.1


@dataclass(frozen=True)
class Goal:
    monitor: Monitor
    share: float = 0.0  # a gap of this share of the penalty also counts as converged

    def met(self, gap: float, objective: float, penalty: float) -> bool:
        return bool(gap <= max(self.monitor.allowance(objective), self.share * penalty))

    def solution(
        self, theta: np.ndarray, gap: float, objective: float, penalty: float, method: str, stuck: bool
    ) -> Solution:
        if not np.isfinite(objective + gap):
            raise InputError("the kernel gave NaN or infinity; check its function, or scale the columns")
        converged = self.met(gap, objective, penalty)
        if gap <= self.monitor.allowance(objective):
            reason = "the gap is within the tolerance"
        elif converged:
            reason = f"the gap is under {self.share:.0%} of the penalty, the scale of the sampling error"
        else:
            reason = "the gap stopped falling; a larger l2 converges faster" if stuck else "the passes ran out"
        relative = self.monitor.relative(gap, objective)
        return Solution(theta, objective, relative, False, converged, reason, method, details={"penalty": penalty})
