"""Find the functions in Python source code, and remove a function's body or a whole function."""

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_Definition = ast.FunctionDef | ast.AsyncFunctionDef


class Target(NamedTuple):
    """A function whose body can be removed to make a task. Lines count from 1."""

    path: str
    def_line: int
    name: str
    """The function's name, or ``Class.method``."""
    first_body_line: int
    """The first line of the body, after any docstring."""
    last_line: int


def find_targets(path: str, source: str) -> Iterator[Target]:
    """Yield the functions and methods whose body starts on a line of its own."""
    lines = source.split("\n")
    for prefix, node in _definitions(source):
        has_docstring = ast.get_docstring(node) is not None
        body = node.body[1:] if has_docstring else node.body
        if not body:
            continue
        text_before_body = lines[body[0].lineno - 1][: body[0].col_offset]
        if not text_before_body.strip():
            last_line = node.end_lineno or node.lineno
            yield Target(path, node.lineno, prefix + node.name, _first_line(body[0]), last_line)


def stub_out(source: str, targets: Sequence[Target], stub: str) -> str:
    """Replace the body of each of ``targets`` by the one line ``stub``."""
    lines = source.split("\n")
    for target in sorted(targets, reverse=True):  # from the bottom, so that line numbers hold
        first_line = lines[target.first_body_line - 1]
        indent = first_line.removesuffix(first_line.lstrip())
        lines[target.first_body_line - 1 : target.last_line] = [indent + stub]
    return "\n".join(lines)


def hide_test(source: str, name: str) -> str:
    """Replace every function or method called ``name``, with its decorators, by a ``pass``."""
    lines = source.split("\n")
    nodes = [node for _, node in _definitions(source) if node.name == name]
    for node in reversed(nodes):  # from the bottom, so that line numbers hold
        indent = lines[node.lineno - 1][: node.col_offset]
        lines[_first_line(node) - 1 : node.end_lineno] = [f"{indent}pass  # a hidden test"]
    return "\n".join(lines)


def _definitions(source: str) -> Iterator[tuple[str, _Definition]]:
    """Yield the top-level functions with the prefix "", and the methods with "Class.".

    Source code that does not parse has none.
    """
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return
    for node in tree.body:
        if isinstance(node, _Definition):
            yield "", node
        elif isinstance(node, ast.ClassDef):
            for child in node.body:
                if isinstance(child, _Definition):
                    yield f"{node.name}.", child


def _first_line(node: ast.stmt) -> int:
    """The line on which a statement starts, counting its decorators."""
    decorators = getattr(node, "decorator_list", ())
    return min(part.lineno for part in (node, *decorators))
