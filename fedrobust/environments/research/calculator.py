"""Exact arithmetic on an agent's text, which is parsed and never run."""

import ast
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from fedrobust.environments.tools import ToolError

MOST_CHARACTERS = 200

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_USAGE = f"write numbers, brackets and + - * / // %, in up to {MOST_CHARACTERS} characters."


def calculate(expression: str) -> str:
    try:
        if len(expression) > MOST_CHARACTERS:
            raise ToolError(_USAGE)
        value = _value(ast.parse(expression.strip(), mode="eval").body)
        return str(value) if value.denominator == 1 else f"{float(value):.10g}"
    except ZeroDivisionError:
        raise ToolError("that divides by zero.") from None
    except (SyntaxError, ValueError, OverflowError):
        raise ToolError(_USAGE) from None


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(op=sign, operand=inner) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(inner))
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            return Fraction(_OPERATORS[type(sign)](_value(left), _value(right)))
    raise ToolError(_USAGE)
