"""The `data` section of a slot."""

import io
from typing import Any, Literal

from pydantic import Field, field_validator, model_validator

from interlock.artifacts.yamlfile import BadKey, RelativePath, Schema, Seconds
from interlock.controller.signature import Signature


class Missing(Schema):
    """A bare number stands for `max_share`, and a bare list for `values`."""

    max_share: float = Field(0.05, ge=0, lt=1, description="The share of a table's rows that may be dropped.")
    values: tuple[str, ...] = Field((), description="Numbers that mark a bad reading, such as -9999. Words always do.")

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, fields: Any) -> Any:
        if isinstance(fields, list | tuple):
            return {"values": fields}
        return {"max_share": fields} if isinstance(fields, str | int | float) else fields


class Layout(Schema):
    """What a table's file cannot say about itself."""

    columns: tuple[str, ...] = Field((), description="Every column's name, in order, for text with no header.")
    decimal: Literal[".", ","] | None = Field(None, description="Needed only where 1,234 could be read both ways.")
    encoding: str | None = Field(None, description="Of text tables that are neither UTF-8 nor UTF-16, such as cp1252.")
    time_format: str | None = Field(None, description="A strptime format, for dates that could be read both ways.")
    missing: Missing = Field(default_factory=Missing, description="Rows with a blank or bad reading are dropped.")

    @field_validator("encoding")
    @classmethod
    def _is_a_text_encoding(cls, encoding: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding or "utf-8")
        except LookupError:
            raise ValueError("is not a text encoding; try utf-8, utf-16 or cp1252") from None
        return encoding


class DataPolicy(Layout):
    train: RelativePath | None = Field(None, description="What recipes train on, unless a candidate brings its own.")
    validation: RelativePath | None = Field(None, description="Labelled rows for `check`, `guard` and thresholds.")
    holdout: RelativePath | None = Field(None, description="Labelled rows that only the gates may read.")
    ood: RelativePath | None = Field(None, description="Inputs on which a model must abstain.")
    probes: RelativePath | None = Field(None, description="Inputs that the envelope always tries.")
    time: str | None = Field(None, min_length=1, description="The column that orders the rows: numbers or timestamps.")
    group: str | None = Field(None, min_length=1, description="The column that names each row's shot, unit or episode.")
    gap: Seconds | None = Field(
        None,
        description="The least time between rows of different tiers: a duration, or a number if `time` is a count.",
    )
    radius: float | None = Field(
        None, gt=0, description="The least distance between rows of different tiers, in widths of the regime."
    )

    def review(self, signature: Signature) -> None:
        """Raises BadKey(("data", ...)) where this section does not fit the slot's columns."""
        if self.gap and not self.time:
            raise BadKey(("data", "gap"), "needs `time`, the column that it is measured on")
        outputs = {name.casefold() for name in signature.output_names}
        for key, column in (("time", self.time), ("group", self.group)):
            if column and column.casefold() in outputs:
                raise BadKey(("data", key), "names an output")
        if self.time and self.group and self.time.casefold() == self.group.casefold():
            raise BadKey(("data", "group"), "must be another column than `time`")
