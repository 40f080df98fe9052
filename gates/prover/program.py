"""A model as straight-line code over numbered scalar variables. The first variables are the inputs.

A variable stands for the value that the machine computes. Each node says how far that can be from the exact function
of the node's arguments, so whatever follows from the nodes is true of the machine.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float64]
Ids = NDArray[np.int64]
Flags = NDArray[np.bool_]

# Every inexact node is widened by this share of its size, which covers the prover's own float64 rounding.
PAD = 2.0**-40

# Kinds of Map, by arguments (a, b, c) and parameters (p, q, r). Smooth curves are numbered from CURVES up.
CONSTANT = 0  # p
KINK = 1  # the line through (p, p) with slope q to the left and r to the right
MAXIMUM = 2  # max(b, c), where a = c - b
MINIMUM = 3  # min(b, c), where a = c - b
PRODUCT = 4  # a * b
STEP = 5  # 1 if a > p, else 0
SELECT = 6  # b if a is 1, c if a is 0; p is 1 where a tests whether c is NaN
ROUND = 7  # an integer from a + p to a + q
NOISE = 8  # 0, but for its error
IS_NAN = 9  # 1 if a is NaN, else 0
CURVES = 10


class Unsupported(Exception):
    """The graph uses something that the prover has no sound model of. The message names it."""


@dataclass(frozen=True)
class Precision:
    """`unit` is the relative error of one rounding, `tiny` the absolute one, and `top` the largest finite value."""

    dtype: type[np.floating[Any]]
    unit: float
    tiny: float
    top: float

    def drift(self, roundings: float) -> float:
        """The relative error of a term that is rounded this many times."""
        return float(np.expm1(roundings * np.log1p(self.unit))) + PAD


HALF = Precision(np.float16, 2.0**-11, 2.0**-14, 65504.0)
SINGLE = Precision(np.float32, 2.0**-24, 2.0**-126, float(np.finfo(np.float32).max))
# The constants inside the runtime's float64 kernels are often float32, so these count as no finer.
DOUBLE = Precision(np.float64, SINGLE.unit, 2.0**-1000, 1e300)
EXACT = Precision(np.float64, 0.0, 0.0, 1e300)
# Exact until it may wrap, and then unknown.
INTEGER = Precision(np.float64, 0.0, 0.0, 2.0**31 - 1)


@dataclass(frozen=True, eq=False)
class Linear:
    """Group g, column m is `sum(weights[g, k, m] * sources[g, k]) + bias[g, m]`. Groups may share one weight matrix.

    The error is at most `drift` times the sum of the terms' sizes, in any order of summation. `bias_size` is the
    size of the constants that were added up to make the bias. With `roundings` at most 1 the node is one correctly
    rounded operation, which is monotone.
    """

    start: int
    label: str
    precision: Precision
    sources: Ids
    weights: Reals
    bias: Reals
    bias_size: Reals
    roundings: float
    floor: float = -np.inf
    ceiling: float = np.inf

    @property
    def stop(self) -> int:
        return self.start + self.bias.size

    @property
    def drift(self) -> float:
        return self.precision.drift(self.roundings)

    @property
    def underflow(self) -> float:
        """Times one plus the sources' total size, this bounds what underflow loses, in scaled weights too."""
        return self.precision.tiny * (self.sources.shape[1] + 1) * (1 + self.drift) if self.roundings else 0.0

    @property
    def top(self) -> float:
        """A kernel may scale a sum only at its end, so its terms must stay well short of overflow."""
        return min(self.precision.top, 2.0**100) if self.roundings > 1 else self.precision.top

    @cached_property
    def signed_weights(self) -> tuple[Reals, Reals]:
        return np.maximum(self.weights, 0), np.minimum(self.weights, 0)


@dataclass(frozen=True, eq=False)
class Map:
    """One function applied element by element. `sources` is [arguments, n] and `parameters` is [3, n].

    The error is at most `relative * |result| + absolute + of_argument * |a|`. `floor` and `ceiling` are facts about
    the kernel that the arguments' bounds alone do not show.
    """

    start: int
    label: str
    precision: Precision
    kind: int
    sources: Ids
    parameters: Reals
    relative: float = 0.0
    absolute: float = 0.0
    of_argument: float = 0.0
    floor: float = -np.inf
    ceiling: float = np.inf

    @property
    def stop(self) -> int:
        return self.start + int(self.parameters.shape[1])


Node = Linear | Map


@dataclass(frozen=True)
class Atom:
    """Met where `sign * variable <= threshold`."""

    variable: int
    sign: float
    threshold: float


# A way to fail: all of its atoms are met.
Clause = tuple[Atom, ...]


@dataclass(frozen=True, eq=False)
class Program:
    inputs: int
    size: int
    nodes: tuple[Node, ...]

    def with_sums(self, sums: Sequence[Sequence[tuple[int, float]]]) -> tuple[Self, range]:
        """Adds a variable for each exact sum of (variable, weight) terms."""
        nodes, zero = list(self.nodes), np.zeros((1, 1))
        for start, terms in enumerate(sums, start=self.size):
            variables, weights = zip(*terms or [(0, 0.0)], strict=True)
            nodes.append(
                Linear(start, "a sum", EXACT, np.array([variables]), np.reshape(weights, (1, -1, 1)), zero, zero, 2)
            )
        return replace(self, size=self.size + len(sums), nodes=tuple(nodes)), range(self.size, self.size + len(sums))

    def feeding(self, roots: Iterable[int]) -> Flags:
        """Per variable: whether any of `roots` depends on it."""
        needed = np.zeros(self.size, dtype=np.bool_)
        needed[list(roots)] = True
        for node in reversed(self.nodes):
            wanted = needed[node.start : node.stop]
            if isinstance(node, Linear):
                needed[node.sources[wanted.reshape(node.bias.shape).any(axis=1)]] = True
            else:
                needed[node.sources[:, wanted]] = True
        return needed

    def only(self, roots: Iterable[int]) -> Self:
        """Without the nodes that `roots` do not depend on. Variables keep their numbers."""
        needed = self.feeding(roots)
        return replace(self, nodes=tuple(node for node in self.nodes if needed[node.start : node.stop].any()))

    def node_of(self, variable: int) -> Node | None:
        """None for an input."""
        return None if variable < self.inputs else self.nodes[int(self._starts.searchsorted(variable, "right")) - 1]

    @cached_property
    def _starts(self) -> Ids:
        return np.array([node.start for node in self.nodes], dtype=np.int64)
