"""Does the model hold across the regime? A healthy average can hide a band that it never saw."""

from collections.abc import Iterator
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from interlock.artifacts.errors import BadEnvironment
from interlock.artifacts.slot import Column, Slot
from interlock.artifacts.yamlfile import BadKey, Names, Schema, Share
from interlock.controller.signature import Floats
from interlock.gates.case import Case
from interlock.gates.generalisation_bands import Band, Errors, banded, labelled_rows, merged_bands
from interlock.gates.generalisation_evidence import describe_variables, extrapolation_note, regime_of, tracked_errors
from interlock.gates.holdout import HoldoutPolicy, obstacles, per_output, rows_needed
from interlock.gates.result import Check, Findings
from interlock.gates.statistics.proportion import trials_needed
from interlock.gates.trained_range import trained_ranges

# A few stray rows at each end do not widen what a model was trained on.
STRAYS = 4
DISTANCES = (0.0, 0.5, 1.0, 2.0, 4.0, np.inf)
DISTANCE = "the distance from the training data"

_Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])


class Effects(Schema):
    actions: Names = Field(min_length=1, description="The inputs that are actions. The rest are the state.")
    outputs: Names = Field((), description="The outputs that they move. Default: all.")
    max_error: float = Field(0.5, gt=0, lt=1, description="As a share of the true effect. Ignoring the action gives 1.")
    min_pairs: int = Field(30, ge=10)


class Adaptation(Schema):
    examples: Annotated[tuple[PositiveInt, ...], _Listed] = Field((16, 64), min_length=1)
    learning_rates: Annotated[tuple[PositiveFloat, ...], _Listed] = Field((1e-4, 1e-3), min_length=1)
    episodes: int = Field(3, ge=2, le=100)
    gain: float = Field(0.1, gt=0, lt=1, description="The fall in error for which the examples needed are tracked.")
    max_harm: Share = Field(0, description="The share by which the error may rise in the worst case.")


class Policy(HoldoutPolicy):
    variables: Names = Field((), description="The physical variables. Default: each input whose regime varies.")
    bands: int = Field(5, ge=2, le=20, description="Equal parts of each variable's regime.")
    max_band_error: PositiveFloat | dict[str, PositiveFloat] | None = Field(
        None, description="The RMSE or error rate in any band. Default: twice the accuracy gate's limit."
    )
    min_band_rows: int = Field(30, ge=20, description="A thinner band is joined to its neighbour.")
    min_coverage: Share = Field(0.25, gt=0, description="The share of a variable's regime that training must span.")
    max_gap: Share = Field(0.35, gt=0, description="The widest share of a variable's regime with no holdout row.")
    confidence: float = Field(0.95, ge=0.8, le=0.999)
    effects: Effects | None = None
    adaptation: Adaptation | None = None

    def review(self, slot: Slot) -> None:
        super().review(slot)
        per_output(self.max_band_error, slot, ("max_band_error",))
        if not self.columns(slot):
            raise BadKey(("variables",), "no input has a `regime` that varies; give one, or waive the gate")
        if self.effects:
            if slot.task == "classification":
                raise BadKey(("effects",), "needs `task: regression`: a class has no size of effect")
            places(self.effects.outputs, slot.outputs, ("effects", "outputs"))
            if len(places(self.effects.actions, slot.inputs, ("effects", "actions"))) == len(slot.signature.inputs):
                raise BadKey(("effects", "actions"), "leaves no input to be the state")
        if self.adaptation and slot.data.validation is None:
            raise BadKey(("adaptation",), "needs `data.validation`: a recipe never sees the holdout")

    def columns(self, slot: Slot) -> list[int]:
        regimes = [column.regime for column in slot.signature.inputs]
        varying = [index for index, regime in enumerate(regimes) if regime and regime[0] < regime[1]]
        named = places(self.variables, slot.inputs, ("variables",))
        if fixed := [index for index in named if index not in varying]:
            raise BadKey(("variables",), f"{slot.signature.input_names[fixed[0]]} needs a `regime` that varies")
        return named or varying


def places(names: tuple[str, ...], columns: tuple[Column, ...], key: tuple[str, ...]) -> list[int]:
    """Where the named columns are. A name declared with `count` stands for all of its own."""
    known = [{name.casefold(), column.name.casefold()} for column in columns for name in column.names]
    for name in names:
        if not any(name.casefold() in spellings for spellings in known):
            raise BadKey(key, f"{name!r} is not one of {', '.join(column.name for column in columns)}")
    return [index for index, spellings in enumerate(known) if spellings & {name.casefold() for name in names}]


def judge(case: Case, policy: Policy) -> Findings:
    from interlock.gates.generalisation_adaptation import adaptation
    from interlock.gates.generalisation_effects import effects

    train = case.data.training(case.own_table)
    if train is None or not len(train):
        raise BadEnvironment("there are no training rows: set `data.train` in the slot, or `train` in the candidate")
    columns = policy.columns(case.slot)
    trained = dict(zip(columns, trained_ranges(train, columns, STRAYS), strict=True))
    checks = [_coverage(case, policy, column, *trained[column]) for column in columns]
    if unfit := obstacles(case, policy, "generalisation"):
        return Findings(checks + unfit)

    everywhere, inside = labelled_rows(case, policy.confidence)
    judged, signature = everywhere[inside], case.signature
    limits, names = _limits(case, policy, judged), signature.output_names
    least = max(
        policy.min_band_rows, 4 * trials_needed(min(limits[0], 1), policy.confidence) if judged.classifier else 0
    )
    bands = {}
    for column in columns:
        name, x, ends = signature.input_names[column], judged.x[:, column], regime_of(signature, column)
        bands[column] = merged_bands(judged, x, np.linspace(*ends, policy.bands + 1), least, policy.min_groups)
        checks += _gap(name, x, *ends, policy)
        checks += _in_every_band("band", name, bands[column], names, limits, policy)
    distance = train.distance(everywhere.x)
    near = merged_bands(judged, distance[inside], np.array(DISTANCES), least, policy.min_groups)
    checks += _in_every_band("distance", DISTANCE, near, names, limits, policy)

    variables = describe_variables(signature, everywhere, trained, bands, policy.bands)
    tracked = tracked_errors(variables, names)
    evidence: dict[str, Any] = {
        "metric": "error_rate" if judged.classifier else "rmse",
        "outputs": [{"name": name, "limit": limit} for name, limit in zip(names, limits, strict=True)],
        "variables": variables,
        "distance": [band.to_json() for band in banded(everywhere, distance, np.array(DISTANCES))],
    }
    for key, found in (
        ("effects", policy.effects and effects(case, policy.effects, judged)),
        ("adaptation", policy.adaptation and adaptation(case, policy.adaptation)),
    ):
        if found:
            checks += found.checks
            evidence[key] = {name: part for name, part in found.evidence.items() if name != "tracked"}
            tracked |= found.evidence.get("tracked", {})
    return Findings(checks, evidence | {"tracked": tracked}, extrapolation_note(variables, names))


def _coverage(case: Case, policy: Policy, column: int, first: float, last: float) -> Check:
    name, (low, high) = case.signature.input_names[column], regime_of(case.signature, column)
    share = max(0.0, min(last, high) - max(first, low)) / max(high - low, 1e-45)
    seen = f"at {first:.4g} only" if first == last else f"from {first:.4g} to {last:.4g}"
    message = f"{name}: trained {seen}, which spans {share:.0%} of the regime {low:.4g} to {high:.4g}"
    if share < policy.min_coverage:
        message += f" (at least {policy.min_coverage:.0%} is needed); train across the regime, or narrow it"
    return Check("generalisation.coverage", share >= policy.min_coverage, message, share, policy.min_coverage, name)


def _limits(case: Case, policy: Policy, rows: Errors) -> list[float]:
    """With no limit here or from the accuracy gate, each band must beat the best constant for the whole regime."""
    from interlock.gates.policy import SlotPolicy

    if isinstance(case.slot, SlotPolicy) and not case.slot.gates.accuracy.waive:
        defaults = [2 * limit for limit in case.slot.gates.accuracy.limits(case.slot)]
    elif rows.classifier:
        defaults = [max(1 - np.bincount(rows.y[:, 0].astype(np.intp)).max() / len(rows), 1 / len(rows))]
    else:
        defaults = rows.y.std(axis=0, dtype=np.float64).tolist()
    given = per_output(policy.max_band_error, case.slot, ("max_band_error",))
    return [limit or default for limit, default in zip(given, defaults, strict=True)]


def _gap(name: str, values: Floats, low: float, high: float, policy: Policy) -> Iterator[Check]:
    points = np.unique(np.concatenate([[low], values, [high]]))
    gaps = np.diff(points)
    if (points == points.round()).all() and values.min() == low and values.max() == high:
        gaps = gaps - 1  # a count or a switch has nothing between its values
    if (share := float(gaps.max() / (high - low))) > policy.max_gap:
        middle = float(points[gaps.argmax() : gaps.argmax() + 2].mean())
        message = (
            f"not enough evidence: {share:.0%} of {name}'s regime, around {middle:.2g}, has no holdout row; "
            "add rows there, or narrow the regime"
        )
        yield Check("generalisation.evidence", False, message, share, policy.max_gap, name, blocked=True)


def _in_every_band(
    code: str, variable: str, bands: list[Band], names: tuple[str, ...], limits: list[float], policy: Policy
) -> Iterator[Check]:
    """Each output's worst band."""
    for output, (name, limit) in enumerate(zip(names, limits, strict=True)):
        band = bands[int(np.argmax([band.errors[output].high for band in bands]))]
        error = band.errors[output]
        passed = error.high <= limit
        span = f"{band.low:.4g} to {band.high:.4g}" if np.isfinite(band.high) else f"{band.low:.4g} or more"
        message = (
            f"{name}: worst where {variable} is {span}, with an error of {error.value:.4g} "
            f"({policy.confidence:.0%} bound {error.high:.4g}), {'within' if passed else 'above'} the limit {limit:.4g}"
        )
        if not passed and error.value < limit:
            needed = rows_needed(band.rows, error.high - error.value, limit - error.value)
            message += f"; only the bound is over, so a better model or about {needed:,} holdout rows there would pass"
        elif not passed:
            message += "; train on more rows there"
        subject = f"{name} by {variable}" if code == "band" else name
        yield Check(f"generalisation.{code}", passed, message, error.high, limit, subject)
