"""Runs the model's own code. Only the sandbox makes that safe: never call it outside one."""

import ast
from typing import Any


def python(code: str) -> None:
    """Runs Python code, and gives what it prints. Nothing is kept between calls."""
    tree = ast.parse(code, "<code>")
    names: dict[str, Any] = {"__name__": "__main__"}
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    try:
        exec(compile(tree, "<code>", "exec"), names)
        if isinstance(last, ast.Expr):
            value = eval(compile(ast.Expression(last.value), "<code>", "eval"), names)
            if value is not None:
                print(repr(value))
    except SystemExit as ending:
        if ending.code:
            raise
