"""The part of a slot's file that describes the machine: its inputs, its outputs, its data and its controllers."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from interlock.artifacts.data_policy import DataPolicy
from interlock.artifacts.edge_policy import EdgePolicy
from interlock.artifacts.routing_policy import RoutingPolicy
from interlock.artifacts.yamlfile import AnyCase, BadKey, Interval, Schema
from interlock.controller.names import NAME_PATTERN, checked_name
from interlock.controller.signature import Input, Output, Signature

Name = Annotated[str, AfterValidator(checked_name), Field(json_schema_extra={"pattern": NAME_PATTERN})]


class Column(Schema):
    name: str = Field(min_length=1, description="The column's name in tables and rules.")
    unit: str = ""
    count: int | None = Field(None, ge=1, le=100_000, description="Declares name_0 to name_<count - 1> at once.")

    @property
    def names(self) -> list[str]:
        return [self.name] if self.count is None else [f"{self.name}_{index}" for index in range(self.count)]


class InputColumn(Column):
    range: Interval = Field(description="All that the sensor can report. The envelope must hold over the whole of it.")
    regime: Interval | None = Field(None, description="Where models are validated. Outside it they must abstain.")

    @model_validator(mode="after")
    def _regime_is_inside_range(self) -> Self:
        if self.regime and not (self.range[0] <= self.regime[0] and self.regime[1] <= self.range[1]):
            raise BadKey(("regime",), f"must lie inside the range {list(self.range)}")
        return self


class OutputColumn(Column):
    limits: Interval | None = Field(None, description="The hardware's limits, inclusive.")
    classes: tuple[str, ...] = Field((), description="A classifier's classes, in the order of its scores.")


class Slot(Schema):
    name: Name
    description: str = ""
    task: Annotated[Literal["regression", "classification"], AnyCase] = "regression"
    inputs: tuple[InputColumn, ...] = Field(min_length=1, description="In the model's column order.")
    outputs: tuple[OutputColumn, ...] = Field(min_length=1)
    data: DataPolicy = Field(default_factory=DataPolicy)
    edge: EdgePolicy = Field(default_factory=EdgePolicy)
    routing: RoutingPolicy = Field(default_factory=RoutingPolicy)
    folder: Path = Field(Path(), description="Set when the file is read: the folder that holds it.")

    @property
    def rule_texts(self) -> tuple[str, ...]:
        return ()

    @cached_property
    def signature(self) -> Signature:
        inputs = [Input(name, each.range, each.regime, each.unit) for each in self.inputs for name in each.names]
        outputs = [
            Output(name, each.limits or (0.0, len(each.classes) - 1.0), each.classes, each.unit)
            for each in self.outputs
            for name in each.names
        ]
        return Signature(self.task, tuple(inputs), tuple(outputs), self.rule_texts)

    @model_validator(mode="after")
    def _columns_fit_the_task(self) -> Self:
        for index, output in enumerate(self.outputs):
            if self.task == "regression" and output.classes:
                raise BadKey(("outputs", index, "classes"), "needs `task: classification`")
            if self.task == "regression" and output.limits is None:
                raise BadKey(("outputs", index, "limits"), "is needed: the hardware's [low, high]")
            if self.task == "classification" and (index or output.count or output.limits):
                raise BadKey(("outputs", index), "a classifier has one output, with a name and classes")
            if self.task == "classification" and len(set(output.classes)) < max(2, len(output.classes)):
                raise BadKey(("outputs", index, "classes"), "must list two or more different classes")
        names = Counter(name.casefold() for column in (*self.inputs, *self.outputs) for name in column.names)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise BadKey(("inputs",), f"{repeated[0]!r} is declared twice; tables match names in any letter case")
        self.data.review(self.signature)
        self.routing.review(self.signature)
        return self
