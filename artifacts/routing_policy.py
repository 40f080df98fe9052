"""The `routing` section of a slot: when a model may act."""

from functools import cached_property
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from interlock.artifacts.yamlfile import AnyCase, BadKey, Schema, Share, listed
from interlock.controller.risk import DISTANCE, RiskRule, Routing, parse_condition
from interlock.controller.routing import FIXED_REASONS
from interlock.controller.signature import Signature

Texts = Annotated[tuple[str, ...], BeforeValidator(listed, json_schema_input_type=str | list[str])]


class RiskRulePolicy(Schema):
    name: str = Field(min_length=1, max_length=64, description="Rejections are counted under this name.")
    level: Annotated[Literal["high", "medium"], AnyCase] = "high"
    when: Texts = Field(min_length=1, description="A comparison such as `contacts >= 1`, or several that all hold.")


class RoutingPolicy(Schema):
    min_confidence: Share | None = Field(None, description="Of the `confidence` output, else of the top class.")
    min_margin: Share | None = Field(None, description="Between the probabilities of the top two classes.")
    max_consecutive: int | None = Field(None, ge=1, description="Model steps in a row before one fallback step.")
    signals: Texts = Field((), description="Numbers that the controller passes to step() for the risk rules.")
    risk: tuple[RiskRulePolicy, ...] = Field((), description="A model acts only where none of these fires.")

    @cached_property
    def settings(self) -> Routing:
        """What the dual gate takes, and a release carries."""
        risk = tuple(RiskRule(rule.name, rule.level, rule.when) for rule in self.risk)
        return Routing(self.min_confidence, self.min_margin, self.max_consecutive, self.signals, risk)

    def review(self, signature: Signature) -> None:
        """Raises BadKey(("routing", ...)) where this section does not fit the slot's columns."""
        if self.min_margin is not None and signature.task != "classification":
            raise BadKey(("routing", "min_margin"), "needs `task: classification`; a regression has no second class")
        taken = {name.casefold() for name in signature.input_names + signature.output_names}
        if self.risk and DISTANCE in taken:
            raise BadKey(("routing", "risk"), f"{DISTANCE!r} is a built-in signal; rename the column of that name")
        taken.add(DISTANCE)
        for index, name in enumerate(self.signals):
            if not name or name.casefold() in taken:
                raise BadKey(("routing", "signals", index), f"must differ from each column, signal and {DISTANCE!r}")
            taken.add(name.casefold())
        reasons = set(FIXED_REASONS)
        for index, rule in enumerate(self.risk):
            if rule.name in reasons:
                raise BadKey(("routing", "risk", index, "name"), "is the name of another rule or of a built-in reason")
            reasons.add(rule.name)
            for text in rule.when:
                try:
                    parse_condition(text, self.settings.names(signature))
                except ValueError as error:
                    raise BadKey(("routing", "risk", index, "when"), str(error)) from None
