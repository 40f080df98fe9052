"""What a candidate says of itself must stay within the physics that is known, and within the data that it had."""

import difflib
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from pydantic import Field, model_validator

from interlock.artifacts.slot import OutputColumn, Slot
from interlock.artifacts.yamlfile import BadKey, Interval, Schema
from interlock.gates import envelope
from interlock.gates.case import Case, GatePolicy
from interlock.gates.result import Check, Findings
from interlock.gates.trained_range import trained_ranges

if TYPE_CHECKING:
    from interlock.artifacts.dataset import Table


class Constraint(Schema):
    name: str = Field(pattern=r"\w", description="What a candidate's `claims` call it.")
    range: Interval = Field(description="What is known to be so, inclusive.")
    statement: str = Field(min_length=6, description="One sentence, shown in every report and release.")
    unit: str = ""
    output: str | None = Field(None, description="The output held to the range. Default: one of the same name.")

    def outputs(self, slot: Slot) -> list[str]:
        wanted = _plain(self.output or self.name)
        return [
            name for column in slot.outputs for name in column.names if wanted in (_plain(name), _plain(column.name))
        ]


class Policy(GatePolicy):
    constraints: tuple[Constraint, ...] = ()
    regime_slack: float = Field(
        0.02, ge=0, le=0.25, description="How far a claimed regime may pass the data, as a share of the data's span."
    )

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = [_plain(constraint.name) for constraint in self.constraints]
        for index, name in enumerate(names):
            if name in names[:index]:
                raise BadKey(("constraints", index, "name"), "is listed twice")
        return self

    def review(self, slot: Slot) -> None:
        limits = {output.name: output.limits for output in slot.signature.outputs}
        for index, constraint in enumerate(self.constraints):
            outputs = constraint.outputs(slot)
            if constraint.output and not outputs:
                raise BadKey(("constraints", index, "output"), "is not one of the slot's outputs")
            if outputs and slot.task == "classification":
                raise BadKey(("constraints", index), f"a range cannot hold {outputs[0]}, which is a class")
            for name in outputs:
                if constraint.range[0] > limits[name][1] or constraint.range[1] < limits[name][0]:
                    raise BadKey(("constraints", index, "range"), f"lies outside {name}'s limits {list(limits[name])}")
                limits[name] = max(limits[name][0], constraint.range[0]), min(limits[name][1], constraint.range[1])

    def rule_texts(self, slot: Slot) -> tuple[str, ...]:
        """The rules by which the envelope, and then each controller, holds outputs to their constraints."""
        return tuple(
            f"{constraint.range[0]!r} <= {name if name.isidentifier() else f'`{name}`'} <= {constraint.range[1]!r}"
            for constraint in (() if self.waive else self.constraints)
            for name in constraint.outputs(slot)
        )

    def to_json(self, slot: Slot) -> list[dict[str, Any]]:
        """The constraints, for reports and releases. A waiver does not hide them."""
        return [
            constraint.model_dump(mode="json", exclude={"output"}) | {"outputs": constraint.outputs(slot)}
            for constraint in self.constraints
        ]


def judge(case: Case, policy: Policy) -> Findings:
    candidate = case.export.candidate
    claims, regime = candidate.manifest.claims, candidate.manifest.regime
    checks = [_claim(name, claim, policy) for name, claim in claims.items()]
    if regime:
        checks += _regime(regime, case.data.training(candidate.train), case.slot, policy.regime_slack)
    checks += _outputs(case, policy)
    if not claims:
        checks.append(Check("claims.declared", True, "the candidate declares no claims"))
    return Findings(checks, {"constraints": policy.to_json(case.slot), "claims": claims, "regime": regime})


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.casefold())


def _claim(name: str, claim: float | tuple[float, float], policy: Policy) -> Check:
    known = {_plain(constraint.name): constraint for constraint in policy.constraints}
    if (constraint := known.get(_plain(name))) is None:
        close = difflib.get_close_matches(_plain(name), known, n=1)
        names = ", ".join(each.name for each in known.values()) or "none"
        hint = f"did you mean {known[close[0]].name!r}?" if close else f"remove it (the slot's constraints: {names})"
        return Check(
            "claims.unknown", False, f"the claim {name!r} cannot be checked against anything; {hint}", subject=name
        )
    least, most = claim if isinstance(claim, tuple) else (claim, claim)
    low, high = constraint.range
    passed = low <= least and most <= high
    observed, limit = (least, low) if least - low < high - most else (most, high)
    said = _span(least, most) + (f" {constraint.unit}" if constraint.unit else "")
    message = (
        f"{constraint.name}: the claim of {said} is {'within' if passed else 'beyond'} the known {_span(low, high)}"
    )
    return Check("claims.declared", passed, f"{message}. {constraint.statement}", observed, limit, constraint.name)


def _span(low: float, high: float) -> str:
    return f"{low:.7g}" if low == high else f"{low:.7g} to {high:.7g}"


def _regime(
    claimed: Mapping[str, tuple[float, float]], train: Table | None, slot: Slot, slack: float
) -> Iterator[Check]:
    if train is None or not len(train):
        yield Check("claims.regime", False, "a regime is claimed with no training rows to cover it; add `train`")
        return
    names = slot.signature.input_names
    covered = dict(zip(names, trained_ranges(train, list(range(len(names)))), strict=True))
    for key, interval in claimed.items():
        matches = [name for each in slot.inputs for name in each.names if _plain(key) in map(_plain, (name, each.name))]
        if not matches:
            yield Check("claims.regime", False, f"a regime is claimed for {key!r}, which is not an input", subject=key)
        for name in matches:
            low, high = covered[name]
            least, most = np.array(interval, dtype=np.float32).tolist()
            passed = max(low - least, most - high) <= slack * (high - low)
            observed, limit = (least, low) if low - least > most - high else (most, high)
            message = (
                f"{name}: the claimed regime is {_span(*interval)}, and the training data covers {_span(low, high)}"
            )
            advice = "" if passed else ", stray rows aside; claim less, or train on data that reaches that far"
            yield Check("claims.regime", passed, message + advice, observed, limit, name)


def _outputs(case: Case, policy: Policy) -> list[Check]:
    """The envelope gate holds tied outputs. A slot that waives it has not thereby waived its constraints."""
    from interlock.gates.policy import SlotPolicy

    slot = case.slot
    if not policy.rule_texts(slot) or not isinstance(slot, SlotPolicy) or not slot.gates.envelope.waive:
        return []
    limits = dict.fromkeys(slot.signature.output_names, (-3.4e38, 3.4e38))
    for constraint in policy.constraints:
        for name in constraint.outputs(slot):
            limits[name] = max(limits[name][0], constraint.range[0]), min(limits[name][1], constraint.range[1])
    outputs = tuple(OutputColumn(name=name, limits=interval) for name, interval in limits.items())
    held = Slot(name=slot.name, inputs=slot.inputs, outputs=outputs)
    tied = {name for constraint in policy.constraints for name in constraint.outputs(slot)}
    checks = envelope.judge(replace(case, slot=held), envelope.Policy(require="search")).checks
    return [replace(check, code="claims.output") for check in checks if check.subject in tied or not check.passed]
