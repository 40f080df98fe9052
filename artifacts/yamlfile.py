"""YAML that people type, read into a validated schema. Errors name the file, the line, the key and the value.

Scalars are read as text and the schema gives them their type, so `1e-3` is a number where one is wanted, and a
class called `no` or `010` keeps its name.
"""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails, PydanticCustomError

from interlock.artifacts.errors import BadConfig
from interlock.artifacts.yamltext import Key, Text, read_yaml

FILL_IN = "FILL_IN"  # marks what `interlock init` cannot know

_UNITS = {
    "ns": 1e-9,
    "us \u00b5s \u03bcs": 1e-6,
    "ms": 1e-3,
    "s sec secs second seconds": 1,
    "m min mins minute minutes": 60,
    "h hr hrs hour hours": 3600,
    "d day days": 86400,
    "w week weeks": 604800,
}
SECONDS_IN = {name: seconds for names, seconds in _UNITS.items() for name in names.split()}
_PLAIN_WORDS = {
    "float_parsing": "must be a finite number, with a decimal point and no unit",
    "int_parsing": "must be a whole number",
    "bool_parsing": "must be true or false",
    "tuple_type": "must be a list, such as [a, b]",
    "model_type": "must hold `key: value` settings, with a space after each colon",
    "dict_type": "must hold `key: value` settings, with a space after each colon",
    "string_type": "must be text; put it in quotes",
}


class BadKey(ValueError):
    """Raised by a validator that checks several keys together, to point at the one that is wrong."""

    def __init__(self, key: Key, message: str) -> None:
        super().__init__(message)
        self.key = key


class Schema(BaseModel):
    """Unknown keys and non-finite numbers are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = {field.alias or name: field for name, field in cls.model_fields.items()}
        for key, value in fields.items():
            if key not in known:
                close = difflib.get_close_matches(str(key).lower(), known, n=1)
                hint = f"did you mean {close[0]!r}?" if close else f"the keys here are {', '.join(known)}"
                if value is None and not close:
                    hint = "inside { } a comma ends a value, so quote text that has one, and write decimals as 0.5"
                raise BadKey((key,), f"unknown key; {hint}")
        typed = {key: _as_typed(key, value, known[key]) for key, value in fields.items() if isinstance(value, Text)}
        return fields | typed


def _as_typed(key: str, text: Text, field: FieldInfo) -> Any:
    """A count may be written 1e6, and a list of one text as that text."""
    if field.annotation in (int, int | None):
        if re.fullmatch(r"[1-9]\d{0,2}([.,]\d{3})+", text):
            raise BadKey((key,), "write a whole number with no separator of thousands")
        if re.fullmatch(r"\d{1,15}(\.\d+)?[eE]\+?\d\d?", text):
            return float(text)
    has_own_reader = any(isinstance(each, BeforeValidator) for each in field.metadata)
    return [text] if field.annotation == tuple[str, ...] and not has_own_reader else text


def _beside_file(value: Any) -> Any:
    if isinstance(value, str) and "\0" in value:
        raise ValueError("a path cannot hold a null character")
    return value.folder / value if isinstance(value, Text) else value


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    part = rf"(\d+(?:\.\d+)?)\s*({'|'.join(sorted(SECONDS_IN, key=len, reverse=True))})\s*"
    if re.fullmatch(f"(?:{part})+", value.lower()):
        return sum(float(number) * SECONDS_IN[unit] for number, unit in re.findall(part, value.lower()))
    if re.fullmatch(r"[-+\d.eE]+", value):
        return value
    raise PydanticCustomError("duration", "write a duration like 90s, 15m, 1h30m or 7d")


def _pair(value: Any) -> Any:
    if value == FILL_IN or (isinstance(value, list) and FILL_IN in value):
        raise ValueError("is yours to fill in, as [low, high], from the data sheet of the sensor or the hardware")
    if isinstance(value, str) or (isinstance(value, list) and len(value) != 2):
        raise ValueError("write it as [low, high], with decimal points")
    return value


def _ordered(interval: tuple[float, float]) -> tuple[float, float]:
    if interval[0] > interval[1]:
        raise ValueError("write it as [low, high]")
    return interval


def listed(value: Any) -> Any:
    """Lets a list of one text be written as that text."""
    return [value] if isinstance(value, str) else value


def _typed(value: Any) -> Any:
    """Arguments for someone else's function have no schema, so they are read as YAML would read them."""
    if isinstance(value, dict):
        return {key: _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, str):
        return value
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return {"true": True, "false": False}.get(value.lower(), str(value))


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


_Float32 = Annotated[float, Field(ge=-3.4e38, le=3.4e38)]

RelativePath = Annotated[Path, BeforeValidator(_beside_file)]
Seconds = Annotated[float, Field(ge=0), BeforeValidator(_seconds, json_schema_input_type=float | str)]
Interval = Annotated[
    tuple[_Float32, _Float32],
    BeforeValidator(_pair, json_schema_input_type=tuple[float, float]),
    AfterValidator(_ordered),
]
Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, lt=1)]
Names = Annotated[tuple[str, ...], BeforeValidator(listed)]
Arguments = Annotated[dict[str, Any], BeforeValidator(_typed)]
AnyCase = BeforeValidator(_lower)


@dataclass(frozen=True)
class Document:
    path: Path
    fields: dict[str, Any]
    places: dict[Key, str]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path, *read_yaml(path))

    def over(self, base: Document) -> Document:
        """This document, with what it leaves out taken from `base`."""
        return Document(self.path, _merge(base.fields, self.fields), base.places | self.places)

    def validate[S: BaseModel](self, schema: type[S]) -> S:
        try:
            return schema.model_validate(self.fields)
        except ValidationError as error:
            problems: dict[Key, str] = {}
            for details in error.errors():
                key, message = self._explain(details)
                problems.setdefault(key, message)
            # A union reports each of its forms; the one that got furthest is the one that was meant.
            deepest = [key for key in problems if not any(other[: len(key)] == key != other for other in problems)]
            raise BadConfig("\n".join(self.describe(key, problems[key]) for key in deepest[:20])) from None

    def describe(self, key: Key, message: str) -> str:
        known = next((key[:end] for end in range(len(key), 0, -1) if key[:end] in self.places), None)
        place = self.places[known] if known else self.path
        name = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")
        value = _at(self.fields, key)
        shown = f" = {str(value)[:80]}" if isinstance(value, str | list) else ""
        return f"{place}: {name}{shown}: {message}" if name else f"{place}: {message}"

    def _explain(self, details: ErrorDetails) -> tuple[Key, str]:
        key: Key = ()
        for part in details["loc"]:  # pydantic adds the names of a union's forms, which are not in the file
            if (*key, part) in self.places or (details["type"] == "missing" and part == details["loc"][-1]):
                key = (*key, part)
        cause = details.get("ctx", {}).get("error")
        if isinstance(cause, ValueError):
            return (*key, *(cause.key if isinstance(cause, BadKey) else ())), str(cause)
        if details["type"] == "missing":
            return key, "is needed"
        if details["input"] == FILL_IN:
            return key, "is yours to fill in"
        if details["input"] is None:
            return key, "has no value; give one, or remove the key"
        return key, _PLAIN_WORDS.get(details["type"]) or details["msg"].replace("Input should", "must")


def _merge(base: Any, top: Any) -> Any:
    if isinstance(base, dict) and isinstance(top, dict):
        return base | {key: _merge(base.get(key), value) for key, value in top.items()}
    return top


def _at(fields: Any, key: Key) -> Any:
    try:
        for part in key:
            fields = fields[part]
    except LookupError, TypeError:
        return None
    return fields
