"""A slot's routing settings, and its risk rules as linear inequalities."""

import re
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np

from interlock.controller.rules import Inequality, parse_rule
from interlock.controller.signature import LARGEST, Signature

DISTANCE = "training_distance"

_OPPOSITE = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "\u2264": ">", "\u2265": "<"}
_COMPARISON = re.compile(r"`[^`]*`|([<>]=?|[\u2264\u2265])")


@dataclass(frozen=True)
class RiskRule:
    """Fires when every condition in `when` is true."""

    name: str
    level: Literal["high", "medium"]
    when: tuple[str, ...]


@dataclass(frozen=True)
class Routing:
    min_confidence: float | None = None
    min_margin: float | None = None
    max_consecutive: int | None = None
    signals: tuple[str, ...] = ()
    risk: tuple[RiskRule, ...] = ()

    def names(self, signature: Signature) -> tuple[str, ...]:
        """What a risk rule may speak of."""
        return (*signature.input_names, *signature.output_names, *self.signals, DISTANCE)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        risk = tuple(RiskRule(rule["name"], rule["level"], tuple(rule["when"])) for rule in fields["risk"])
        return cls(**{**fields, "signals": tuple(fields["signals"]), "risk": risk})


@dataclass(frozen=True)
class Condition:
    """True when all of `inequalities` hold; if `negated`, when one of them does not. None of them is strict."""

    inequalities: tuple[Inequality, ...]
    negated: bool = False


def parse_condition(text: str, names: Collection[str]) -> Condition:
    """Takes what a rule takes, and also `abs(...) > limit`. Raises ValueError, naming the cause."""
    try:
        return Condition(tuple(map(_inclusive, parse_rule(text, names))))
    except ValueError:
        signs = [match for match in _COMPARISON.finditer(text) if match[1]]
        if len(signs) != 1:
            raise
    opposite = text[: signs[0].start()] + _OPPOSITE[signs[0][1]] + text[signs[0].end() :]
    return Condition(tuple(map(_inclusive, parse_rule(opposite, names))), negated=True)


def _inclusive(rule: Inequality) -> Inequality:
    terms, bound = rule.terms, rule.bound
    if len(terms) == 1:
        # Like a limit, a threshold stands for the nearest float32: a speed of 0.7 meets `speed >= 0.7`.
        ((name, weight),) = terms
        terms = ((name, 1.0 if weight > 0 else -1.0),)
        bound = float(np.float32(np.clip(bound / abs(weight), -LARGEST, LARGEST)))
    return Inequality(rule.text, terms, float(np.nextafter(bound, -np.inf)) if rule.strict else bound)
