"""controller.yaml, and the folder that enrolment writes around it."""

import difflib
import math
import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self, get_args

import yaml

from interlock.controller.durable import write_atomically
from interlock.controller.names import checked_name, checked_url
from interlock.controller.signature import Signature, Task

CONFIG_FILE = "controller.yaml"
DEFAULT_POLL = 2.0
MAX_BUFFER = 10_000_000

_UNITS = {"ms": 1e-3, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


class BadControllerConfig(ValueError):
    """controller.yaml, or a file that it names, is wrong. The message names the line."""


@dataclass(frozen=True)
class Config:
    """`folder` holds the file, and all that the controller keeps. `inputs` and `outputs` are the application's."""

    folder: Path
    slot: str
    name: str
    root: Path
    url: str | None = None
    token_file: Path | None = None
    certificate: Path | None = None
    releases_url: str | None = None
    poll: float = DEFAULT_POLL
    timeout: float = 10.0
    buffer: int | None = None
    task: str | None = None
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        folder, found = path.absolute().parent, dict[str, Any]()
        known = [field.name for field in fields(cls)][1:]
        for key_node, node in _compose(path):
            key = str(key_node.value).strip()
            try:
                if key not in known:
                    close = difflib.get_close_matches(key.lower(), known, n=1)
                    raise ValueError(
                        "unknown key; " + (f"did you mean {close[0]!r}?" if close else f"use {', '.join(known)}")
                    )
                if key in found:
                    raise ValueError("is given twice")
                found[key] = _value(key, node, folder)
            except ValueError as error:
                raise BadControllerConfig(f"{path}:{key_node.start_mark.line + 1}: {key}: {error}") from None
        needed = ["slot", "name", "root", *([] if "releases_url" in found else ["url"])]
        if missing := [key for key in needed if key not in found]:
            raise BadControllerConfig(f"{path}: {missing[0]} is needed; `interlock enroll` writes this file")
        return cls(folder, **found)

    def read_file(self, path: Path) -> bytes:
        try:
            return path.read_bytes()
        except OSError as error:
            raise BadControllerConfig(f"{path}: {error.strerror}; `interlock enroll` writes it") from None

    def mismatch(self, signature: Signature) -> str | None:
        """How the slot's columns differ from those that the application was written for."""
        for key, theirs in columns_of(signature).items():
            ours = getattr(self, key)
            if ours is not None and list(ours) != theirs:
                pairs = zip((*ours, "nothing"), (*theirs, "nothing"), strict=False)
                here, there = next(pair for pair in pairs if pair[0] != pair[1])
                return f"the slot's {key} have {there} where {CONFIG_FILE} has {here}; update it and the application"
        return None


def columns_of(signature: Signature) -> dict[str, list[str]]:
    return {
        "inputs": [_label(column.name, column.unit) for column in signature.inputs],
        "outputs": [_label(column.name, ", ".join(column.classes) or column.unit) for column in signature.outputs],
    }


def write_enrolment(
    folder: Path,
    *,
    slot: str,
    name: str,
    url: str,
    token: str,
    trust_root: bytes,
    signature: Signature,
    certificate: bytes | None = None,
    poll: float = DEFAULT_POLL,
) -> Path:
    """`certificate` is the daemon's, in PEM form, to pin. Returns the path of controller.yaml."""
    try:
        url = checked_url(url, private=True)
    except ValueError as error:
        raise BadControllerConfig(f"{url}: {error}") from None
    settings: dict[str, Any] = {"slot": slot, "name": name, "url": url, "root": "root.json", "token_file": "token"}
    write_atomically(folder / "root.json", trust_root)
    write_atomically(folder / "token", f"{token}\n".encode(), 0o600)
    if certificate is not None:
        settings["certificate"] = "daemon.pem"
        write_atomically(folder / "daemon.pem", certificate)
    text = yaml.safe_dump(settings | {"poll": poll, "task": signature.task}, sort_keys=False)
    text += "# What the application passes and expects, in order. No model acts while the slot says otherwise.\n"
    text += yaml.safe_dump(columns_of(signature), default_flow_style=None, allow_unicode=True, width=120)
    write_atomically(folder / CONFIG_FILE, text.encode())
    return folder / CONFIG_FILE


def _label(name: str, detail: str) -> str:
    return f"{name} ({detail})" if detail else name


def _compose(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        document = yaml.compose(path.read_bytes(), yaml.BaseLoader)
    except OSError as error:
        raise BadControllerConfig(f"{path}: {error.strerror}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise BadControllerConfig(f"{path}: not valid UTF-8 YAML: {' '.join(str(error).split())}") from None
    if not isinstance(document, yaml.MappingNode):
        raise BadControllerConfig(f"{path}: must hold `key: value` lines")
    return list(document.value)


def _value(key: str, node: yaml.Node, folder: Path) -> Any:
    if key in ("inputs", "outputs"):
        if not isinstance(node, yaml.SequenceNode) or not all(isinstance(item, yaml.ScalarNode) for item in node.value):
            raise ValueError("must be a list of names")
        return tuple(item.value.strip() for item in node.value)
    if not isinstance(node, yaml.ScalarNode) or not (text := node.value.strip()):
        raise ValueError("needs one value; give it, or remove the key")
    if key in ("root", "token_file", "certificate"):
        return folder / text
    if key in ("url", "releases_url"):
        return checked_url(text, private=key == "url")
    if key in ("poll", "timeout"):
        return _seconds(text)
    if key == "task":
        if text.lower() not in get_args(Task):
            raise ValueError("must be regression or classification")
        return text.lower()
    if key == "buffer":
        if not (text.isdecimal() and 0 < int(text) <= MAX_BUFFER):
            raise ValueError(f"must be a whole number of steps, 1 or more and up to {MAX_BUFFER}")
        return int(text)
    return checked_name(text)


def _seconds(text: str) -> float:
    match = re.fullmatch(rf"(\d*\.?\d+(?:e[-+]?\d+)?)\s*({'|'.join(_UNITS)})?", text.lower())
    seconds = float(match[1]) * _UNITS.get(match[2], 1) if match else math.nan
    if not 0 < seconds <= 86400:
        raise ValueError("write a duration above 0 and up to a day, like 500ms, 2s or 1m")
    return seconds
