"""The model's stated uncertainty can be believed: its reliability curve stays in a band, and it is sharp."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field, field_validator

from interlock.artifacts.yamlfile import Fraction
from interlock.gates.abstention import thresholds_in_force
from interlock.gates.calibration_curves import (
    TAIL_SIGMAS,
    Acting,
    Confidences,
    Intervals,
    Region,
    extreme_regions,
    measure_confidences,
    measure_intervals,
)
from interlock.gates.case import Case
from interlock.gates.holdout import GUARD, HoldoutPolicy, obstacles, rows_needed
from interlock.gates.result import Check, Findings
from interlock.gates.statistics.blocks import Blocks, Estimate

MIN_BIN_ROWS = 30
WIDE, NARROW = 0.9, 0.5  # the levels that are tested in each region
CENTRE = 0.8
# Regions and confidence bins are many and can be small, so one fails only when it is shown to be wrong, this surely.
SURELY = 0.999


class Policy(HoldoutPolicy):
    confidence: float = Field(0.95, ge=0.8, le=0.999, description="Of each one-sided bound.")
    levels: tuple[Fraction, ...] = Field(
        (0.5, 0.68, 0.8, 0.9, 0.95), min_length=1, max_length=50, description="The central intervals that are tested."
    )
    tolerance: Fraction = Field(0.10, description="How far coverage may lie from nominal, on either side.")
    bin_tolerance: Fraction = Field(0.20, description="The same, in each bin of sigma or confidence.")
    centre_allowance: float = Field(
        0.10,
        ge=0,
        lt=1,
        description="Extra room above nominal at levels under 0.8, where heavy tails crowd the centre.",
    )
    sigma_bins: int = Field(3, ge=1, le=20, description="Bins of sigma, each with an equal share of the rows.")
    max_crps_ratio: float = Field(1.1, ge=1, description="The limit on the CRPS, over that of a constant sigma.")
    bins: int = Field(15, ge=1, le=100, description="Classification: bins of confidence, of equal width.")
    max_ece: Fraction = Field(0.05, description="Classification: the limit on the debiased ECE.")
    max_plain_ece: Fraction = Field(
        0.10, description="Classification: the limit on the plain ECE, which chance raises."
    )
    max_brier: float | None = Field(
        None, gt=0, le=2, description="Classification: a limit on the Brier score, beside beating the base rates."
    )

    @field_validator("levels")
    @classmethod
    def _rising(cls, levels: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted(set(levels)))


def judge(case: Case, policy: Policy) -> Findings:
    if unfit := obstacles(case, policy, "calibration"):
        return Findings(unfit)
    if case.signature.task == "regression" and "sigma" not in case.model.binding.outputs:
        message = f"the model has no sigma output, so it states no uncertainty; {GUARD} a calibrated one"
        return Findings([Check("calibration.no_sigma", False, message)])
    acting = Acting(case, thresholds_in_force(case))
    return _classifier(acting, policy) if case.signature.task == "classification" else _regressor(acting, policy)


@dataclass(frozen=True)
class _Point:
    """One point of a reliability curve. `allowance` is coverage above nominal that does not count against it."""

    nominal: float
    observed: Estimate
    rows: int
    where: str = ""
    allowance: float = 0.0

    @property
    def reach(self) -> float:
        return self.observed.value - self.observed.low

    @property
    def gap(self) -> float:
        return max(self.nominal - self.observed.value, self.observed.value - self.nominal - self.allowance)

    @property
    def bound(self) -> float:
        """Too little coverage is the danger, and is judged by its bound. Too much is judged as it was seen."""
        return max(self.nominal - self.observed.low, self.gap, 0.0)

    @property
    def least_gap(self) -> float:
        return max(self.observed.low - self.nominal - self.allowance, self.nominal - self.observed.high, 0.0)

    def only_thin(self, tolerance: float) -> bool:
        """The interval is too wide for the band, and the point is in the band or could be on the diagonal."""
        return self.reach > tolerance / 2 and (self.gap <= tolerance or not self.least_gap)

    def to_json(self) -> dict[str, Any]:
        return {"nominal": self.nominal, **self.observed.to_json(), "rows": self.rows, "allowance": self.allowance}


def _regressor(acting: Acting, policy: Policy) -> Findings:
    checks, outputs = [], []
    measured = measure_intervals(acting, policy.levels, policy.sigma_bins)
    regions = extreme_regions(acting, WIDE, NARROW)
    for name, intervals, region in zip(acting.case.signature.output_names, measured, regions, strict=True):
        curve = _curve(acting, policy, intervals.inside.sum(axis=1), intervals.counts.sum(axis=1), "")
        filled = np.flatnonzero(intervals.counts.sum(axis=0) >= MIN_BIN_ROWS)
        bins = [
            _curve(acting, policy, intervals.inside[:, at], intervals.counts[:, at], _sigma_bin(rank, len(filled)))
            for rank, at in enumerate(filled)
            if len(filled) > 1
        ]
        mend = f"the errors are {intervals.z_rms:.3g} sigmas RMS, where 1 is right; {GUARD} a calibrated sigma"
        checks.append(_in_band("calibration.coverage", name, curve, policy.tolerance, mend))
        if bins:
            points = [point for each in bins for point in each]
            mend = f"sigma must follow the size of the errors; {GUARD} a calibrated one"
            checks.append(_in_band("calibration.sigma_bins", name, points, policy.bin_tolerance, mend))
        checks += [_sharp(acting, policy, name, intervals), _tail(acting, name, intervals)]
        checks += [*_right_in_each_region(policy, name, *region)]
        outputs.append(
            {
                "name": name,
                "curve": [point.to_json() for point in curve],
                "sigma_bins": [[point.to_json() for point in each] for each in bins],
                "crps": intervals.crps.sum() / intervals.counts.sum(),
                "z_rms": intervals.z_rms,
            }
        )
    return Findings(checks, {"tolerance": policy.tolerance, "bin_tolerance": policy.bin_tolerance, "outputs": outputs})


def _sigma_bin(rank: int, count: int) -> str:
    return f" where sigma is {'smallest' if rank == 0 else 'largest' if rank == count - 1 else 'middling'}"


def _curve(acting: Acting, policy: Policy, inside: np.ndarray, counts: np.ndarray, where: str) -> list[_Point]:
    blocks = (Blocks.of(sums, counts, acting.grouped) for sums in inside.T)
    return [
        _Point(level, each.proportion(policy.confidence), each.rows, where, policy.centre_allowance * (level < CENTRE))
        for level, each in zip(policy.levels, blocks, strict=True)
    ]


def _in_band(code: str, name: str, points: list[_Point], tolerance: float, mend: str) -> Check:
    worst = max(points, key=lambda point: (point.bound > tolerance and not point.only_thin(tolerance), point.bound))
    seen, passed = worst.observed, worst.bound <= tolerance
    found = (
        f"{name}: the {worst.nominal:.0%} interval covers {seen.value:.1%} of rows{worst.where} "
        f"(bounds {seen.low:.1%} to {seen.high:.1%})"
    )
    if passed:
        return Check(code, True, f"{found}; every level is within its band", worst.bound, tolerance, name)
    if worst.only_thin(tolerance):
        needed = rows_needed(worst.rows, worst.reach, tolerance / 2)
        message = f"not enough evidence: {found}; to tell within {tolerance:g} takes about {needed:,} such rows"
        return Check.unjudged("calibration.evidence", f"{message}, not {worst.rows:,}", worst.rows, needed)
    side = "overconfident" if seen.value < worst.nominal else "underconfident"
    band = f"{max(worst.nominal - tolerance, 0):.0%} to {min(worst.nominal + worst.allowance + tolerance, 1):.0%}"
    message = f"{found}, which is {side}: the band is {band}; {mend}"
    return Check(code, False, message, worst.bound, tolerance, name)


def _sharp(acting: Acting, policy: Policy, name: str, intervals: Intervals) -> Check:
    counts, limit = intervals.counts.sum(axis=1), policy.max_crps_ratio
    mine, constant = (float(each.sum() / counts.sum()) for each in (intervals.crps, intervals.constant_crps))
    excess = Blocks.of(intervals.crps - limit * intervals.constant_crps, counts, acting.grouped)
    bound = limit + excess.student(policy.confidence).high / constant
    message = f"{name}: CRPS {mine:.4g} is {mine / constant:.3g} times that of a constant sigma (bound {bound:.3g})"
    if bound > limit:
        message += f", over the limit {limit:g}; sigma is far too wide or too narrow on some rows; {GUARD} a sound one"
    return Check("calibration.crps", bound <= limit, message, bound, limit, name)


def _tail(acting: Acting, name: str, intervals: Intervals) -> Check:
    """Chebyshev: whatever the errors' shape, at most 1 / k^2 of them lie beyond k standard deviations."""
    counts = intervals.counts.sum(axis=1)
    shares = [Blocks.of(sums, counts, acting.grouped).proportion(SURELY) for sums in intervals.beyond.T]
    sigmas, seen = max(
        zip(TAIL_SIGMAS, shares, strict=True), key=lambda tail: tail[1].low * tail[0] ** 2 * (tail[1].value > 0)
    )
    limit, message = sigmas**-2, f"{name}: {seen.value:.2%} of the errors are beyond {sigmas:g} sigmas"
    if seen.low > limit:
        message += f", where a true sigma allows {limit:.2%}; sigma is far too small there; {GUARD} a sound one"
    return Check("calibration.tail", seen.low <= limit, message, seen.low, limit, name)


def _right_in_each_region(policy: Policy, name: str, least: list[Region], most: list[Region]) -> Iterator[Check]:
    """A sigma can be right on average, and wrong in a part of the regime."""
    floor, ceiling = WIDE - policy.bin_tolerance, NARROW + policy.bin_tolerance + policy.centre_allowance
    for level, word, regions, limit in ((WIDE, "least", least, floor), (NARROW, "most", most, ceiling)):
        shown = [(where, blocks.proportion(SURELY)) for where, blocks in regions]
        where, seen = min(shown, key=lambda each: each[1].high if level == WIDE else -each[1].low)
        bound, passed = (seen.high, seen.high >= limit) if level == WIDE else (seen.low, seen.low <= limit)
        message = f"{name}: the {level:.0%} interval covers {word}, {seen.value:.1%}, where {where}"
        advice = "" if passed else f", past the limit {limit:.0%}; sigma must follow the size of the errors"
        yield Check("calibration.region", passed, message + advice, bound, round(limit, 12), name)


def _classifier(acting: Acting, policy: Policy) -> Findings:
    measured, name = measure_confidences(acting, policy.bins), acting.case.signature.output_names[0]
    reliability, counts = measured.reliability, measured.rows.sum(axis=1)
    misses, filled = measured.right - measured.confidence, np.flatnonzero(reliability.rows)
    variances = np.zeros(policy.bins)
    for at in filled:
        variances[at] = Blocks.of(misses[:, at], measured.rows[:, at], acting.grouped).standard_error ** 2
    plain, debiased = reliability.ece, reliability.debiased_ece(variances)
    # With each bin's sign fixed, the ECE is a mean over rows, and has that mean's standard error.
    signed = Blocks.of(misses @ np.sign(reliability.gaps), counts, acting.grouped).student(policy.confidence)
    ece = Estimate(debiased, max(0.0, debiased - (signed.high - plain)), debiased + (signed.high - plain))
    curve = [
        _Point(
            reliability.confidence[at] / reliability.rows[at],
            Blocks.of(measured.right[:, at], measured.rows[:, at], acting.grouped).proportion(SURELY),
            int(reliability.rows[at]),
        )
        for at in filled
        if reliability.rows[at] >= MIN_BIN_ROWS
    ]
    side = "overconfident" if misses.sum() < 0 else "underconfident"
    mend = f"; the model is {side} on the whole, and {GUARD} a calibrated temperature"
    checks = [*_small_ece(policy, plain, ece, int(counts.sum()), mend), _brier(acting, policy, measured)]
    checks.append(_right_for_each_class(acting, policy, measured))
    if curve:
        worst = max(curve, key=lambda point: (point.least_gap, point.gap))
        passed = worst.least_gap <= policy.bin_tolerance
        message = f"at a confidence of {worst.nominal:.2f}, {worst.observed.value:.1%} of {worst.rows:,} rows are right"
        message += "" if passed else f", more than {policy.bin_tolerance:g} away{mend}"
        checks.append(Check("calibration.reliability", passed, message, worst.least_gap, policy.bin_tolerance))
    scores = {"ece": plain, "debiased_ece": ece.to_json(), "brier": measured.brier.sum() / counts.sum()}
    output = {"name": name, "curve": [point.to_json() for point in curve], **scores}
    return Findings(checks, {"tolerance": policy.bin_tolerance, "outputs": [output]})


def _small_ece(policy: Policy, plain: float, ece: Estimate, rows: int, mend: str) -> Iterator[Check]:
    passed, noise = ece.high <= policy.max_ece, max(ece.high, plain) - ece.value
    found = f"the debiased ECE is {ece.value:.4f} (bound {ece.high:.4f})"
    if (not passed or plain > policy.max_plain_ece) and noise > policy.max_ece / 2 and ece.low <= policy.max_ece / 2:
        needed = rows_needed(rows, noise, policy.max_ece / 3)
        message = f"not enough evidence: {found}; to show it under {policy.max_ece:g} takes about {needed:,} rows"
        yield Check.unjudged("calibration.evidence", f"{message}, not {rows:,}", rows, needed)
        return
    for code, text, value, limit in (
        ("calibration.debiased_ece", found, ece.high, policy.max_ece),
        ("calibration.ece", f"the plain ECE over {policy.bins} bins is {plain:.4f}", plain, policy.max_plain_ece),
    ):
        verdict = f"within the limit {limit:g}" if value <= limit else f"over the limit {limit:g}{mend}"
        yield Check(code, value <= limit, f"{text}, {verdict}", value, limit)


def _right_for_each_class(acting: Acting, policy: Policy, measured: Confidences) -> Check:
    """Too much confidence in one class and too little in another cancel in the ECE."""
    gaps, shown = {}, {}
    for at, name in enumerate(acting.case.signature.outputs[0].classes):
        blocks = Blocks.of(measured.class_misses[:, at], measured.class_rows[:, at], acting.grouped)
        if blocks.rows:
            gap = blocks.student(policy.confidence)
            gaps[name], shown[name] = gap.value, max(gap.low, -gap.high, 0.0) * blocks.rows / measured.rows.sum()
    total = float(sum(shown.values()))
    worst = max(shown, key=lambda name: (shown[name], abs(gaps[name])))
    message = f"class by class, confidence is off by at least {total:.4f}; for {worst!r}, by {-gaps[worst]:+.3f}"
    if total > policy.max_ece:
        message += f", over the limit {policy.max_ece:g}; train on the classes' true frequencies, or correct the biases"
    return Check("calibration.classes", total <= policy.max_ece, message, total, policy.max_ece)


def _brier(acting: Acting, policy: Policy, measured: Confidences) -> Check:
    counts = measured.rows.sum(axis=1)
    mine = Blocks.of(measured.brier, counts, acting.grouped).student(policy.confidence)
    paired = Blocks.of(measured.brier - measured.trivial_brier, counts, acting.grouped).student(policy.confidence)
    trivial = float(measured.trivial_brier.sum() / counts.sum())
    bound, limit, rival = min(mine.high, trivial + paired.high), trivial, f"the {trivial:.4f} of the base rates"
    if bound < limit and policy.max_brier is not None:
        bound, limit, rival = mine.high, policy.max_brier, f"the limit {policy.max_brier:g}"
    verdict = "is under" if bound < limit else "is not shown to be under"
    message = f"the Brier score {mine.value:.4f} (bound {bound:.4f}) {verdict} {rival}"
    advice = "" if bound < limit else "; the probabilities must tell the classes apart better"
    return Check("calibration.brier", bound < limit, message + advice, bound, limit)
