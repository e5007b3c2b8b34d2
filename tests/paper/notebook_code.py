"""Lets a test call the functions and claims that a notebook defines."""

import ast
from functools import cache
from types import SimpleNamespace

import nbformat

from safl.files import resource


@cache
def definitions(name):
    """The notebook's imports, functions and UPPER_CASE constants. Nothing else of it runs."""
    cells = nbformat.read(resource("notebooks") / f"{name}.ipynb", 4).cells
    tree = ast.parse("\n".join(cell.source for cell in cells if cell.cell_type == "code"))
    tree.body = list(filter(_is_definition, tree.body))
    names = {"__name__": "__main__"}
    exec(compile(tree, name, "exec"), names)
    return SimpleNamespace(**names)


def _is_definition(node):
    if isinstance(node, ast.Assign):
        return ast.unparse(node.targets[0]).isupper()
    return isinstance(node, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)
