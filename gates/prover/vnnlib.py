"""Reads VNN-LIB 1: assertions over inputs X_i and outputs Y_j that together describe a violation."""

import itertools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from interlock.artifacts.errors import BadConfig
from interlock.gates.prover.program import Reals

MAX_BYTES = 32 * 2**20
MAX_DEPTH = 64
MAX_VARIABLES = 1_000_000
# After `and` is multiplied out over `or`.
MAX_CASES = 250_000
MAX_CELLS = 20_000_000

_NAME = re.compile(r"([XY])_(0|[1-9][0-9]{0,6})")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_COMMENT = re.compile(r";[^\r\n]*")
_IGNORED = ("check-sat", "exit", "get-model", "set-info", "set-logic", "set-option")

_Tree = str | list["_Tree"]
Variable = tuple[str, int]
_Sum = dict[Variable | None, float]


@dataclass(frozen=True)
class Condition:
    """`sum(weight * variable) <= bound`, or `<` when strict."""

    terms: tuple[tuple[Variable, float], ...]
    bound: float
    strict: bool = False


@dataclass(frozen=True)
class Region:
    """A box of inputs. The property is violated where all the conditions of any one case are met in it."""

    low: Reals
    high: Reals
    cases: list[tuple[Condition, ...]]


@dataclass(frozen=True)
class Property:
    inputs: int
    outputs: int
    regions: list[Region]


def read_property(path: Path) -> Property:
    with path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    try:
        if len(raw) > MAX_BYTES:
            raise ValueError(f"a property may have {MAX_BYTES // 2**20} MB, and this one has more")
        return parse_property(raw.decode("utf-8-sig", errors="replace"))
    except ValueError as error:
        raise BadConfig(f"{path}: {error}") from None


def parse_property(text: str) -> Property:
    """Raises ValueError, naming the cause."""
    if "\0" in text:
        raise ValueError("this is not UTF-8 text; unpack it if it is compressed, or save it as UTF-8")
    declared: dict[str, Variable] = {}
    assertions = []
    for form in _forms(text):
        match form:
            case ["declare-const", str(name), "Real"] | ["declare-fun", str(name), [], "Real"]:
                if not (parts := _NAME.fullmatch(name)) or int(parts[2]) >= MAX_VARIABLES:
                    raise ValueError(f"variables are named X_0, X_1, ... and Y_0, Y_1, ..., not {name[:40]!r}")
                declared[name] = (parts[1], int(parts[2]))
            case ["assert", formula]:
                assertions.append(_cases(formula, declared, negated=False))
            case [str(command), *_] if command in _IGNORED:
                pass
            case _:
                raise ValueError(f"expected (declare-const NAME Real) or (assert ...), and found {_shown(form)}")
    counts = [sum(side == wanted for side, _ in declared.values()) for wanted in "XY"]
    if not counts[0] or not assertions:
        raise ValueError("a property needs at least one input and one assertion")
    for side, count in zip("XY", counts, strict=True):
        if any(f"{side}_{index}" not in declared for index in range(count)):
            raise ValueError(f"the variables {side}_0 to {side}_{count - 1} must all be declared")
    return Property(counts[0], counts[1], _regions(_all_of(assertions), counts[0]))


def _forms(text: str) -> list[_Tree]:
    stack: list[list[_Tree]] = [[]]
    for token in _COMMENT.sub("", text).replace("(", " ( ").replace(")", " ) ").split():
        if token == "(":
            if len(stack) > MAX_DEPTH:
                raise ValueError(f"brackets may be nested {MAX_DEPTH} deep")
            stack.append([])
        elif token != ")":
            stack[-1].append(token)
        elif len(stack) > 1:
            closed = stack.pop()
            stack[-1].append(closed)
        else:
            raise ValueError(f"a closing bracket has no opening one, after {_shown(stack[0][-1:])}")
    if len(stack) > 1:
        raise ValueError(f"a bracket is never closed, so the file may be cut short: {_shown(stack[1])}")
    return stack[0]


def _shown(tree: _Tree) -> str:
    text = tree if isinstance(tree, str) else "(" + " ".join(map(_shown, tree[:8])) + ")"
    return ascii(text[:80])[1:-1] + ("..." if len(text) > 80 else "")


_Cases = list[tuple[Condition, ...]]


def _cases(formula: _Tree, declared: dict[str, Variable], negated: bool) -> _Cases:
    match formula:
        case ["<=" | "<" | ">=" | ">" as relation, first, second, *more]:
            sides = [_sum(side, declared) for side in (first, second, *more)]
            sign = 1.0 if ("<" in relation) != negated else -1.0
            strict = ("=" not in relation) != negated
            parts: list[_Cases] = [[(_condition(a, b, sign, strict),)] for a, b in itertools.pairwise(sides)]
            return _any_of(parts) if negated else _all_of(parts)
        case ["=", left, right]:
            return _cases(["and", ["<=", left, right], [">=", left, right]], declared, negated)
        case ["not", inner]:
            return _cases(inner, declared, not negated)
        case ["and" | "or" as connective, *operands] if operands:
            parts = [_cases(operand, declared, negated) for operand in operands]
            return _all_of(parts) if (connective == "and") != negated else _any_of(parts)
    raise ValueError(f"expected and, or, not or a comparison, and found {_shown(formula)}")


def _any_of(parts: list[_Cases]) -> _Cases:
    _check_size(sum(map(len, parts)), 0)
    return [case for part in parts for case in part]


def _all_of(parts: list[_Cases]) -> _Cases:
    count = 1
    for part in parts:
        count *= len(part)
        _check_size(count, 0)
    _check_size(count, sum(count // len(part) * sum(map(len, part)) for part in parts))
    return [tuple(itertools.chain.from_iterable(choice)) for choice in itertools.product(*parts)]


def _check_size(cases: int, cells: int) -> None:
    if cases > MAX_CASES or cells > MAX_CELLS:
        raise ValueError(f"multiplied out, a property may have {MAX_CASES:,} cases and {MAX_CELLS:,} comparisons")


def _condition(left: _Sum, right: _Sum, sign: float, strict: bool) -> Condition:
    excess = _combined([(left, sign), (right, -sign)])
    if not all(map(math.isfinite, excess.values())):
        raise ValueError("a number is too large")
    terms = tuple(sorted((name, weight) for name, weight in excess.items() if name and weight))
    return Condition(terms, -excess.get(None, 0.0), strict)


def _combined(parts: Iterable[tuple[_Sum, float]]) -> _Sum:
    result: _Sum = {}
    for terms, factor in parts:
        for name, weight in terms.items():
            result[name] = result.get(name, 0.0) + factor * weight
    return result


def _sum(term: _Tree, declared: dict[str, Variable]) -> _Sum:
    match term:
        case str() if term in declared:
            return {declared[term]: 1.0}
        case str() if _NUMBER.fullmatch(term):
            return {None: float(term)}
        case str():
            raise ValueError(f"{_shown(term)} is neither a number nor a declared variable")
        case ["-", only]:
            return _combined([(_sum(only, declared), -1.0)])
        case ["+" | "-" as operation, first, *rest]:
            sign = 1.0 if operation == "+" else -1.0
            return _combined([(_sum(first, declared), 1.0), *((_sum(other, declared), sign) for other in rest)])
        case ["*" | "/" as operation, first, second]:
            left, right = _sum(first, declared), _sum(second, declared)
            if set(right) == {None} and (operation == "*" or right[None]):
                return _combined([(left, right[None] if operation == "*" else 1 / right[None])])
            if set(left) == {None} and operation == "*":
                return _combined([(right, left[None])])
    raise ValueError(f"only linear arithmetic can be verified, and this is not: {_shown(term)}")


def _regions(cases: _Cases, inputs: int) -> list[Region]:
    """Bounds on single inputs become boxes, and the cases that share a box are kept together."""
    regions: dict[bytes, Region] = {}
    _check_size(0, len(cases) * inputs)
    for case in cases:
        low, high, rest = np.full(inputs, -np.inf), np.full(inputs, np.inf), []
        for condition in case:
            match condition.terms:
                case [(("X", index), weight)]:
                    if weight > 0:
                        high[index] = min(high[index], condition.bound / weight)
                    else:
                        low[index] = max(low[index], condition.bound / weight)
                    if condition.strict:
                        rest.append(condition)
                case _:
                    rest.append(condition)
        if (low > high).any():
            continue
        if (unbounded := np.flatnonzero(~(np.maximum(abs(low), abs(high)) < 3e38))).size:
            raise ValueError(f"X_{unbounded[0]} needs a lower and an upper bound that float32 can hold")
        regions.setdefault(low.tobytes() + high.tobytes(), Region(low + 0.0, high + 0.0, [])).cases.append(tuple(rest))
    return list(regions.values())
