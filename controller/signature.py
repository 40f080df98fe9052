"""A slot's inputs, outputs, limits and rules, and the tests of them that gates and controllers share.

Models compute in float32, so each range, regime and limit stands for the float32 nearest to it: a clamp at 0.1
meets a limit of 0.1. Past that, limits are exact and inclusive. Every test is false for NaN.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from interlock.controller.rules import Inequality, parse_rule

Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]
Interval = tuple[float, float]
Task = Literal["regression", "classification"]

# In float32, `last + 5` breaks `power - last <= 5` by up to half a unit in the last place. A rule may be exceeded by
# this share of its size: its bound, plus each output's weight times its largest limit.
RULE_ALLOWANCE = 2.0**-21
LARGEST = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Input:
    name: str
    range: Interval
    regime: Interval | None = None
    unit: str = ""


@dataclass(frozen=True)
class Output:
    """A classifier's command is the index of its top class, so its limits are 0 and the last index."""

    name: str
    limits: Interval
    classes: tuple[str, ...] = ()
    unit: str = ""


@dataclass(frozen=True)
class Box:
    low: NDArray[np.float32]
    high: NDArray[np.float32]

    @classmethod
    def of(cls, intervals: list[Interval]) -> Self:
        low, high = np.array(intervals, dtype=np.float32).T.copy()
        return cls(low, high)

    def within(self, rows: Floats) -> Mask:
        """Per cell."""
        return (rows >= self.low) & (rows <= self.high)

    def contains(self, rows: Floats) -> Mask:
        """Per row."""
        return np.asarray(self.within(rows).all(axis=-1))


@dataclass(frozen=True)
class Rules:
    """Row k holds when `on_inputs[k] @ x + on_outputs[k] @ command <= bound[k] + allowance[k]`, in float64."""

    texts: tuple[str, ...]
    on_inputs: NDArray[np.float64]
    on_outputs: NDArray[np.float64]
    bound: NDArray[np.float64]
    allowance: NDArray[np.float64]

    @cached_property
    def ceiling(self) -> NDArray[np.float64]:
        return self.bound + self.allowance

    def values(self, x: Floats, command: Floats) -> Floats:
        """The left side of each rule, per row."""
        with np.errstate(invalid="ignore"):
            return x @ self.on_inputs.T + command @ self.on_outputs.T

    def hold(self, x: Floats, command: Floats) -> Mask:
        """Per row and rule."""
        return self.values(x, command) <= self.ceiling


@dataclass(frozen=True)
class Signature:
    task: Task
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    rule_texts: tuple[str, ...] = ()

    @cached_property
    def input_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.inputs)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.outputs)

    @cached_property
    def range(self) -> Box:
        return Box.of([column.range for column in self.inputs])

    @cached_property
    def regime(self) -> Box:
        return Box.of(list(self.regimes))

    @cached_property
    def limits(self) -> Box:
        return Box.of([column.limits for column in self.outputs])

    @cached_property
    def inequalities(self) -> tuple[Inequality, ...]:
        names = self.input_names + self.output_names
        return tuple(part for text in self.rule_texts for part in parse_rule(text, names))

    @cached_property
    def rules(self) -> Rules:
        names = self.input_names + self.output_names
        weights = np.zeros((len(self.inequalities), len(names)))
        for row, rule in zip(weights, self.inequalities, strict=True):
            for name, weight in rule.terms:
                row[names.index(name)] = weight
        on_inputs, on_outputs = np.split(weights, [len(self.inputs)], axis=1)
        bound = np.array([rule.bound for rule in self.inequalities], dtype=np.float64)
        size = np.abs(bound) + np.abs(on_outputs) @ np.maximum(np.abs(self.limits.low), np.abs(self.limits.high))
        texts = tuple(rule.text for rule in self.inequalities)
        return Rules(texts, on_inputs, on_outputs, bound, RULE_ALLOWANCE * size)

    @cached_property
    def shape(self) -> list[Any]:
        """What a model depends on: a model built for one shape cannot run under another."""
        return [
            self.task,
            [[column.name, column.unit] for column in self.inputs],
            [[column.name, column.unit, list(column.classes)] for column in self.outputs],
        ]

    @property
    def regimes(self) -> tuple[Interval, ...]:
        """An input that declares no regime is valid over its whole range."""
        return tuple(column.regime or column.range for column in self.inputs)

    def narrowed(self, regimes: Sequence[Interval]) -> Self:
        """With the part of its regime that lies in these too. With none given, as it is."""
        if not regimes:
            return self
        shared = ((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(self.regimes, regimes, strict=True))
        return replace(self, inputs=tuple(replace(c, regime=r) for c, r in zip(self.inputs, shared, strict=True)))

    def permits(self, x: Floats, command: Floats) -> Mask:
        """Per row: the command is finite, inside the limits, and obeys every rule."""
        return np.asarray(self.limits.contains(command) & self.rules.hold(x, command).all(axis=-1))

    def to_json(self) -> dict[str, Any]:
        inputs, outputs = (tuple(dict(vars(column)) for column in side) for side in (self.inputs, self.outputs))
        return {"task": self.task, "inputs": inputs, "outputs": outputs, "rules": self.rule_texts}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        def frozen(column: Mapping[str, Any]) -> dict[str, Any]:
            return {key: tuple(value) if isinstance(value, list) else value for key, value in column.items()}

        return cls(
            fields["task"],
            tuple(Input(**frozen(column)) for column in fields["inputs"]),
            tuple(Output(**frozen(column)) for column in fields["outputs"]),
            tuple(fields["rules"]),
        )
