"""A bound held to a limit. It passes or fails only when the whole interval is on one side, and else waits."""

from interlock.gates.result import Check
from interlock.gates.statistics.blocks import Estimate

UNDECIDED = "more traffic is needed to tell"


def at_most(code: str, what: str, estimate: Estimate, limit: float, subject: str = "", form: str = ".4g") -> Check:
    passed, failed = estimate.high <= limit, estimate.low > limit
    verdict = "within" if passed else "above" if failed else "not yet clear of"
    return _check(code, what, estimate, f"{verdict} the limit {limit:{form}}", limit, subject, form, passed, failed)


def at_least(code: str, what: str, estimate: Estimate, limit: float, subject: str = "", form: str = ".1%") -> Check:
    passed, failed = estimate.low >= limit or limit <= 0, estimate.high < limit
    verdict = "above" if passed else "below" if failed else "not yet clear of"
    return _check(code, what, estimate, f"{verdict} the minimum {limit:{form}}", limit, subject, form, passed, failed)


def between(code: str, what: str, estimate: Estimate, low: float, high: float, subject: str = "") -> Check:
    """For coverage. As in the calibration gate, too much is harmless enough to need no bound."""
    passed, failed = low <= estimate.low and estimate.value <= high, estimate.high < low or estimate.low > high
    verdict = "inside" if passed else "outside" if failed else "not yet clear of the ends of"
    limit = low if estimate.value < (low + high) / 2 else high
    band = f"{verdict} {max(low, 0):.1%} to {min(high, 1):.1%}"
    return _check(code, what, estimate, band, limit, subject, ".1%", passed, failed)


def enough(code: str, have: float, need: float, message: str) -> Check:
    return Check(code, have >= need, message, have, need, blocked=have < need)


def _check(
    code: str,
    what: str,
    estimate: Estimate,
    verdict: str,
    limit: float,
    subject: str,
    form: str,
    passed: bool,
    failed: bool,
) -> Check:
    bounds = f"{estimate.value:{form}} (bounds {estimate.low:{form}} to {estimate.high:{form}})"
    message = f"{subject}{': ' if subject else ''}{what} is {bounds}, {verdict}"
    blocked = not (passed or failed)
    return Check(
        code, passed, f"{message}; {UNDECIDED}" if blocked else message, estimate.value, limit, subject, blocked
    )
