import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["controller", "artifacts", "gates", "daemon"]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS[:-1])
def test_imports_run_one_way(layer):
    above = tuple(f"interlock.{name}." for name in LAYERS[LAYERS.index(layer) + 1 :])
    sources = [path for path in (ROOT / layer).rglob("*.py") if "build" not in path.relative_to(ROOT).parts]
    assert sources
    assert not [(path, name) for path in sources for name in imported_by(path) if f"{name}.".startswith(above)]


def test_every_package_is_in_the_wheel():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    folders = {path.parent for top in setup["package-dir"].values() for path in (ROOT / top).rglob("__init__.py")}
    assert {".".join(("interlock", *folder.relative_to(ROOT).parts)) for folder in folders} == set(setup["packages"])


def loaded_after(code):
    script = f"import sys\n{code}\nprint(*sys.modules)"
    return set(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    )


def test_the_daemons_own_process_imports_nothing_that_runs_a_model():
    heavy = {"torch", "scipy", "numba", "onnx", "onnxruntime", "pyarrow", "matplotlib"}
    assert not heavy & loaded_after("import interlock.daemon.process")


def test_help_imports_no_library_but_the_command_lines_own():
    code = "from interlock.daemon.cli import main\nsys.argv = ['', '--help']\ntry: main()\nexcept SystemExit: pass"
    assert not {"numpy", "pydantic", "sqlite3"} & loaded_after(code)
