"""JSON Schemas of the YAML files, for editors, and the standard profile as a file. Both come from the code."""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from interlock.artifacts.candidate import Manifest
from interlock.daemon.site import Site
from interlock.gates.policy import PROFILE_SECTIONS, SlotPolicy

KINDS: dict[str, type[BaseModel]] = {"site": Site, "slot": SlotPolicy, "profile": SlotPolicy, "candidate": Manifest}
_PROFILE_HEAD = """\
# yaml-language-server: $schema=schemas/profile.json
# The standard profile: what a slot gets for each setting that it leaves out. `interlock profile` prints it.
# To hold several slots to other values, copy the lines that you change, and name the copy under `profile:`.
"""


class _AsTyped(GenerateJsonSchema):
    """Also allows the short forms that people type, such as one name for a list of one."""

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        full = super().function_before_schema(schema)
        reader = getattr(schema["function"]["function"], "__name__", "")
        if "json_schema_input_schema" in schema or reader in ("_refuse_unknown_keys", "_lower", "_beside_file"):
            return full
        others = ["string", "number", "boolean", *([] if full.get("type") == "array" else ["array"])]
        return {"anyOf": [full, {"type": others}]}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        full = super().default_schema(schema)
        return {key: value for key, value in full.items() if key != "default" or value is not None}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema(kind: str) -> str:
    schema = KINDS[kind].model_json_schema(schema_generator=_AsTyped)
    schema["properties"].pop("folder", None)
    if kind == "profile":
        schema["properties"] = {key: schema["properties"][key] for key in PROFILE_SECTIONS}
        del schema["required"]
    schema |= {"$schema": _AsTyped.schema_dialect, "title": f"Interlock {kind} file"}
    return json.dumps(schema, indent=1, sort_keys=True) + "\n"


def write_schemas(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for kind in KINDS:
        (folder / f"{kind}.json").write_text(json_schema(kind))


def standard_profile() -> str:
    sections = {name: SlotPolicy.model_fields[name].get_default(call_default_factory=True) for name in PROFILE_SECTIONS}
    return _PROFILE_HEAD + "".join(line + "\n" for name, value in sections.items() for line in _lines(name, value, ""))


def _lines(name: str, value: Any, about: str) -> list[str]:
    """Settings with no standard value are left out."""
    if isinstance(value, BaseModel):
        fields = type(value).model_fields
        inner = [line for key, item in value for line in _lines(key, item, fields[key].description or "")]
        return [f"{name}:", *(f"  {line}" for line in inner)] if inner else []
    if value is None or value in ((), {}):
        return []
    plain = json.loads(json.dumps(value))
    text = yaml.safe_dump([plain], default_flow_style=True, width=1000).strip()[1:-1]
    setting = f"{name}: {text}"
    return [f"{setting:<34}  # {about}" if about else setting]
