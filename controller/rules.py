"""Linear rules over named quantities, such as `power - last_power <= 5`.

The text is parsed, never evaluated. A name that is not an identifier goes in backticks.
"""

import ast
import difflib
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

MAX_RULE_LENGTH = 4000

_CONSTANT = ""
_Sum = dict[str, float]
# Python would drop the rest of the rule as a comment, or print a warning of its own.
_PYTHON_ONLY = re.compile(r"""[#'"\\\0]|[\d.]j?(?:if|else|in|is|or|and|not|for)""")
_SYMBOLS = str.maketrans({"\u2264": "<=", "\u2265": ">=", "\u2212": "-", "\u2013": "-", "\u00d7": "*"})


@dataclass(frozen=True)
class Inequality:
    """`sum(weight * value) <= bound`, or `<` when strict. `text` is the rule as it was written."""

    text: str
    terms: tuple[tuple[str, float], ...]
    bound: float
    strict: bool = False


def parse_rule(text: str, names: Collection[str]) -> tuple[Inequality, ...]:
    """The inequalities that must all be true for `text` to be true. Raises ValueError, naming the cause.

    Chains (`0 <= a <= 1`) and `abs(...) <= limit` give two.
    """
    if len(text) > MAX_RULE_LENGTH:
        raise ValueError(f"a rule may have {MAX_RULE_LENGTH} characters, and this one has {len(text)}")
    # Names are swapped for placeholders, so that keywords such as `lambda` and names with spaces can be used.
    spelled: dict[str, str] = {}

    def placeholder(match: re.Match[str]) -> str:
        key = f"_{len(spelled)}_"
        spelled[key] = _known(match[1] or match[2], names)
        return key

    source = re.sub(r"`([^`]+)`|(?<![\w.])([^\W\d]\w*)\b(?!\s*\()", placeholder, text.translate(_SYMBOLS))
    try:
        if _PYTHON_ONLY.search(source):
            raise SyntaxError
        tree = ast.parse(" ".join(source.split()), mode="eval").body
        if not isinstance(tree, ast.Compare):
            raise ValueError("a rule compares two sides with <= or >=, as in `power - last_power <= 5`")
        sides = pairwise([tree.left, *tree.comparators])
        return tuple(
            inequality
            for operator, (left, right) in zip(tree.ops, sides, strict=True)
            for inequality in _compare(text, left, operator, right, spelled)
        )
    except SyntaxError, RecursionError, MemoryError, OverflowError, UnicodeError:
        raise ValueError("this cannot be read; write a rule like `2 * power - last_power <= 5`") from None


def _known(name: str, names: Collection[str]) -> str:
    if name in names:
        return name
    close = [known for known in names if known.casefold() == name.casefold()] or difflib.get_close_matches(name, names)
    raise ValueError(f"{name!r} is not a declared name" + (f"; did you mean {close[0]!r}?" if close else ""))


def _compare(
    text: str, left: ast.expr, operator: ast.cmpop, right: ast.expr, names: dict[str, str]
) -> list[Inequality]:
    if isinstance(operator, ast.Gt | ast.GtE):
        left, right = right, left
    elif not isinstance(operator, ast.Lt | ast.LtE):
        raise ValueError("a rule compares with <=, >=, < or >")
    match left:
        case ast.Call(func=ast.Name(id="abs"), args=[inner], keywords=[]):
            smaller = [_scale(_linear(inner, names), sign) for sign in (1.0, -1.0)]
        case _:
            smaller = [_linear(left, names)]
    inequalities = []
    for side in smaller:
        excess = _add(side, _scale(_linear(right, names), -1.0))
        if not all(map(math.isfinite, excess.values())):
            raise ValueError("a rule's numbers must be finite")
        terms = tuple((name, weight) for name, weight in excess.items() if name != _CONSTANT and weight)
        if not terms:
            raise ValueError("this rule does not depend on any input or output")
        bound = 0.0 - excess.get(_CONSTANT, 0.0)
        inequalities.append(Inequality(text, terms, bound, strict=isinstance(operator, ast.Lt | ast.Gt)))
    return inequalities


def _linear(node: ast.expr, names: dict[str, str]) -> _Sum:
    match node:
        case ast.Constant(value=int() | float() as number):
            return {_CONSTANT: float(number)}
        case ast.Name(id=key) if key in names:
            return {names[key]: 1.0}
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return _scale(_linear(operand, names), -1.0 if isinstance(sign, ast.USub) else 1.0)
        case ast.BinOp(op=operator):
            left, right = _linear(node.left, names), _linear(node.right, names)
            if isinstance(operator, ast.Add | ast.Sub):
                return _add(left, _scale(right, -1.0 if isinstance(operator, ast.Sub) else 1.0))
            if isinstance(operator, ast.Mult) and set(left) == {_CONSTANT}:
                return _scale(right, left[_CONSTANT])
            if isinstance(operator, ast.Mult) and set(right) == {_CONSTANT}:
                return _scale(left, right[_CONSTANT])
            if isinstance(operator, ast.Div) and set(right) == {_CONSTANT} and right[_CONSTANT]:
                return _scale(left, 1.0 / right[_CONSTANT])
    raise ValueError("a rule must be linear: sums of names times numbers, with abs() only around the smaller side")


def _scale(terms: _Sum, factor: float) -> _Sum:
    return {name: weight * factor for name, weight in terms.items()}


def _add(left: _Sum, right: _Sum) -> _Sum:
    return left | {name: left.get(name, 0.0) + weight for name, weight in right.items()}
