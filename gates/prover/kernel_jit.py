"""How the kernel is compiled and cached, and `Lanes`: sixteen float64 numbers that are worked on at once.

The kernel allocates nothing and holds no lock, so threads run it side by side. Floating point stays strict.
"""

import hashlib
import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

from interlock.gates.prover import curves

WIDTH = 16

_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)


def compiled(function: _Function) -> _Function:
    """Callable from compiled code only."""
    return cast(_Function, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def entry_point(function: _Function) -> _Function:
    """Callable from Python, and kept on disk with all that it calls."""
    folder = cache_folder()
    before, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(folder)
    try:
        return cast(_Function, numba.njit(nogil=True, cache=folder is not None, **_OPTIONS)(function))
    finally:
        numba.config.CACHE_DIR = before


def cache_folder() -> Path | None:
    """The first place that can be written, under a name that changes with the source.

    numba itself watches only the entry point's file, and would run stale code after a change to any other.
    """
    here = Path(__file__).parent
    sources = sorted([*here.glob("kernel_*.py"), here / "curves.py", here / "program.py"])
    name = "prover-" + hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
    chosen = [Path(os.environ[key].split(":")[0]) for key in ("NUMBA_CACHE_DIR", "CACHE_DIRECTORY") if os.getenv(key)]
    home = Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "interlock"  # noqa: PTH111 (no raise)
    shared = Path(tempfile.gettempdir()) / f"interlock-{os.getuid()}"
    for base in (*chosen, here / "__pycache__", home, shared):
        try:
            base.mkdir(0o700 if base == shared else 0o755, parents=True, exist_ok=True)
            # The cache is code: a folder that someone else made or can write is not used.
            if base == shared and (base.lstat().st_uid != os.getuid() or base.lstat().st_mode & 0o077):
                continue
            (base / name).mkdir(exist_ok=True)
            tempfile.TemporaryFile(dir=base / name).close()
        except OSError:
            continue
        return base / name
    return None


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_LANES = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _VECTOR)


def _address(context: Any, builder: Any, kind: Any, array: Any, index: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [index]), _VECTOR.as_pointer())


def _load(_: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_address(context, builder, array, *values), align=8)

    return _LANES(array, types.int64), emit


def _store(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[2], _address(context, builder, array, *values[:2]), align=8)

    return types.void(array, types.int64, _LANES), emit


def _spread(builder: Any, value: Any) -> Any:
    if value.type == _VECTOR:
        return value
    first = builder.insert_element(ir.Constant(_VECTOR, ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), WIDTH), None))


def _emitter(operation: Callable[..., Any], arguments: tuple[Any, ...], result: Any = _LANES) -> Any:
    """A lane-wise operation, for which a plain number stands for sixteen copies of itself."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return operation(builder, *(_spread(builder, value) for value in values))

    return result(*(kind if kind == _LANES else types.float64 for kind in arguments)), emit


def _llvm(name: str) -> Callable[..., Any]:
    def call(builder: Any, *values: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * len(values))
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{WIDTH}f64"), values)

    return call


def _sum_lanes(builder: Any, lanes: Any) -> Any:
    width = WIDTH
    while width > 1:
        width //= 2
        halves = [ir.Constant(ir.VectorType(ir.IntType(32), width), list(range(at, at + width))) for at in (0, width)]
        lanes = builder.fadd(*(builder.shuffle_vector(lanes, lanes, half) for half in halves))
    return builder.extract_element(lanes, ir.IntType(32)(0))


def _choose(builder: Any, test: Any, yes: Any, no: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", test, ir.Constant(_VECTOR, None)), yes, no)


def _named(name: str, typer: Callable[..., Any]) -> Any:
    typer.__name__ = name
    return intrinsic(typer)


# `load` and `store` take a C-ordered float64 array and a flat index, and check no bounds.
load = _named("load", _load)
store = _named("store", _store)
lanes = _named("lanes", lambda _, a: _emitter(lambda builder, value: value, (a,)))
times_plus = _named("times_plus", lambda _, a, b, c: _emitter(_llvm("fmuladd"), (a, b, c)))
magnitude = _named("magnitude", lambda _, a: _emitter(_llvm("fabs"), (a,)))
if_positive = _named("if_positive", lambda _, test, yes, no: _emitter(_choose, (test, yes, no)))
total = _named("total", lambda _, a: _emitter(_sum_lanes, (a,), types.float64))

overload(curves.erf, jit_options=_OPTIONS)(lambda x: lambda x: math.erf(x))
curve_value = compiled(curves.value)
curve_slope = compiled(curves.slope)
