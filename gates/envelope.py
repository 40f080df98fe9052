"""Envelope: can any input in the sensors' range make the model break a limit or a rule, or give a non-finite number?

The prover answers for the ONNX file that ships. This module holds the policy, and turns its answers into checks.
"""

import decimal
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from interlock.artifacts.yamlfile import AnyCase
from interlock.controller.signature import Signature
from interlock.gates.case import Case, GatePolicy
from interlock.gates.result import Check, Findings

if TYPE_CHECKING:
    from interlock.gates.prover.witness import Claim, Witness

SEARCHED = "searched, not proved"
_INPUTS_SHOWN = 8
_CLAMP = "A final clamp fixes this, and `interlock guard` adds one"
_SHARE = "End the model by clamping one output to what the others leave, less a margin for rounding"
_NO_INDEXING = "; write indexing by a mask, such as `z[z > 3] = 3`, with torch.where"
_FINITE_MASK = "; in attention, give a mask that adds -1e4, in place of `is_causal` or a boolean one"
_OR_SEARCH = "Or the slot can say `require: search`"


class Policy(GatePolicy):
    rules: tuple[str, ...] = Field((), description="Linear rules over inputs and outputs: `power - last_power <= 5`.")
    require: Annotated[Literal["proof", "search"], AnyCase] = Field(
        "proof", description="With `search`, a model that is neither proved nor breached passes, and is labelled so."
    )
    max_steps: int = Field(1_000_000, ge=1, description="The work that branch and bound may do. Verdicts replay.")
    max_seconds: float = Field(300.0, gt=0, description="A backstop. Reaching it blocks the gate and blames no model.")


def judge(case: Case, policy: Policy) -> Findings:
    from interlock.gates.prover.safety import settle
    from interlock.gates.prover.witness import Witness

    witness, width = Witness(case.model, case.signature), len(case.signature.inputs)
    past = [row for row in case.counterexamples if len(row) == width]
    witness.replay_inputs(np.array(past, dtype=np.float64).reshape(-1, width))
    if (supplied := case.data.probes) is not None:
        for rows, _ in supplied.chunks():
            witness.replay_inputs(rows.x)
    effort = settle(witness, policy.max_steps, policy.max_seconds, case.progress)

    claims = [witness.finite, *sorted(witness.claims, key=lambda claim: (claim.kind == "rule", claim.index))]
    outcomes = {claim.outcome for claim in claims}
    outcome = next(name for name in ("breached", "undecided", "proved") if name in outcomes)
    # After a breach the proofs stop, so what is still open says nothing about the model.
    told = [claim for claim in claims if outcome != "breached" or claim.outcome != "undecided"]
    if outcome == "undecided" and effort.timed_out:
        message = (
            f"the proof had done {effort.steps:,} of its {policy.max_steps:,} steps when its {policy.max_seconds:g} s "
            "ran out; free the machine, or raise gates.envelope.max_seconds"
        )
        checks = [Check.unjudged("envelope.time_limit", message, effort.steps, policy.max_steps)]
    else:
        # An operator that stops the proof stops it for every claim, and is named once.
        told = told[:1] if outcome == "undecided" and witness.finite.unmodelled and policy.require == "proof" else told
        checks = [_finite(witness, policy) if c.kind == "finite" else _limit(c, witness, policy) for c in told]
    breaches = [claim.where for claim in claims if claim.outcome == "breached" and claim.where is not None]
    evidence = {
        "outcome": outcome,
        "finite": witness.finite.outcome,
        "bounds": [_evidence(claim, case.signature) for claim in claims[1:]],
        "counterexamples": [list(row) for row in dict.fromkeys(tuple(point[:width].tolist()) for point in breaches)],
        "counterexample_states": [point[width:].tolist() for point in breaches if len(point) > width],
        "inputs_tried": witness.tried,
        "steps": effort.steps,
        "boxes": effort.boxes,
    }
    searched = outcome == "undecided" and policy.require == "search" and not effort.timed_out
    return Findings(checks, evidence, SEARCHED if searched else "")


def _finite(witness: Witness, policy: Policy) -> Check:
    claim = witness.finite
    if witness.not_finite is not None:
        role, column, value = witness.not_finite
        outputs = witness.signature.output_names
        name = {"value": "{}", "sigma": "the sigma of {}"}.get(role, f"the {role} output")
        name = name.format(outputs[min(column, len(outputs) - 1)])
        message = (
            f"{name} is {'NaN' if np.isnan(value) else 'infinite'} at {_place(claim, witness.signature)}, and must be "
            "finite. Clamp what goes into Exp, Log, Sqrt and divisions, and keep float16 from overflowing: "
            "a final clamp passes NaN through"
        )
        return Check("envelope.not_finite", False, message, subject=role)
    if claim.outcome == "proved":
        return Check("envelope.finite", True, "every output is proved finite over the whole range")
    found = f"no output was NaN or infinite on {witness.tried:,} inputs"
    if policy.require == "search":
        return Check("envelope.searched", True, f"{found}: {SEARCHED} ({claim.obstacle})")
    message = f"{found}, but that is not proved: {claim.obstacle}. {_operator_cure(claim, witness)}. {_OR_SEARCH}"
    return Check("envelope.undecided", False, message)


def _limit(claim: Claim, witness: Witness, policy: Policy) -> Check:
    facts = _evidence(claim, witness.signature)
    worst, bound, limit = facts["worst"], facts["bound"], facts["limit"]
    name = facts["quantity"]

    def shown(value: float, rounding: str = decimal.ROUND_HALF_EVEN) -> str:
        """With enough digits to tell it from the limit."""
        digits = 9 if value != limit and abs(value - limit) < 1e-4 * abs(limit) else 6
        rounded = value if value == limit else decimal.Context(digits, rounding).create_decimal(value)
        return f"{float(rounded):.{digits}g} {facts['unit']}".rstrip()

    def check(code: str, passed: bool, message: str) -> Check:
        lead = f"rule `{facts['subject']}`: " if claim.kind == "rule" else ""
        return Check(code, passed, lead + message, worst, limit, facts["subject"])

    beyond, within = ("below", "at least") if facts["side"] == "low" else ("above", "at most")
    outward = decimal.ROUND_FLOOR if facts["side"] == "low" else decimal.ROUND_CEILING
    cure = _CLAMP
    if claim.kind == "rule":
        several = np.count_nonzero(witness.signature.rules.on_outputs[claim.index]) > 1
        cure = _SHARE if several else "Clamp the output to the rule, as `interlock guard` does"
    if claim.outcome == "breached":
        place = _place(claim, witness.signature)
        message = f"{name} reaches {shown(worst)} at {place}, {beyond} the limit {shown(limit)}. {cure}"
        return check("envelope.breach", False, message)
    found = f"the worst found is {shown(worst)}, and the limit {shown(limit)}"
    if claim.outcome == "proved":
        return check("envelope.proved", True, f"{name} is proved to be {within} {shown(bound, outward)}; {found}")
    if policy.require == "search":
        return check("envelope.searched", True, f"{name}: {found}: {SEARCHED} ({claim.obstacle})")
    reached = f", and only {within} {shown(bound, outward)} is proved" if np.isfinite(bound) else ""
    message = f"{name} is not proved to keep its limit: {claim.obstacle}{reached}; {found}"
    cure = cure if np.isfinite(bound) else _operator_cure(claim, witness)
    return check("envelope.undecided", False, f"{message}. {cure}. {_OR_SEARCH}")


def _operator_cure(claim: Claim, witness: Witness) -> str:
    import onnx

    from interlock.artifacts.export.graph import nodes

    kinds = {node.op_type for node in nodes(onnx.load_from_string(witness.model.onnx))}
    if claim.unmodelled:
        return "Build the model without that operator" + _NO_INDEXING * ("NonZero" in kinds)
    return "Clamp that operator's input" + _FINITE_MASK * ({"Softmax", "MatMul"} <= kinds)


def _evidence(claim: Claim, signature: Signature) -> dict[str, Any]:
    """In the slot's units. A rule has its terms on the left, the first one positive, and its constant on the right."""
    if claim.kind == "rule":
        rule = signature.inequalities[claim.index]
        sign = 1.0 if rule.terms[0][1] > 0 else -1.0
        terms = (
            f"{'-' if sign * w < 0 else '+'} {'' if abs(w) == 1 else f'{abs(w):g} * '}{name}" for name, w in rule.terms
        )
        about: dict[str, Any] = {"subject": rule.text, "quantity": " ".join(terms).removeprefix("+ "), "unit": ""}
        about |= {"limit": sign * rule.bound + 0.0, "allowance": claim.limit - rule.bound}
    else:
        output, sign = signature.outputs[claim.index], -1.0 if claim.kind == "low" else 1.0
        about = {
            "subject": output.name,
            "quantity": output.name,
            "unit": output.unit,
            "limit": sign * claim.limit + 0.0,
        }
    about |= {"kind": claim.kind, "side": "high" if sign > 0 else "low", "outcome": claim.outcome}
    return about | {"worst": sign * claim.worst + 0.0, "bound": sign * claim.bound + 0.0}


def _place(claim: Claim, signature: Signature) -> str:
    assert claim.where is not None
    names = signature.input_names
    text = ", ".join(f"{name}={value!s}" for name, value in zip(names[:_INPUTS_SHOWN], claim.where, strict=False))
    if len(names) > _INPUTS_SHOWN:
        text += f" and {len(names) - _INPUTS_SHOWN} more (see the evidence)"
    return text + (", from a state within its bounds" if len(claim.where) > len(names) else "")
