"""The error on the holdout is shown to be under the limit, better than trivial, and no worse than the incumbent's."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic import Field, PositiveFloat, field_validator

from interlock.artifacts.slot import Slot
from interlock.artifacts.yamlfile import BadKey, Fraction
from interlock.controller.rules import parse_rule
from interlock.gates.accuracy_clocks import ages_well
from interlock.gates.accuracy_errors import CANDIDATE, FIRST_BASELINE, TRIVIAL, Losses, Measured, measure, worst_bands
from interlock.gates.case import Case
from interlock.gates.holdout import HoldoutPolicy, census, holdout_of, obstacles, per_output, rows_needed
from interlock.gates.result import Check, Findings
from interlock.gates.statistics.blocks import Blocks
from interlock.gates.statistics.proportion import trials_needed

ROUNDING = 1e-4  # of the score: the same weights, exported again, are no worse


class Policy(HoldoutPolicy):
    max_rmse: PositiveFloat | dict[str, PositiveFloat] | None = Field(
        None, description="Regression: the limit on the RMSE, as one number or one for each output."
    )
    max_error_rate: Fraction | None = Field(
        None, description="Classification: the limit on the share of wrong classes."
    )
    min_accuracy: Fraction | None = Field(
        None, description="Classification: the same limit, as the share of right ones."
    )
    min_recall: Fraction | None = Field(None, description="Classification: the share of each class that must be found.")
    confidence: float = Field(0.99, ge=0.8, le=0.999, description="Of each one-sided bound.")
    margin: float = Field(0.05, ge=0, le=1, description="The share by which an output's RMSE may exceed a baseline's.")
    error_rate_margin: float = Field(0.02, ge=0, le=1, description="What a classifier may add to a baseline's rate.")
    overall_margin: float = Field(0, ge=0, le=1, description="The share by which the score may exceed the incumbent's.")
    slices: dict[str, str] = Field(
        {}, description="Named conditions on inputs and true outputs, such as `flow > 10`, each compared on its own."
    )
    slice_margin_factor: float = Field(2, ge=1, description="A slice has fewer rows, and this many times the margin.")
    min_slice_rows: int = Field(30, ge=20, description="Rows that a slice needs for a comparison.")
    max_steps: int | None = Field(
        None, ge=1, description="The most steps between two resets of a recurrent model. Default: there is no end."
    )
    trivial: dict[str, str] = Field(
        {}, description="For an output, the input whose copy is the predictor to beat. Otherwise the best constant is."
    )

    @field_validator("slices", mode="before")
    @classmethod
    def _a_listed_slice_is_its_own_name(cls, slices: Any) -> Any:
        listed = isinstance(slices, list | tuple) and all(isinstance(text, str) for text in slices)
        return {text: text for text in slices} if listed else slices

    def limits(self, slot: Slot) -> list[float]:
        """Per output: the limit on the RMSE, or on the error rate."""
        rates = [rate for rate in (self.max_error_rate, self.min_accuracy and 1 - self.min_accuracy) if rate]
        if slot.task == "classification":
            if len(rates) != 1:
                raise BadKey((), "needs one of `max_error_rate` and `min_accuracy`; or waive the gate with a reason")
            return [round(rates[0], 12)]
        limits = per_output(self.max_rmse, slot, ("max_rmse",))
        if None in limits:
            name = slot.signature.output_names[limits.index(None)]
            raise BadKey(("max_rmse",), f"is needed for {name}; or waive the gate with a reason")
        return [limit for limit in limits if limit]

    def review(self, slot: Slot) -> None:
        super().review(slot)
        self.limits(slot)
        signature = slot.signature
        for name, text in self.slices.items():
            try:
                parse_rule(text, signature.input_names + signature.output_names)
            except ValueError as error:
                raise BadKey(("slices", name), str(error)) from None
        for output, column in self.trivial.items():
            if output not in signature.output_names or column not in signature.input_names:
                raise BadKey(("trivial", output), "must pair an output's name with an input's")


def judge(case: Case, policy: Policy) -> Findings:
    if unfit := obstacles(case, policy, "accuracy"):
        return Findings(unfit)
    signature, table, rows = case.signature, holdout_of(case), census(case).rows
    copied = [policy.trivial.get(name) for name in signature.output_names]
    columns = [signature.input_names.index(name) if name else None for name in copied]
    output = signature.outputs[0]
    classes = [f"{at} <= `{output.name}` <= {at}" for at in range(len(output.classes)) if policy.min_recall]
    measured = measure(case, [*policy.slices.values(), *classes], columns)
    if measured.not_finite:
        message = f"the prediction is NaN or infinite on {measured.not_finite:,} of {rows:,} rows inside the regime"
        return Findings([Check("accuracy.not_finite", False, message, measured.not_finite, 0)])
    summary = (
        f"scored on {rows:,} rows of {table.name}; {len(table) - rows:,} outside the regime and "
        f"{table.dropped:,} with a blank or bad reading were left out"
    )
    checks = [
        Check("accuracy.evidence", True, summary, rows, policy.min_rows),
        *_own_table_is_apart(case),
        *_under_the_limit(case, policy, measured.whole),
        *_finds_each_class(case, policy, measured.slices[len(policy.slices) :]),
        *_beats_trivial(case, policy, measured),
        *_no_worse(case, policy, measured),
        *ages_well(case, policy.limits(case.slot), policy.max_steps),
    ]
    return Findings(checks, _evidence(case, policy, measured))


def _own_table_is_apart(case: Case) -> Iterator[Check]:
    if case.own_table is not None:
        for leak in case.data.leaks(case.own_table):
            yield Check("accuracy.leak", False, leak.message, leak.rows, leak.allowed)


def _under_the_limit(case: Case, policy: Policy, losses: Losses) -> Iterator[Check]:
    metric, rows = "error rate" if losses.classifier else "RMSE", int(losses.counts.sum())
    code, places = "accuracy.error_rate" if losses.classifier else "accuracy.rmse", None
    flawless = Blocks.of(0 * losses.counts, losses.counts, losses.grouped).proportion(policy.confidence).high
    for index, (output, limit) in enumerate(zip(case.signature.outputs, policy.limits(case.slot), strict=True)):
        error = losses.error(CANDIDATE, index, policy.confidence)
        passed, unit = error.high <= limit, f" {output.unit}" if output.unit else ""
        found = f"{output.name}: {metric} {error.value:.4g}{unit} ({_percent(policy)} bound {error.high:.4g})"
        if losses.classifier and error.low <= limit < flawless:
            needed = rows_needed(rows, flawless**0.5, limit**0.5)
            message = f"not enough evidence: to show an error rate under {limit:g} takes {needed:,} rows or more"
            yield Check.unjudged("accuracy.evidence", message, rows, needed)
            continue
        message = f"{found} is {'within' if passed else 'above'} the limit {limit:g}"
        if not passed:
            places = places or worst_bands(case)
            message += places[index] + _advice(rows, error.value, error.high, limit)
        yield Check(code, passed, message, error.high, limit, output.name)


def _finds_each_class(case: Case, policy: Policy, classes: list[Losses]) -> Iterator[Check]:
    limit = policy.min_recall or 0.0
    for name, losses in zip(case.signature.outputs[0].classes, classes, strict=False):
        missed, rows = losses.error(CANDIDATE, 0, policy.confidence), int(losses.counts.sum())
        needed = trials_needed(1 - limit, policy.confidence)
        if rows < needed and 1 - missed.low >= limit:
            message = f"not enough evidence: the class {name!r} has {rows} rows, and {needed} are needed"
            yield Check.unjudged("accuracy.evidence", message, rows, needed)
            continue
        bound = 1 - missed.high
        message = f"{name}: recall {1 - missed.value:.1%} ({_percent(policy)} bound {bound:.1%}) against {limit:.1%}"
        advice = "" if bound >= limit else "; give this class more weight in training"
        yield Check("accuracy.recall", bound >= limit, message + advice, bound, limit, name)


def _beats_trivial(case: Case, policy: Policy, measured: Measured) -> Iterator[Check]:
    losses = measured.whole
    if not measured.spread.any():
        yield Check.unjudged("accuracy.evidence", "not enough evidence: every holdout row has the same label")
        return
    for index, name in enumerate(case.signature.output_names):
        if not measured.spread[index]:
            yield Check("accuracy.trivial", True, f"{name} never varies, so only its limit applies", subject=name)
            continue
        excess, bound = losses.excess(TRIVIAL, index, 0.0, policy.confidence)
        constant = "always giving the commonest class" if losses.classifier else "always giving the mean"
        rival = f"copying {policy.trivial[name]}" if name in policy.trivial else constant
        mine, theirs = losses.errors(CANDIDATE)[index], losses.errors(TRIVIAL)[index]
        verdict = "beats" if bound < 0 else "is not shown to beat"
        message = f"{name}: the error {mine:.4g} {verdict} the {theirs:.4g} of {rival}"
        advice = "" if bound < 0 else "; check that the model was trained, and on these columns in this order"
        if excess < -ROUNDING and bound >= 0:
            advice = f" ({_percent(policy)} bound {bound:+.1%})" + _advice(int(losses.counts.sum()), excess, bound, 0.0)
        yield Check("accuracy.trivial", bound < 0, message + advice, bound, 0.0, name)


def _no_worse(case: Case, policy: Policy, measured: Measured) -> Iterator[Check]:
    if case.unfit_incumbent:
        message = f"the incumbent {case.unfit_incumbent} was built for other columns, so it cannot be compared"
        yield Check("accuracy.unfit_incumbent", True, message)
    elif not any(baseline.role == "incumbent" for baseline in case.baselines):
        yield Check("accuracy.no_incumbent", True, "there is no incumbent to compare with")
    if not case.baselines:
        return
    margin = policy.error_rate_margin if measured.whole.classifier else policy.margin
    parts = [("", measured.whole, margin)]
    for name, losses in zip(policy.slices, measured.slices, strict=False):
        blocks = losses.blocks(CANDIDATE, 0)
        if blocks.rows >= policy.min_slice_rows and len(blocks) >= policy.min_groups:
            parts.append((name, losses, margin * policy.slice_margin_factor))
            continue
        message = (
            f"not enough evidence: the slice {name!r} has {blocks.rows} rows in {len(blocks)} blocks, "
            f"and {policy.min_slice_rows} rows in {policy.min_groups} are needed"
        )
        yield Check.unjudged("accuracy.evidence", message, blocks.rows, policy.min_slice_rows)
    for predictor, baseline in enumerate(case.baselines, FIRST_BASELINE):
        if baseline.role == "incumbent":
            mine, theirs = _score(case, measured, CANDIDATE), _score(case, measured, predictor)
            limit = theirs * (1 + policy.overall_margin + ROUNDING)
            verdict = "no worse than" if mine <= limit else "worse than"
            message = f"overall, the score {mine:.4g} is {verdict} the incumbent's {theirs:.4g} on the same rows"
            yield Check("accuracy.overall", mine <= limit, message, mine, limit)
        for name, losses, allowed in parts:
            yield from _within_margin(case, policy, losses, predictor, name, allowed)


def _within_margin(
    case: Case, policy: Policy, losses: Losses, predictor: int, part: str, margin: float
) -> Iterator[Check]:
    role = case.baselines[predictor - FIRST_BASELINE].role
    for index, name in enumerate(case.signature.output_names):
        excess, bound = losses.excess(predictor, index, margin, policy.confidence)
        passed, subject = bound <= margin + 1e-9, f"{name} in {part}" if part else name
        message = (
            f"{subject}: error {losses.errors(CANDIDATE)[index]:.4g} against {losses.errors(predictor)[index]:.4g} for "
            f"the {role}, {excess:+.1%} ({_percent(policy)} bound {bound:+.1%}), is "
            f"{'within' if passed else 'beyond'} the margin of {margin:.1%}"
        )
        advice = "" if passed else _advice(int(losses.counts.sum()), excess, bound, margin)
        code = "accuracy.slice" if part else "accuracy.regression"
        yield Check(code, passed, message + advice, bound, margin, subject)


def _advice(rows: int, value: float, bound: float, limit: float) -> str:
    if value >= limit:
        return "; the model must be more accurate"
    needed = rows_needed(rows, bound - value, limit - value)
    return f"; only the bound is over, so a more accurate model or about {needed:,} holdout rows would pass"


def _percent(policy: Policy) -> str:
    return f"{policy.confidence * 100:g}%"


def _score(case: Case, measured: Measured, predictor: int) -> float:
    """The error rate, or the mean over outputs of the RMSE in standard deviations. No threshold enters it."""
    errors, limits = measured.whole.errors(predictor), case.signature.limits
    widths = np.maximum(limits.high.astype(np.float64) - limits.low, 1e-30)
    scale = 1.0 if measured.whole.classifier else np.where(measured.spread > 0, measured.spread, widths)
    return float((errors / scale).mean())


def _evidence(case: Case, policy: Policy, measured: Measured) -> dict[str, Any]:
    table, roles = holdout_of(case), dict(enumerate((each.role for each in case.baselines), FIRST_BASELINE))

    def errors(losses: Losses) -> list[dict[str, Any]]:
        return [
            {
                "name": output.name,
                "unit": output.unit,
                **losses.error(CANDIDATE, index, policy.confidence).to_json(),
                "limit": limit,
                "trivial": losses.errors(TRIVIAL)[index],
                "baselines": {role: losses.error(at, index, policy.confidence).to_json() for at, role in roles.items()},
            }
            for index, (output, limit) in enumerate(zip(case.signature.outputs, policy.limits(case.slot), strict=True))
        ]

    slices = zip(policy.slices, measured.slices, strict=False)
    return {
        "score": _score(case, measured, CANDIDATE),
        "baseline_scores": {role: _score(case, measured, predictor) for predictor, role in roles.items()},
        "metric": "error_rate" if measured.whole.classifier else "rmse",
        "confidence": policy.confidence,
        "scored_on": case.data.scored_on,
        "holdout": table.digest,
        "rows": census(case).rows,
        "outside_regime": len(table) - census(case).rows,
        "dropped": table.dropped,
        "outputs": errors(measured.whole),
        "slices": {name: errors(losses) for name, losses in slices if losses.counts.sum() >= policy.min_slice_rows},
    }
