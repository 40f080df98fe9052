"""The slot's own trusted code, such as a simulator, as a value that can travel to a worker with no shared disk."""

import ast
import atexit
import hashlib
import importlib
import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Self

from interlock.artifacts.errors import BadEnvironment

# The digest and the import path of the code that this process has loaded, and the top-level names that it brought.
_loaded: tuple[str, str, set[str]] | None = None


@dataclass(frozen=True)
class SlotCode:
    """`files` maps paths below `folder` to their bytes. Modules that are not there must be installed."""

    folder: Path
    files: Mapping[str, bytes]

    @classmethod
    def gather(cls, folder: Path, modules: Iterable[str], assets: Iterable[str] = ()) -> Self:
        """The modules found in `folder`, all that they import from there, and the files that match `assets`."""
        files: dict[str, bytes] = {}
        try:
            waiting = list(modules)
            while waiting:
                top = waiting.pop().partition(".")[0]
                for path in (folder / f"{top}.py", *(folder / top).rglob("*.py")) if top else ():
                    if path.is_file() and (name := path.relative_to(folder).as_posix()) not in files:
                        files[name] = path.read_bytes()
                        waiting.extend(_imports(files[name], path))
            for pattern in assets:
                if not (paths := [path for path in folder.glob(pattern) if path.is_file()]):
                    raise BadEnvironment(f"no file in {folder} matches {pattern!r}")
                files |= {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        except OSError as error:
            raise BadEnvironment(f"{error.filename}: {error.strerror}") from None
        except SyntaxError as error:
            raise BadEnvironment(f"{error.filename}:{error.lineno}: {error.msg}") from None
        return cls(folder, files)

    @cached_property
    def digest(self) -> str:
        listing = sorted((name, hashlib.sha256(content).hexdigest()) for name, content in self.files.items())
        return hashlib.sha256(json.dumps(listing).encode()).hexdigest()

    def load(self, target: str) -> Any:
        """The object that `module:name` names."""
        self.activate()
        module, _, name = target.partition(":")
        return reduce(getattr, name.split("."), importlib.import_module(module))

    def activate(self) -> None:
        """Makes these files importable, in place of another slot's or of an older version of them."""
        global _loaded
        identity = f"{self.folder}:{self.digest}"
        if _loaded and _loaded[0] == identity:
            return
        if _loaded:
            if _loaded[1] in sys.path:
                sys.path.remove(_loaded[1])
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] in _loaded[2] and _loaded[1] in repr(module):
                    del sys.modules[name]
            _loaded = None
        if not self.files:
            return
        root = str(self.folder if self._is_on_disk() else self._unpack())
        sys.path.insert(0, root)
        # Python trusts cached bytecode when the source's size and second are the same, so an edit could be missed.
        sys.dont_write_bytecode = True
        importlib.invalidate_caches()
        _loaded = identity, root, {Path(name).parts[0].removesuffix(".py") for name in self.files}

    def _is_on_disk(self) -> bool:
        try:
            return all((self.folder / name).read_bytes() == content for name, content in self.files.items())
        except OSError:
            return False

    def _unpack(self) -> Path:
        root = Path(tempfile.mkdtemp(prefix="interlock-slot-"))
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        for name, content in self.files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(content)
        return root


def _imports(source: bytes, path: Path) -> Iterator[str]:
    for node in ast.walk(ast.parse(source, path)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module
