"""Symbolic sizes follow the arithmetic of ints."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from dragonlite.core.sizes import Sizes, ceil_div, clamp, larger, round_up, smaller, symbol

SYMBOLS = {name: symbol(name) for name in "abc"}

#: Each operation on sizes, and its twin on ints.
BINARY = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (smaller, min),
    (larger, max),
    (lambda a, b: a // larger(b, 1), lambda a, b: a // max(b, 1)),
    (lambda a, b: ceil_div(a, larger(b, 1)), lambda a, b: -(-a // max(b, 1))),
    (lambda a, b: clamp(a, 2, b), lambda a, b: max(min(a, b), 2)),
    (lambda a, b: round_up(a, 4) + b // 3, lambda a, b: a + -a % 4 + b // 3),
]

expressions = st.recursive(
    st.sampled_from("abc") | st.integers(-6, 12),
    lambda parts: st.tuples(st.sampled_from(BINARY), parts, parts),
    max_leaves=8,
)


def evaluate(expression, values, twin):
    if not isinstance(expression, tuple):
        return values.get(expression, expression)
    functions, *operands = expression
    return functions[twin](*(evaluate(x, values, twin) for x in operands))


@settings(max_examples=400)
@given(expressions, st.fixed_dictionaries(dict.fromkeys("abc", st.integers(0, 40))))
def test_formulas_evaluate_as_ints_do(expression, values):
    sizes = Sizes({SYMBOLS[name].as_shifted_atom()[0]: n for name, n in values.items()})
    assert sizes(evaluate(expression, SYMBOLS, 0)) == evaluate(expression, values, 1)


def test_equal_formulas_are_one_object():
    a, b, _ = SYMBOLS.values()
    assert (a + b) * (a - b) is a * a - b * b
    assert (a + 2 - 3) // 1 + 1 is a
    assert (6 * a + 7) // 3 is 2 * a + 2
    assert a - a == 0
