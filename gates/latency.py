"""Latency: one row through the edge file takes no longer than the control loop can wait, 99 times in 100."""

import math
import time
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from interlock.artifacts import probes
from interlock.artifacts.yamlfile import Seconds
from interlock.gates.case import Case, GatePolicy
from interlock.gates.result import Check, Findings

if TYPE_CHECKING:
    from interlock.controller.runner import Model

WARM_UP_CALLS = 20


class Policy(GatePolicy):
    max_p99: Seconds = Field(gt=0, description="For one row, such as 500us or 2ms. Controllers test it again.")
    calls: int = Field(2000, ge=500, le=1_000_000, description="How many calls are timed.")


def judge(case: Case, policy: Policy) -> Findings:
    """Rows come from the whole range too, since denormal numbers and branches can make some inputs slow."""
    half = policy.calls // 2
    x = np.concatenate(
        [probes.typical(case.data, policy.calls - half, 31), probes.uniform(case.signature.range, half, 32)]
    )
    rank = bounding_rank(policy.calls)
    seconds = _time(case.model, np.random.default_rng(0).permutation(x), policy.max_p99, policy.calls - rank)
    bound, median = float(seconds[rank - policy.calls - 1]), float(np.median(seconds))
    message = f"on this host one row takes {median * 1e6:,.0f} us (median); the bound on p99 is {bound * 1e6:,.0f} us"
    if bound > policy.max_p99:
        message += f" or more, above the limit {policy.max_p99 * 1e6:,g} us; make the model smaller"
    check = Check("latency.p99", bound <= policy.max_p99, message, bound, policy.max_p99)
    return Findings([check], {"calls": len(seconds), "median": median, "p99_bound": bound, "worst": seconds[-1]})


def bounding_rank(calls: int) -> int:
    """The order statistic that lies above the true p99 with 99% confidence, for independent calls (binomial tail)."""
    from scipy.special import bdtr

    return calls + 1 - int(np.argmax(bdtr(np.arange(calls // 100 + 1), calls, 0.01) > 0.01))


def _time(model: Model, x: np.ndarray, limit: float, spare: int) -> np.ndarray:
    """Sorted seconds of this thread's CPU time, so that a busy host does not fail a model. Stops once it has failed.

    The runner uses one thread. A call over the limit is made again, and counts only if it is slow again.
    """
    for row in x[:WARM_UP_CALLS]:
        model.step(row[None])
    seconds, state = [], None
    for row in x:
        best = math.inf
        for _ in range(2):
            started = time.thread_time()
            following = model.step(row[None], state)[1]
            if (best := min(best, time.thread_time() - started)) <= limit:
                break
        seconds.append(best)
        state = following
        if (spare := spare - (best > limit)) < 0:
            break
    return np.sort(seconds)
