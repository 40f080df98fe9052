"""How the kernel is compiled, and `Lanes`: sixteen float64 numbers that are worked on at once.

The kernel allocates nothing and holds no lock, so threads run it side by side. It calls nothing but the C library's
mathematics, so its machine code runs without numba. Floating point stays strict.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, cast

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, models, overload, register_model

from interlock.gates.prover import curves
from interlock.gates.prover.kernel_layout import WIDTH, Code, Work

_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True, "no_cpython_wrapper": True}
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """Callable from compiled code only."""
    return cast(Function, numba.njit(**_OPTIONS)(function))


def entry_point(explore: Callable[..., int], code: Code, work: Work) -> tuple[str, str]:
    """LLVM's text for a function that calls `explore`, and its name. It takes tuples like these as tables."""
    read_code, read_work = _table_reader(numba.typeof(code)), _table_reader(numba.typeof(work))

    def enter(code: Any, work: Any, effort: float, bar: float, at_root: int) -> int:
        return explore(read_code(code), read_work(work), effort, bar, at_root != 0)

    table = numba.types.CPointer(types.int64)
    signature = types.int64(table, table, types.float64, types.float64, types.int64)
    function = numba.njit(signature, **_OPTIONS)(enter)
    return function.inspect_llvm(signature.args), function.overloads[signature.args].fndesc.mangled_name


def _table_reader(kind: Any) -> Any:
    """Makes a tuple from a table that holds each number, and each array's address, shape and strides."""

    def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
        words = (builder.load(builder.gep(values[0], [ir.IntType(64)(place)])) for place in itertools.count())

        def read(member: Any) -> Any:
            if not isinstance(member, types.Array):
                return context.cast(builder, next(words), types.int64, member)
            array = context.make_array(member)(context, builder)
            data = builder.inttoptr(next(words), array.data.type)
            shape, strides = (list(itertools.islice(words, member.ndim)) for _ in range(2))
            size = context.get_abi_sizeof(context.get_data_type(member.dtype))
            context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=size, meminfo=None)
            return array._getvalue()

        return context.make_tuple(builder, kind, [read(member) for member in kind])

    return intrinsic(lambda _, table: (kind(table), emit))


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

next_single: Any = types.ExternalFunction("nextafterf", types.float32(types.float32, types.float32))
next_double: Any = types.ExternalFunction("nextafter", types.float64(types.float64, types.float64))

overload(curves.erf, jit_options={"_nrt": False})(lambda x: lambda x: math.erf(x))
curve_value = compiled(curves.value)
curve_slope = compiled(curves.slope)
