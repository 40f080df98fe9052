"""Which of a model's output tensors plays which role."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from interlock.artifacts.candidate import ROLES, Manifest
from interlock.artifacts.errors import BadCandidate
from interlock.artifacts.export.wiring import Tensors, columns_named
from interlock.controller.signature import Signature

SPREADS = ("sigma", "variance", "log_sigma", "log_variance")
SCORES = ("logits", "probabilities")
_PER_ROW = ("abstain", "confidence")


@dataclass(frozen=True)
class Source:
    """A role is the columns `picks` of its `tensors` laid side by side, which have these `widths`."""

    tensors: tuple[str, ...]
    widths: tuple[int, ...]
    picks: tuple[int, ...]

    @property
    def takes_all(self) -> bool:
        return self.picks == tuple(range(sum(self.widths)))


Roles = dict[str, Source]


def assign(
    sample: Tensors,
    manifest: Manifest,
    signature: Signature,
    labels: Sequence[str] = (),
    frozen_rows: Callable[[str], int] = lambda _: 0,
) -> Roles:
    """`sample` is each output but the state, on some rows. `labels` are a classifier's own names for its columns.

    `frozen_rows` tells of a tensor that looks too wide whether it really has too many rows.
    """
    widths = {name: tensor.shape[1] for name, tensor in sample.items()}
    shown = ", ".join(f"{name} [batch, {width}]" for name, width in list(widths.items())[:12])
    try:
        if isinstance(manifest.outputs, dict):
            roles = _named({str(role): names for role, names in manifest.outputs.items()}, widths)
        elif manifest.outputs:
            unused = ("state", "ignore") if labels and len(widths) == 1 else ("state",)  # the label is already gone
            roles = _listed([role for role in manifest.outputs if role not in unused], widths, signature)
        else:
            roles = _guessed(sample, widths, signature)
        roles = {role: source for role, source in roles.items() if role not in ("ignore", "state")}
        _check(roles, signature, frozen_rows)
        return {role: _in_slot_order(role, source, signature, labels) for role, source in roles.items()}
    except ValueError as error:
        raise BadCandidate("export.outputs", f"{error}. The model gives {shown}") from None


def _whole(names: Sequence[str], widths: Mapping[str, int]) -> Source:
    sizes = tuple(widths[name] for name in names)
    return Source(tuple(names), sizes, tuple(range(sum(sizes))))


def _named(outputs: Mapping[str, Sequence[str]], widths: Mapping[str, int]) -> Roles:
    outputs = {role: names for role, names in outputs.items() if role != "state"}
    if unknown := [name for names in outputs.values() for name in names if name not in widths]:
        raise ValueError(f"`outputs` names the tensor {unknown[0]!r}, which the model does not have")
    return {role: _whole(names, widths) for role, names in outputs.items()}


def _listed(listed: Sequence[str], widths: Mapping[str, int], signature: Signature) -> Roles:
    if len(widths) == 1 and len(listed) > 1:  # one tensor that holds the roles side by side
        ((name, width),) = widths.items()
        ends = np.cumsum([_width(role, signature) for role in listed]).tolist()
        if ends[-1] == width and len(set(listed)) == len(listed):
            spans = zip(listed, [0, *ends], ends, strict=False)
            return {role: Source((name,), (width,), tuple(range(start, end))) for role, start, end in spans}
    if list(listed) == ["value"]:
        listed = ["value"] * len(widths)
    if len(listed) != len(widths):
        raise ValueError(f"`outputs` lists {len(listed)} roles, and there must be one for each output (or `ignore`)")
    if list(widths) != list(listed) and sorted(widths) == sorted(listed):
        raise ValueError(f"`outputs` lists {', '.join(listed)}, and the tensors have those names in another order")
    pairs = list(zip(listed, widths, strict=True))
    return {role: _whole([name for its, name in pairs if its == role], widths) for role in listed}


def _guessed(sample: Tensors, widths: Mapping[str, int], signature: Signature) -> Roles:
    roles = {name.lower(): _whole([name], widths) for name in widths if name.lower() in ROLES}
    plain = [name for name in widths if name.lower() not in ROLES]
    quantities = [name for name in plain if columns_named(name, signature.output_names)]
    named = sum(len(columns_named(name, signature.output_names)) for name in quantities)
    if signature.task == "regression" and named == len(signature.outputs):  # here `value` would be a critic's
        return roles | {"value": _whole(quantities, widths)}
    if not plain:
        if signature.task == "classification" and list(roles) == ["value"]:
            return {_kind_of_scores(*sample.values()): roles["value"]}
        return roles
    if not roles.keys() & {"value", *SCORES}:
        if signature.task == "classification" and len(plain) == 1:
            return roles | {_kind_of_scores(sample[plain[0]]): _whole(plain, widths)}
        fits = sum(widths[name] for name in plain) == len(signature.outputs) and not quantities
        if signature.task == "regression" and (len(plain) == 1 or fits):
            return roles | {"value": _whole(plain, widths)}
    raise ValueError("say in candidate.yaml which role each output has, as in `outputs: [value, sigma, abstain]`")


def _kind_of_scores(scores: np.ndarray) -> str:
    scores = scores[np.isfinite(scores).all(axis=1)]
    sums_to_one = scores.shape[1] == 1 or np.allclose(scores.sum(axis=1), 1, atol=1e-2)
    return "probabilities" if sums_to_one and ((scores >= -1e-6) & (scores <= 1 + 1e-6)).all() else "logits"


def _width(role: str, signature: Signature) -> int:
    return 1 if role in _PER_ROW else len(signature.outputs[0].classes) if role in SCORES else len(signature.outputs)


def _check(roles: Roles, signature: Signature, frozen_rows: Callable[[str], int]) -> None:
    main, extra = (SCORES, ()) if signature.task == "classification" else (("value",), SPREADS)
    if foreign := [role for role in roles if role not in (*main, *extra, *_PER_ROW)]:
        raise ValueError(f"a {signature.task} slot has no use for {foreign[0]}; it needs {' or '.join(main)}")
    if sum(role in main for role in roles) != 1 or sum(role in extra for role in roles) > 1:
        raise ValueError(f"there must be one output that is {' or '.join(main)}, and at most one spread")
    for role, source in roles.items():
        wanted = _width(role, signature)
        if len(source.picks) != wanted and not (role in SCORES and (len(source.picks), wanted) == (1, 2)):
            if rows := max(map(frozen_rows, source.tensors), default=0):
                raise BadCandidate(
                    "export.outputs",
                    f"given one row, {role} has {rows}. A trace fixes `len(x)` and `int(x.shape[0])` at its example's "
                    "size; write `x.shape[0]` and save the model again, or trace it on one row",
                )
            raise ValueError(f"{role} has {len(source.picks)} columns, and the slot needs {wanted}")


def _in_slot_order(role: str, source: Source, signature: Signature, labels: Sequence[str]) -> Source:
    """Names outrank order: tensors named after the slot's outputs, and a classifier's own labels."""
    places: list[int] = []
    if role == "value":
        places = [at for name in source.tensors for at in columns_named(name, signature.output_names)]
    elif role in SCORES and labels:
        classes = [name.casefold() for name in signature.outputs[0].classes]
        places = [classes.index(label.casefold()) for label in labels if label.casefold() in classes]
        if len(places) != len(labels) and not all(label.lstrip("-").isdigit() for label in labels):
            raise ValueError(f"the model's classes are {', '.join(labels[:20])}, which are not the slot's")
    if sorted(places) != list(range(len(source.picks))):
        return source
    return Source(source.tensors, source.widths, tuple(source.picks[at] for at in np.argsort(places)))
