"""Finds a function's source, and rewrites it to stand alone at the top level of a script."""

import ast
import copy
import functools
import linecache
from collections.abc import Mapping
from types import CodeType, FunctionType

Definition = ast.FunctionDef | ast.Lambda


@functools.lru_cache(maxsize=16)
def _definitions(source: str) -> list[Definition]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, Definition)]
    except SyntaxError:
        return []


def _is_source_of(node: Definition, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first = (node.decorator_list[0] if node.decorator_list else node).lineno
        return (node.name, first) == (code.co_name, code.co_firstlineno)
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    # One line may hold several lambdas.
    return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno) and any(
        (line, column) == start and (last, last_column) == end
        for line, last, column, last_column in code.co_positions()
    )


def find(function: FunctionType) -> ast.FunctionDef | None:
    """A copy of the function's definition. A lambda becomes a def."""
    code = function.__code__
    source = "".join(linecache.getlines(code.co_filename))
    node = next((each for each in _definitions(source) if _is_source_of(each, code)), None)
    if isinstance(node, ast.Lambda):
        definition = ast.parse("def function(): pass").body[0]
        assert isinstance(definition, ast.FunctionDef)
        definition.args, definition.body = node.args, [ast.Return(node.body)]
        node = definition
    return copy.deepcopy(node)


def heading_names(function: FunctionType) -> list[str]:
    """The names in a decorated function's decorators and signature."""
    code = function.__code__
    is_decorated = linecache.getline(code.co_filename, code.co_firstlineno).lstrip().startswith("@")
    if not is_decorated or not (node := find(function)):
        return []
    node.body = []
    return outer_names(node, code)


def drop_annotations(node: ast.FunctionDef) -> None:
    node.returns = None
    for each in ast.walk(node.args):
        if isinstance(each, ast.arg):
            each.annotation = None


def outer_names(node: ast.FunctionDef, code: CodeType) -> list[str]:
    """The names in a definition that are not its local variables."""
    names = [each.id for each in ast.walk(node) if isinstance(each, ast.Name)]
    local = {*code.co_varnames, *code.co_cellvars, "__class__"}
    return [name for name in dict.fromkeys(names) if name not in local]


class Renamer(ast.NodeTransformer):
    """Also turns the variables of an enclosing function into globals."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names = names

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Name(self._names.get(node.id, node.id), node.ctx)

    def visit_arg(self, node: ast.arg) -> ast.AST:
        node.arg = self._names.get(node.arg, node.arg)
        return self.generic_visit(node)

    def visit_Global(self, node: ast.Global) -> ast.AST:
        return ast.Global([self._names.get(name, name) for name in node.names])

    def visit_Nonlocal(self, node: ast.Nonlocal) -> ast.AST:
        is_outer = all(name in self._names for name in node.names)
        return ast.Global([self._names[name] for name in node.names]) if is_outer else node
