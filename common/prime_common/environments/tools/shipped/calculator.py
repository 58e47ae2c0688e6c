"""Exact arithmetic."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Context
from fractions import Fraction
from typing import Any

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_SIGNS = str.maketrans({"\u00d7": "*", "\u00f7": "/", "\u2212": "-", "^": "**"})
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_MAX_POWER_BITS = 10_000
_SHOWN = Context(prec=12)


def calc(expression: str) -> str:
    """Does arithmetic."""
    try:
        tree = ast.parse(_THOUSANDS.sub("", str(expression).translate(_SIGNS)).strip(), mode="eval")
        value = _evaluate(tree.body)
    except SyntaxError:
        raise ValueError("use only numbers and + - * / ^ ( )") from None
    except ZeroDivisionError:
        raise ValueError("division by zero") from None
    if value.denominator == 1:
        return str(value)
    return format(_SHOWN.divide(value.numerator, value.denominator).normalize(), "f")


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
            return Fraction(str(number))
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return Fraction(_OPERATORS[type(op)](_evaluate(operand)))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            first, second = _evaluate(left), _evaluate(right)
            bits = max(abs(first.numerator), first.denominator).bit_length() - 1
            if isinstance(op, ast.Pow) and bits * abs(second) > _MAX_POWER_BITS:
                raise ValueError("the power is too large")
            if isinstance(result := _OPERATORS[type(op)](first, second), complex):
                raise ValueError("the result is not a real number")
            return Fraction(result)
    raise SyntaxError
