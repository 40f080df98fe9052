"""Reads a YAML file into lists, mappings and text, within limits, and notes the line of every key."""

import re
from pathlib import Path
from typing import Any

import yaml

from interlock.artifacts.errors import BadConfig

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000  # counted with aliases expanded

_SYNTAX_HINTS = {
    "\\t": "; use spaces, not tabs",
    "'`'": "; remove the Markdown fence, or quote a rule that starts with a backtick",
    "mapping values": "; check the indentation and the space after each colon, and quote text that has a colon",
    "alias": "; quote text that starts with *",
}

Key = tuple[str | int, ...]


class Text(str):
    """A scalar that knows the folder of its file."""

    folder: Path


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[Key, str]]:
    """The fields, and the `file:line` of each."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise BadConfig(f"{path}: a YAML file may have {MAX_BYTES >> 20} MiB")
        # Text pasted from a web page has no-break spaces, which YAML would not count as indentation.
        text = yaml.reader.Reader(content).buffer.removesuffix("\0").replace("\xa0", " ")
        root = yaml.compose(_without_tabs(text), yaml.BaseLoader)
    except OSError as error:
        raise BadConfig(f"{path}: {error.strerror}") from None
    except yaml.reader.ReaderError as error:
        raise BadConfig(f"{path}: {error.reason} at byte {error.position}; save it as UTF-8 text") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = next((hint for sign, hint in _SYNTAX_HINTS.items() if sign in str(error.problem)), "")
        raise BadConfig(f"{path}:{line}: not valid YAML: {error.problem}{hint}") from None
    except RecursionError:
        raise BadConfig(f"{path}: nested more than {MAX_DEPTH} deep") from None
    if not isinstance(root, yaml.MappingNode):
        raise BadConfig(f"{path}: {'is empty' if root is None else 'must hold `key: value` lines'}")
    reader = _Reader(path)
    return reader.value(root, (), 0), reader.places


def _without_tabs(text: str) -> str:
    """YAML forbids tabs because their width is unknown, which matters only if other lines are indented with spaces."""
    if re.search(r"(?m)^ *\t[ \t]*[^\s#]", text) and re.search(r"(?m)^ [ \t]*[^\s#]", text):
        return text
    return re.sub(r"""(?m)^[^"'\n]*\t""", lambda unquoted: unquoted[0].expandtabs(2), text)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.folder = path.absolute().parent
        self.places: dict[Key, str] = {}
        self.count = 0

    def value(self, node: yaml.Node, key: Key, depth: int) -> Any:
        self.count += 1
        if depth > MAX_DEPTH or self.count > MAX_VALUES:
            raise BadConfig(f"{self._place(node)}: more than {MAX_DEPTH} levels, or {MAX_VALUES} values with aliases")
        self.places.setdefault(key, self._place(node))
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*key, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, depth)
        if isinstance(node, yaml.ScalarNode) and not node.style and node.value in ("", "~", "null"):
            return None
        text = Text(node.value.strip())
        text.folder = self.folder
        return text

    def _mapping(self, node: yaml.MappingNode, key: Key, depth: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for name_node, item in node.value:
            if not isinstance(name_node, yaml.ScalarNode):
                raise BadConfig(f"{self._place(name_node)}: a key must be a plain name")
            name = name_node.value.strip()
            if name == "<<" and isinstance(item, yaml.MappingNode):
                inherited |= self.value(item, key, depth + 1)
                continue
            if name in fields:
                raise BadConfig(f"{self._place(name_node)}: {name} is given twice; also at {self.places[*key, name]}")
            self.places[*key, name] = self._place(name_node)
            fields[name] = self.value(item, (*key, name), depth + 1)
        return inherited | fields

    def _place(self, node: yaml.Node) -> str:
        return f"{self.path}:{node.start_mark.line + 1}"
