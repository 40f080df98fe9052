"""What a guard's file holds. It comes from a candidate, so nothing in it is believed: the gates judge the result."""

from pathlib import Path
from typing import Annotated, Self

import numpy as np
from pydantic import Field, PositiveFloat, ValidationError

from interlock.artifacts.errors import BadCandidate, Incomplete
from interlock.artifacts.yamlfile import Schema
from interlock.controller.signature import Signature

FILE = "guard.json"
MAX_BYTES = 64 << 20
MAX_LOG_SIGMA = 60.0

Number = Annotated[float, Field(ge=-3.4e38, le=3.4e38)]
Vector = tuple[Number, ...]
Matrix = Annotated[tuple[Vector, ...], Field(min_length=1)]


class Affine(Schema):
    """`x @ weights + bias`."""

    weights: Matrix
    bias: Vector

    @classmethod
    def of(cls, weights: np.ndarray, bias: np.ndarray) -> Self:
        return cls(weights=rounded(weights), bias=rounded(bias))


class Clamp(Schema):
    """Each output is raised to its `floors` and lowered to its `ceilings`, which follow the inputs; then the limits."""

    low: Vector
    high: Vector
    floors: tuple[Affine, ...] = Field((), max_length=256)
    ceilings: tuple[Affine, ...] = Field((), max_length=256)


class Neighbourhood(Schema):
    """A row is near if `(x - mean) * scale @ rotation` lies within 1 of some centre."""

    mean: Vector
    scale: Vector
    rotation: Matrix | None = None
    centres: Matrix


class Hole(Schema):
    """An open stretch of one input's regime that holds no training row."""

    input: int = Field(ge=0)
    low: Number
    high: Number


class Sigma(Schema):
    """`exp(clip(head(z, tanh(hidden(z)))))`, where z is the inputs and the values, standardised.

    With `own`, this multiplies the model's own sigma.
    """

    mean: Vector
    scale: Vector
    hidden: Affine
    head: Affine
    low: tuple[Annotated[float, Field(ge=-MAX_LOG_SIGMA)], ...]
    high: tuple[Annotated[float, Field(le=MAX_LOG_SIGMA)], ...]
    own: bool = False


class Guard(Schema):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    regime_low: Vector
    regime_high: Vector
    neighbourhoods: tuple[Neighbourhood, ...] = Field((), max_length=8)
    holes: tuple[Hole, ...] = ()
    clamp: Clamp | None = None
    sigma: Sigma | None = None
    temperature: PositiveFloat | None = None

    @classmethod
    def read(cls, path: Path, signature: Signature) -> Self:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            raise unusable(f"{path.name} is not a file of at most {MAX_BYTES >> 20} MiB")
        try:
            guard = cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            first = error.errors()[0]
            if first["type"] == "json_invalid":
                raise Incomplete("export.guard", f"{path.name} is cut short, or is not JSON") from None
            raise unusable(f"{path.name}: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        if (guard.inputs, guard.outputs) != (signature.input_names, signature.output_names):
            raise unusable(f"{path.name} was fitted for other columns than this slot's")
        return guard


def unusable(cause: str) -> BadCandidate:
    return BadCandidate("export.guard", f"{cause}; run `interlock guard` again")


def rounded(values: np.ndarray) -> tuple:  # type: ignore[type-arg]
    """As float32, in the fewest digits that give those bits back."""
    values = np.asarray(values, dtype=np.float32)
    return tuple(map(rounded, values)) if values.ndim > 1 else tuple(float(str(value)) for value in values)
