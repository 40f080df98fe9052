"""Any text is either refused with a ValueError, or read to mean what Python's own arithmetic makes of it."""

import math
import warnings
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from interlock.controller.rules import MAX_RULE_LENGTH, parse_rule

NAMES = ("a", "b", "lambda", "two words", "e3", "abs", "_0_")
PIECES = [*NAMES, "`two words`", "`", "abs(", "(", ")", "<=", ">=", "<", ">", "==", "\u2264", "+", "-", "*", "/", "**"]
PIECES += [" ", "\n", "\0", "\\", "#", ",", ".", "'", "0", "1", "2.5", "1e308", "1e999", "1j", "0x1f", "1_0", "True"]
PIECES += ["and", "if", "\u00b2", "\uff41", "\udc80", "9" * 400, ";", ":", "="]

numbers = st.sampled_from(["0", "1", "2", "0.5", "4", "2.5e1", ".25"])
sums = st.recursive(
    st.sampled_from(["a", "b", "e3"]) | numbers,
    lambda inner: st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from("+-*"), inner),
        st.builds("{}/{}".format, inner, st.sampled_from(["2", "4", "-0.5"])),
        st.builds("({})".format, inner),
        st.builds("-{}".format, inner),
    ),
    max_leaves=5,
)
sides = sums | st.builds("abs({})".format, sums)
links = st.builds(" {} {}".format, st.sampled_from(["<=", ">=", "<", ">"]), sides)
rules = st.builds(lambda first, rest: first + "".join(rest), sides, st.lists(links, min_size=1, max_size=2))
points = st.lists(st.fixed_dictionaries(dict.fromkeys(("a", "b", "e3"), st.integers(-4, 4))), min_size=3, max_size=3)


def parsed(text):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        try:
            return parse_rule(text, NAMES)
        except ValueError as error:
            assert type(error) is ValueError, repr(error)
            return None
        finally:
            assert not said


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join) | st.text(max_size=20))
def test_any_text_is_refused_or_gives_finite_terms_over_declared_names(text):
    for inequality in parsed(text) or ():
        assert inequality.terms
        assert math.isfinite(inequality.bound)
        assert all(name in NAMES and math.isfinite(weight) for name, weight in inequality.terms)


@settings(max_examples=150)
@given(rules, points)
def test_a_rule_that_is_taken_holds_exactly_where_its_text_is_true(text, places):
    for at in places if (inequalities := parsed(text)) else ():
        totals = [(sum(Fraction(weight) * at[name] for name, weight in each.terms), each) for each in inequalities]
        holds = all(total < each.bound if each.strict else total <= each.bound for total, each in totals)
        assert holds == eval(text, {}, at)


@pytest.mark.parametrize(
    "text",
    [
        "a <= " + "(" * 1900 + "1" + ")" * 1900,
        "a <= " + "-" * 3900 + "1",
        "a" + "+a" * 1990 + " <= 1",
        "a <= " + "9" * 3900,
        "a <= 1" + " " * MAX_RULE_LENGTH,
        "a <= 1\0",
        "a <= 1 \udc80",
        "a <= 5 # a\n - b",
        "a <= 1if(a)else(b)",
        "1e-200 * 1e-200 * a + b <= 1 / 0",
    ],
    ids=range(10),
)
def test_odd_rules_are_refused_quietly(text):
    assert parsed(text) is None
