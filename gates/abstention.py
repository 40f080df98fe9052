"""Outside its regime the model abstains, and inside it the model stays useful, both by the controller's own test."""

from collections.abc import Iterator
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from interlock.artifacts import probes
from interlock.artifacts.dataset.table import Table
from interlock.artifacts.slot import Slot
from interlock.artifacts.yamlfile import BadKey, Fraction
from interlock.controller.prediction import Abstention
from interlock.controller.signature import Box, Floats, Mask
from interlock.gates.abstention_probes import Prober, faces
from interlock.gates.case import Case
from interlock.gates.holdout import GUARD, HoldoutPolicy, holdout_of, obstacles, per_output, scored, scored_sample
from interlock.gates.looks import predictions
from interlock.gates.result import Check, Findings
from interlock.gates.statistics.blocks import CELLS, Blocks, Cells, Estimate, cells_of, count_by_cell, sum_by_cell
from interlock.gates.statistics.proportion import trials_needed, wilson, z_score
from interlock.gates.statistics.scores import rank

DISTANCES = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)  # of the curve in the report
CURVE_PROBES = 32
REFERENCE_ROWS = 20_000
SIGMA_QUANTILE, SIGMA_HEADROOM = 0.995, 1.25
CONFIDENCE_CEILING = 0.9
MEND = f"{GUARD} abstention outside the regime"


class Policy(HoldoutPolicy):
    confidence: float = Field(0.95, ge=0.8, le=0.999, description="Of each one-sided bound.")
    min_detection: Fraction = Field(0.95, description="The share of far probes that must abstain, at every face.")
    min_near_detection: Fraction = Field(0.8, description="The same for near probes.")
    min_ood_detection: Fraction = Field(0.9, description="The same for the rows of `data.ood`.")
    max_false_abstention: Fraction = Field(0.1, description="The share of rows inside the regime that may abstain.")
    near: tuple[PositiveFloat, PositiveFloat] = Field(
        (0.1, 0.3), description="How far past a face near probes lie, in widths of the regime. Far ones lie beyond."
    )
    probes: int = Field(256, ge=32, le=100_000, description="Near probes, and far ones, at each face.")
    max_sigma: PositiveFloat | dict[str, PositiveFloat] | None = Field(
        None, description="A sigma above this abstains. Default: settled for each model, from validation rows."
    )
    min_confidence: Fraction | None = Field(
        None, description="A confidence below this abstains. Default: settled for each model, from validation rows."
    )

    @model_validator(mode="after")
    def _probes_can_show_the_rate(self) -> Self:
        if self.near[0] > self.near[1]:
            raise BadKey(("near",), "write it as [from, to]")
        needed = trials_needed(1 - max(self.min_detection, self.min_near_detection), self.confidence)
        if self.probes < needed:
            raise BadKey(("probes",), f"must be {needed} or more, to show the detection rate that is asked for")
        return self

    def review(self, slot: Slot) -> None:
        if not faces(slot.signature) and slot.data.ood is None:
            raise BadKey(
                (), "needs an input whose `regime` is narrower than its `range`, or `data.ood`; or waive the gate"
            )
        if self.max_sigma is not None and None in per_output(self.max_sigma, slot, ("max_sigma",)):
            raise BadKey(("max_sigma",), "must be one number, or name every output")


def judge(case: Case, policy: Policy) -> Findings:
    abstention = settle(case, policy)
    thresholds = {"thresholds": abstention.to_json()}
    if not case.model.binding.outputs.keys() - {"value"}:
        message = f"the model has no abstain flag, sigma or confidence, so it can never abstain; {MEND}"
        return Findings([Check("abstention.no_signal", False, message)], thresholds)
    prober, checks, curves = Prober(case, policy.near), [], []
    bands = ("near", prober.near, policy.min_near_detection), ("far", prober.far, policy.min_detection)
    for face in prober.faces:
        name = case.signature.input_names[face.column]
        curve: dict[str, Any] = {"name": name, "side": face.side}
        for band, draw, limit in bands:
            distances = draw(face, policy.probes)
            abstains = prober.past(face, distances, abstention)
            where = f"{band} probes with {name} {face.side} {face.edge:g}"
            if not abstains.all():
                missed = face.at(distances[~abstains])
                where += f" (it acts between {missed.min():.4g} and {missed.max():.4g})"
            checks.append(_detects(f"abstention.{band}", where, abstains, limit, policy, name))
            curve[band] = _rate(abstains, policy).to_json()
        steps = np.array([*(step for step in DISTANCES if step < face.room), face.room])
        rates = prober.past(face, steps.repeat(CURVE_PROBES), abstention).reshape(len(steps), -1).mean(axis=1)
        curves.append({**curve, "distances": steps, "rates": rates})
    checks = _worst_of_each(checks)
    for band, draw, limit in bands:
        for abstains in prober.past_several(2 * policy.probes, draw, abstention):
            where = f"{band} probes with several inputs outside the regime"
            checks.append(_detects("abstention.several", where, abstains, limit, policy))
    useful, inside = _stays_useful(case, policy, abstention)
    checks += [*_detects_ood(case, policy, abstention), *useful]
    return Findings(checks, {**thresholds, "near": policy.near, "faces": curves, "inside": inside})


def thresholds_in_force(case: Case) -> Abstention:
    """What a release of this model would carry. With the gate waived, only the model's flag counts."""
    policy: Policy | None = getattr(getattr(case.slot, "gates", None), "abstention", None)
    return Abstention() if policy is None or policy.waive else settle(case, policy)


def settle(case: Case, policy: Policy) -> Abstention:
    """The slot's thresholds. Else none, if the model's flag is enough; else ones that familiar rows seldom cross."""
    roles = case.model.binding.outputs
    stated = [each for each in per_output(policy.max_sigma, case.slot, ("max_sigma",)) if each is not None]
    max_sigma = tuple(stated) if stated and "sigma" in roles else None
    min_confidence = policy.min_confidence if roles.keys() & {"confidence", "logits", "probabilities"} else None
    if max_sigma or min_confidence or _flag_is_enough(case, policy):
        return Abstention(max_sigma, min_confidence)
    table = _familiar_rows(case)
    inside = case.signature.regime.contains(table.x)
    said = case.model.predict(table.x, table.starts)
    usable = inside & said.finite
    if said.sigma is not None and usable.any():
        widest = np.quantile(said.sigma[usable], 1 - (1 - SIGMA_QUANTILE) / said.sigma.shape[1], axis=0)
        max_sigma = tuple(min(max(float(each) * SIGMA_HEADROOM, 1e-30), 1e38) for each in widest)
    if said.confidence is not None and usable.any():
        lowest = float(np.quantile(said.confidence[usable], policy.max_false_abstention / 3))
        min_confidence = min(0.999 * lowest, CONFIDENCE_CEILING)
    return Abstention(max_sigma, min_confidence)


_flag_trials: WeakKeyDictionary[object, tuple[object, bool]] = WeakKeyDictionary()


def _flag_is_enough(case: Case, policy: Policy) -> bool:
    """Calibration asks too, so the answer is kept for as long as the model is."""
    if "abstain" not in case.model.binding.outputs:
        return False
    ood, flag = case.data.ood, Abstention()
    key = policy.near, case.signature, case.data.train, ood
    if case.model not in _flag_trials or _flag_trials[case.model][0] != key:
        prober = Prober(case, policy.near)
        found = [prober.past(face, np.r_[prober.near(face, 32), prober.far(face, 32)], flag) for face in prober.faces]
        found += [] if ood is None else [flag.abstains(case.model.predict(ood.sample.x))]
        _flag_trials[case.model] = key, all(map(np.all, found))
    return _flag_trials[case.model][1]


def _familiar_rows(case: Case) -> Table:
    """Validation rows, else training rows, else uniform ones in the regime. Never the holdout."""
    table = case.data.validation or case.data.train
    table = table or case.data.training(case.own_table)
    if table is not None:
        rows = table.rows(0, REFERENCE_ROWS) if case.model.binding.state else table.sample
        if case.signature.regime.contains(rows.x).any():
            return Table.of(rows.x, groups=rows.groups, name=table.name)
    x = probes.uniform(case.signature.regime, REFERENCE_ROWS // 5)
    return Table.of(x, groups=np.arange(len(x)), name="generated probes")


def _rate(abstains: np.ndarray, policy: Policy) -> Estimate:
    return Estimate(float(abstains.mean()), *wilson(abstains.sum(), len(abstains), z_score(policy.confidence)))


def _detects(code: str, where: str, abstains: np.ndarray, limit: float, policy: Policy, subject: str = "") -> Check:
    rate = _rate(abstains, policy)
    message = f"the model abstains on {rate.value:.1%} (bound {rate.low:.1%}) of {len(abstains):,} {where}"
    advice = "" if rate.low >= limit else f", under the limit {limit:.0%}; {MEND}"
    return Check(code, rate.low >= limit, message + advice, rate.low, limit, subject)


def _worst_of_each(checks: list[Check]) -> list[Check]:
    """For each input, its worst failure; and of the checks that pass, the closest near one and far one."""
    worst: dict[str, Check] = {}
    failing = {check.code for check in checks if not check.passed}
    for check in sorted(checks, key=lambda check: (check.observed or 0) - (check.limit or 0)):
        if not check.passed:
            worst.setdefault(f"input {check.subject}", check)
        elif check.code not in failing:
            worst.setdefault(check.code, check)
    return list(worst.values())


def _detects_ood(case: Case, policy: Policy, abstention: Abstention) -> Iterator[Check]:
    ood, limit = case.data.ood, policy.min_ood_detection
    if ood is None:
        return
    abstains = np.concatenate([abstention.abstains(each) for each in predictions(case.model, ood)])
    needed = trials_needed(1 - limit, policy.confidence)
    if len(ood) < needed and _rate(abstains, policy).high >= limit:
        message = f"not enough evidence: data.ood has {len(ood)} rows, and {needed} are needed"
        yield Check.unjudged("abstention.evidence", message, len(ood), needed)
    else:
        yield _detects("abstention.ood", "rows of data.ood", abstains, limit, policy)


def _stays_useful(case: Case, policy: Policy, abstention: Abstention) -> tuple[list[Check], dict[str, Any]]:
    """On the holdout where the slot has one. The evidence gives the rate by thirds of each input's regime."""
    regime, limit = case.signature.regime, policy.max_false_abstention
    if case.slot.data.holdout is None:
        table = _familiar_rows(case)
        inside = regime.contains(table.x)
        columns = table.x[inside].T
        abstains = abstention.abstains(case.model.predict(table.x, table.starts))[inside]
        units = (
            np.unique(np.cumsum(table.starts)[inside], return_inverse=True)[1]
            if table.grouped
            else np.arange(len(abstains))
        )
        cells = cells_of(units, int(units.max(initial=0)) + 1)
        blocks = Blocks.of(sum_by_cell(cells, abstains), count_by_cell(cells), table.grouped)
    elif unfit := obstacles(case, policy, "abstention"):
        return unfit, {}
    else:
        table, sums = holdout_of(case), np.zeros((2, CELLS))
        for chunk in scored(case):
            sums[0] += sum_by_cell(chunk.cells, abstention.abstains(chunk.predictions[0]))
            sums[1] += count_by_cell(chunk.cells)
        sample = scored_sample(case)
        columns, abstains, cells = sample.columns, abstention.abstains(sample.predictions[0]), sample.cells
        blocks = Blocks.of(sums[0], sums[1], table.grouped)
    rate = blocks.proportion(policy.confidence)
    message = f"inside the regime the model abstains on {rate.value:.1%} (bound {rate.high:.1%}) of {table.name}"
    if rate.high > limit:
        message += f", over the limit {limit:.0%}; it must act on the rows that it was validated for"
    check = Check("abstention.false_abstention", rate.high <= limit, message, rate.high, limit)
    if rate.high > limit and blocks.rows < policy.min_rows and rate.low <= limit:
        message = f"not enough evidence: {table.name} has {blocks.rows} rows, and {policy.min_rows} are needed"
        check = Check.unjudged("abstention.evidence", message, blocks.rows, policy.min_rows)
    by_input = dict(
        zip(case.signature.input_names, _by_thirds(regime, columns, abstains, cells, table, policy), strict=True)
    )
    return [check], {**rate.to_json(), "limit": limit, "rows": blocks.rows, "by_input": by_input}


def _by_thirds(
    regime: Box, columns: Floats, abstains: Mask, cells: Cells, table: Table, policy: Policy
) -> Iterator[list[dict[str, float]]]:
    """For each input, the rate in each third of its regime."""
    edges = np.linspace(regime.low, regime.high, 4, axis=1)[:, 1:-1]
    for column, its in zip(columns, edges, strict=True):
        places = 3 * cells + rank(column, its)
        sums, counts = (
            np.bincount(each, minlength=3 * CELLS).reshape(CELLS, 3).T for each in (places[abstains], places)
        )
        thirds = (Blocks.of(*each, table.grouped) for each in zip(sums, counts, strict=True))
        yield [third.proportion(policy.confidence).to_json() for third in thirds]
