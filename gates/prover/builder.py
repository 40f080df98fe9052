"""Tensor arithmetic that records a Program instead of computing.

A tensor that depends on the inputs is an array of variable numbers, so reshaping and slicing it cost nothing.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from interlock.gates.prover import curves
from interlock.gates.prover import program as p
from interlock.gates.prover.program import Ids, Linear, Map, Node, Precision, Program, Reals, Unsupported

MAX_VARIABLES = 4_000_000
# A kernel may round each term a few more times than its sum has terms, as it scales it or adds up blocks.
SPARE_ROUNDINGS = 8
_PRECISIONS = {"float16": p.HALF, "float32": p.SINGLE, "float64": p.DOUBLE}


@dataclass(frozen=True, eq=False)
class Symbolic:
    ids: Ids
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.ids.shape)


Tensor = Symbolic | NDArray[Any]


def rearranged(tensor: Tensor, move: Callable[[NDArray[Any]], Any]) -> Tensor:
    """`move` only copies elements about."""
    if isinstance(tensor, Symbolic):
        return Symbolic(np.asarray(move(tensor.ids)), tensor.dtype)
    return np.asarray(move(tensor))


class Builder:
    """With `machine` off, the nodes are the exact real functions. `label` names the operator being lowered."""

    def __init__(self, inputs: int, machine: bool) -> None:
        self.machine = machine
        self.label = ""
        self._inputs = self._size = inputs
        self._nodes: list[Node] = []
        # Per node: the length of the sum that it ends, which a bias or a scale may be part of, as in Gemm and Conv.
        self._sum_lengths: list[float] = []

    def program(self) -> Program:
        return Program(self._inputs, self._size, tuple(self._nodes))

    def precision(self, dtype: np.dtype[Any]) -> Precision:
        if dtype.kind in "iu":
            return p.INTEGER
        if dtype.kind == "b" or not self.machine:
            return p.EXACT
        if dtype.name not in _PRECISIONS:
            raise Unsupported(f"arithmetic in {dtype.name}")
        return _PRECISIONS[dtype.name]

    def symbolic(self, tensor: Tensor) -> Symbolic:
        if isinstance(tensor, Symbolic):
            return tensor
        if tensor.dtype.kind in "iu" and (abs(tensor.astype(np.float64)) >= 2**53).any():
            raise Unsupported("an integer of more than 53 bits among computed values")
        values, where = np.unique(tensor.astype(np.float64), return_inverse=True)
        ids = self._add(
            Map(
                self._size,
                self.label,
                p.EXACT,
                p.CONSTANT,
                np.zeros((0, len(values)), np.int64),
                np.stack([values] * 3),
            )
        )
        return Symbolic(ids[where].reshape(tensor.shape), tensor.dtype)

    def joined(self, tensors: Sequence[Tensor], join: Callable[[list[NDArray[Any]]], Any]) -> Tensor:
        """`join` only copies elements about."""
        constants = [tensor for tensor in tensors if not isinstance(tensor, Symbolic)]
        if len(constants) == len(tensors):
            return np.asarray(join(constants))
        return Symbolic(np.asarray(join([self.symbolic(tensor).ids for tensor in tensors])), tensors[0].dtype)

    def linear(self, sources: Ids, weights: ArrayLike, bias: ArrayLike, dtype: np.dtype[Any], roundings: float) -> Ids:
        """[groups, k] sources and [groups or 1, k, m] weights give [groups, m] variables."""
        matrix = _finite(weights)
        shift = np.broadcast_to(_finite(bias), (len(sources), matrix.shape[2]))
        precision = self.precision(dtype)
        node = Linear(self._size, self.label, precision, sources, matrix, shift, np.abs(shift), roundings)
        return self._add(node, roundings if roundings > 1 else 0).reshape(shift.shape)

    def product(self, sources: Ids, weights: ArrayLike, dtype: np.dtype[Any]) -> Ids:
        """A matrix product, summed in any order."""
        return self.linear(sources, weights, 0.0, dtype, sources.shape[1] + SPARE_ROUNDINGS)

    def total(self, x: Symbolic, weight: float = 1.0) -> Symbolic:
        """Sums the last axis."""
        count = x.shape[-1]
        ids = self.product(x.ids.reshape(-1, count), np.full((1, count, 1), weight), x.dtype)
        return Symbolic(ids.reshape(x.shape[:-1]), x.dtype)

    def affine(self, x: Symbolic, scale: ArrayLike, shift: ArrayLike, roundings: float = 1) -> Symbolic:
        ids, scales, shifts = np.broadcast_arrays(x.ids, _finite(scale), _finite(shift))
        if (scales == 1).all() and (folded := self._into_bias(ids, shifts, x.dtype)) is not None:
            return Symbolic(folded, x.dtype)
        if roundings:
            roundings += self._sum_length(ids)
        out = self.linear(ids.reshape(-1, 1), scales.reshape(-1, 1, 1), shifts.reshape(-1, 1), x.dtype, roundings)
        return Symbolic(out.reshape(ids.shape), x.dtype)

    def add(self, a: Tensor, b: Tensor, sign: float = 1.0, exact: bool = False) -> Symbolic:
        """a + sign * b."""
        if not isinstance(b, Symbolic):
            return self.affine(self.symbolic(a), 1.0, sign * b.astype(np.float64), 0 if exact else 1)
        if not isinstance(a, Symbolic):
            return self.affine(b, sign, a, 0 if exact else 1)
        pairs = np.stack(np.broadcast_arrays(a.ids, b.ids), axis=-1)
        dtype, roundings = (np.dtype(bool), 0.0) if exact else (a.dtype, 1 + self._sum_length(pairs))
        ids = self.linear(pairs.reshape(-1, 2), [[[1.0], [sign]]], 0.0, dtype, roundings)
        return Symbolic(ids.reshape(pairs.shape[:-1]), a.dtype)

    def multiply(self, a: Tensor, b: Tensor) -> Symbolic:
        if not isinstance(b, Symbolic):
            return self.affine(self.symbolic(a), b, 0.0)
        if not isinstance(a, Symbolic):
            return self.affine(b, a, 0.0)
        if np.array_equal(a.ids, b.ids):
            return self.curve(curves.SQUARE, a)
        return self.map(p.PRODUCT, [a, b], a.dtype, relative=4)

    def divide(self, a: Tensor, b: Tensor) -> Symbolic:
        if a.dtype.kind != "f":
            raise Unsupported("division of integers")
        if isinstance(b, Symbolic):
            return self.multiply(a, self.curve(curves.RECIPROCAL, b))
        if not b.all():
            raise Unsupported("division by a constant zero")
        return self.affine(self.symbolic(a), 1 / b.astype(np.float64), 0.0)

    def power(self, x: Symbolic, exponent: int) -> Symbolic:
        if exponent == 1:
            return x
        square = self.curve(curves.SQUARE, self.power(x, exponent // 2))
        return self.multiply(square, x) if exponent % 2 else square

    def rounded(self, x: Symbolic, roundings: float = 1) -> Symbolic:
        """To x's own type."""
        ids = self.linear(x.ids.reshape(-1, 1), [[[1.0]]], 0.0, x.dtype, roundings) if self.machine else x.ids
        return Symbolic(ids.reshape(x.shape), x.dtype)

    def curve(self, kind: int, x: Symbolic, parameter: float = 0.0, widen: float = 1.0) -> Symbolic:
        shape = curves.SHAPES[kind]
        errors = (widen * shape.relative, widen * shape.absolute, widen * shape.of_argument)
        return self.known(self.map(kind, [x], x.dtype, (parameter,), *errors), floor=shape.floor)

    def leaky(self, x: Symbolic, slope: ArrayLike) -> Symbolic:
        exact = np.isin(slope, (-1, 0, 1)).all()
        return self.map(p.KINK, [x], x.dtype, (0.0, _finite(slope), 1.0), relative=0 if exact else 1)

    def extreme(self, kind: int, a: Tensor, b: Tensor) -> Symbolic:
        """MAXIMUM or MINIMUM, which never round."""
        if not isinstance(a, Symbolic):
            a, b = self.symbolic(b), a
        if isinstance(b, Symbolic):
            return self.map(kind, [self.add(a, b, -1.0, exact=True), b, a], a.dtype)
        if (b == (-np.inf if kind == p.MAXIMUM else np.inf)).all():
            return Symbolic(np.broadcast_arrays(a.ids, b)[0], a.dtype)
        if np.isnan(b).any():
            raise Unsupported("a clamp at NaN")
        return self.map(p.KINK, [a], a.dtype, (b, *((0.0, 1.0) if kind == p.MAXIMUM else (1.0, 0.0))))

    def clip(self, x: Symbolic, low: float, high: float) -> Symbolic:
        return self.extreme(p.MINIMUM, self.extreme(p.MAXIMUM, x, np.array(low)), np.array(high))

    def extreme_of(self, kind: int, x: Symbolic) -> Symbolic:
        """Reduces the last axis, as a tournament."""
        ids = x.ids
        while ids.shape[-1] > 1:
            half = ids.shape[-1] // 2
            won = self.extreme(kind, Symbolic(ids[..., :half], x.dtype), Symbolic(ids[..., half : 2 * half], x.dtype))
            ids = np.concatenate([won.ids, ids[..., 2 * half :]], axis=-1)
        return Symbolic(ids[..., 0], x.dtype)

    def greater(self, a: Tensor, b: Tensor, or_equal: bool = False) -> Symbolic:
        if not isinstance(a, Symbolic):
            return self.negation(self.greater(self.symbolic(b), a, not or_equal))
        if isinstance(b, Symbolic):
            a, b = self.add(a, b, -1.0, exact=True), np.array(0.0)
        threshold = b.astype(np.float64)
        if np.isnan(threshold).any():
            raise Unsupported("a comparison with NaN")
        return self.map(p.STEP, [a], np.dtype(bool), (np.nextafter(threshold, -np.inf) if or_equal else threshold,))

    def equal(self, a: Tensor, b: Tensor) -> Symbolic:
        return self.extreme(p.MINIMUM, self.greater(a, b, True), self.greater(b, a, True))

    def negation(self, x: Symbolic) -> Symbolic:
        return self.affine(x, -1.0, 1.0, roundings=0)

    def select(self, condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
        if isinstance(condition, Symbolic):
            return self.map(p.SELECT, [condition, self.symbolic(a), self.symbolic(b)], a.dtype)
        return self.joined([a, b], lambda pair: np.where(condition, *pair))

    def noise(self, x: Symbolic, share: float) -> Symbolic:
        """Anything up to `share` of x's size."""
        ids = self.map(p.NOISE, [x], x.dtype)
        node = self._nodes[-1]
        assert isinstance(node, Map)
        self._nodes[-1] = replace(node, of_argument=share)
        return ids

    def map(
        self,
        kind: int,
        arguments: Sequence[Symbolic],
        dtype: np.dtype[Any],
        parameters: Sequence[ArrayLike] = (),
        relative: float = 0.0,
        absolute: float = 0.0,
        of_argument: float = 0.0,
    ) -> Symbolic:
        """Errors are given in roundings."""
        padded = [np.asarray(number, dtype=np.float64) for number in (*parameters, 0.0, 0.0, 0.0)[:3]]
        arrays = np.broadcast_arrays(*(argument.ids for argument in arguments), *padded)
        sources, numbers = np.stack([a.ravel() for a in arrays[:-3]]), np.stack([a.ravel() for a in arrays[-3:]])
        precision = self.precision(dtype)
        errors = [precision.drift(count) if count else 0.0 for count in (relative, absolute, of_argument)]
        errors[1] += precision.tiny if any(errors) else 0.0
        node = Map(self._size, self.label, precision, kind, sources, numbers, *errors)
        return Symbolic(self._add(node).reshape(arrays[0].shape), dtype)

    def known(self, x: Symbolic, floor: float = -np.inf, ceiling: float = np.inf) -> Symbolic:
        """Records bounds that the node just added, `x`, keeps unless it is NaN."""
        node = self._nodes[-1]
        assert (x.ids >= node.start).all()
        self._nodes[-1] = replace(node, floor=max(floor, node.floor), ceiling=min(ceiling, node.ceiling))
        return x

    def _add(self, node: Node, sum_length: float = 0) -> Ids:
        if node.stop > MAX_VARIABLES:
            raise Unsupported(f"more than {MAX_VARIABLES:,} intermediate values")
        self._nodes.append(node)
        self._sum_lengths.append(sum_length)
        self._size = node.stop
        return np.arange(node.start, node.stop)

    def _index(self, variable: int) -> int:
        return bisect_right(self._nodes, variable, key=lambda node: node.start) - 1

    def _sum_length(self, ids: Ids) -> float:
        starts = np.array([node.start for node in self._nodes], dtype=np.int64)
        return float(np.array([0.0, *self._sum_lengths])[starts.searchsorted(ids, "right")].max(initial=0.0))

    def _into_bias(self, ids: Ids, shifts: Reals, dtype: np.dtype[Any]) -> Ids | None:
        """A copy of the product that `ids` is the whole of, with `shifts` in its bias."""
        if not ids.size or ids.min() < self._inputs:
            return None
        node = self._nodes[self._index(int(ids.min()))]
        if not isinstance(node, Linear) or node.roundings <= 1 or node.floor > -np.inf or node.ceiling < np.inf:
            return None
        whole = np.array_equal(np.sort(ids, axis=None), np.arange(node.start, node.stop))
        if not whole or node.precision is not self.precision(dtype):
            return None
        shift = np.empty(node.bias.shape)
        shift.flat[ids - node.start] = shifts
        roundings = node.roundings + 1
        copy = replace(
            node, start=self._size, bias=node.bias + shift, bias_size=node.bias_size + abs(shift), roundings=roundings
        )
        return self._add(copy, roundings)[ids - node.start]


def _finite(numbers: ArrayLike) -> Reals:
    array = np.asarray(numbers, dtype=np.float64)
    if not np.isfinite(array).all():
        raise Unsupported("a weight that is not finite")
    return array
