"""The `edge` section of a slot: what its controllers can run, and what building the edge file may cost."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, ByteSize, Field

from interlock.artifacts.yamlfile import Schema, Seconds

MAX_MODEL_BYTES = 1 << 30

Precision = Literal["fp32", "fp16", "int8"]


def _precision(value: object) -> object:
    return value.lower().replace("float", "fp") if isinstance(value, str) else value


class EdgePolicy(Schema):
    precision: Annotated[Precision, BeforeValidator(_precision)] = Field(
        "fp32", description="How the edge file stores its weight matrices."
    )
    opset: int | None = Field(None, ge=7, description="The newest opset that controllers run. Default: as this host.")
    ir_version: int | None = Field(None, ge=4, description="The newest IR version that controllers run.")
    max_size: ByteSize = Field(ByteSize(256 << 20), gt=0, le=MAX_MODEL_BYTES, description="Such as 500kB or 2MiB.")
    export_timeout: Seconds = Field(120, gt=0, description="For loading and exporting, or running, an offline model.")
    export_memory: ByteSize = Field(ByteSize(4 << 30), ge=1 << 30, description="For the same. Torch itself counts.")
