"""A drafted slot, and its text. What only a person can know is marked, and never guessed."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import numpy as np
import yaml

from interlock.artifacts.errors import BadConfig
from interlock.artifacts.yamlfile import FILL_IN
from interlock.controller.signature import Floats, Interval


@dataclass(frozen=True)
class Column:
    """`seen` is what the data covers. `bounds` is the sensor's range or the hardware's limits, if someone knows."""

    name: str
    seen: Interval
    bounds: Interval | None = None
    classes: tuple[str, ...] = ()

    @property
    def vector(self) -> str:
        return vector_of(self.name)


@dataclass
class Draft:
    """`data` is the slot's section of that name. Each of `gates` is a setting and a comment on it."""

    inputs: list[Column]
    outputs: list[Column]
    data: dict[str, Any]
    gates: dict[str, tuple[Any, str]]
    files: dict[str, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def unfilled(self) -> list[str]:
        columns = [column.name for column in (*self.inputs, *self.outputs) if not (column.bounds or column.classes)]
        return columns + [key for settings, _ in self.gates.values() for key in settings if settings[key] == FILL_IN]


def vector_of(name: str) -> str:
    """`obs` for `obs_3`."""
    return re.sub(r"_\d+$", "", name)


def is_vector(names: list[str]) -> bool:
    return len(names) > 1 and names == [f"{vector_of(names[0])}_{index}" for index in range(len(names))]


def covering(values: Floats, margin: float = 0.0) -> Interval:
    """Round numbers around the values, at least `margin` of their span away. Zero is crossed only by a margin."""
    low, high = float(values.min()), float(values.max())
    if low == high:
        return low, high
    span = high - low
    step = 10.0 ** (math.floor(math.log10(span)) - 1)
    low, high = math.floor((low - margin * span) / step) * step, math.ceil((high + margin * span) / step) * step
    return float(f"{low:.12g}"), float(f"{high:.12g}")


def with_bounds(columns: Sequence[Column], given: Sequence[str], option: str) -> list[Column]:
    """Each of `given` is NAME=LOW:HIGH. NAME may be a vector's, or `*`; later ones win."""
    columns = list(columns)
    for text in given:
        name, _, interval = (part.strip() for part in text.rpartition("="))
        try:
            low, high = map(float, interval.split(":"))
        except ValueError:
            raise BadConfig(f"{option} {text}: write it as NAME=LOW:HIGH") from None
        if not -3.4e38 <= low <= high <= 3.4e38:
            raise BadConfig(f"{option} {text}: LOW and HIGH must be finite, and in that order")
        named = [name.casefold() in ("*", each.name.casefold(), each.vector.casefold()) for each in columns]
        if not any(named):
            raise BadConfig(f"{option} {text}: the names are {', '.join(dict.fromkeys(c.vector for c in columns))}")
        columns = [replace(each, bounds=(low, high)) if hit else each for each, hit in zip(columns, named, strict=True)]
    return columns


def slot_text(name: str, draft: Draft) -> str:
    lines = [
        "# yaml-language-server: $schema=../schemas/slot.json",
        "# A draft. Read every line: candidates are held to it. What it leaves out is as `interlock profile` prints.",
        f"name: {_flow(name)}",
        f"task: {'classification' if draft.outputs[0].classes else 'regression'}",
        "",
        "# In the order that a model takes them.",
        "# range: all that the sensor can report, faults included. The envelope must hold over the whole of it.",
        "# regime: where models are validated, drafted from the data. Outside it they must abstain.",
        "inputs:",
        *map(_input, draft.inputs),
        "",
        "# classes: in the order of a model's scores." if draft.outputs[0].classes else "# limits: the hardware's own.",
        "outputs:",
        *(line for _, group in groupby(draft.outputs, lambda c: (c.vector, c.bounds)) for line in _outputs([*group])),
        "",
        "data:",
        *(f"  {key}: {_flow(value)}" for key, value in draft.data.items()),
        "",
        "gates:",
    ]
    for gate, (settings, comment) in draft.gates.items():
        lines += [f"  # {comment}"] * bool(comment) + [f"  {gate}: {_flow(settings)}"]
    lines += [
        '  # envelope: {rules: ["power - last_power <= 5"]}    # linear rules over inputs and outputs',
        '  # reproducibility: {waive: "Vendor model, no recipe"}',
        "",
        "promotion: operator    # or auto, once shadow has passed",
    ]
    return "\n".join(lines) + "\n"


def _input(column: Column) -> str:
    regime = np.clip(column.seen, *column.bounds).tolist() if column.bounds else column.seen
    line = f"  - {_flow({'name': column.name, 'range': column.bounds or FILL_IN, 'regime': regime})}"
    return line + ("    # never changes in the data" if column.seen[0] == column.seen[1] else "")


def _outputs(columns: Sequence[Column]) -> list[str]:
    first = columns[0]
    if first.classes:
        return [f"  - {_flow({'name': first.name, 'classes': first.classes})}"]
    if is_vector([each.name for each in columns]):
        return [f"  - {_flow({'name': first.vector, 'count': len(columns), 'limits': first.bounds or FILL_IN})}"]
    return [
        f"  - {_flow({'name': each.name, 'limits': each.bounds or FILL_IN})}"
        f"    # the data lies within {each.seen[0]:g} to {each.seen[1]:g}"
        for each in columns
    ]


def _flow(value: Any) -> str:
    return str(yaml.safe_dump([_tidy(value)], default_flow_style=True, sort_keys=False, width=math.inf)).strip()[1:-1]


def _tidy(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tidy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tidy(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 1e15 else value
