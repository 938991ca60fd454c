"""Finds the program in a response, and what it may use without importing."""

import ast
import builtins
import functools
import importlib
import re
import warnings
from collections.abc import Collection, Iterable, Iterator

_FENCE = re.compile(r"([ \t]*)`{3,}[ \t]*([^`\s]*)[^`]*")
_PYTHON_TAGS = ("python", "python3", "py", "")
_READS_INPUT = re.compile(r"\b(?:input|stdin|fileinput|open\(\s*0|read\(\s*0)\b")
# What LeetCode imports for a solution. Where two have a name, the later wins.
_USUAL_MODULES = "string re random operator copy typing math heapq bisect functools itertools collections"


def find_program(text: str, tested_names: Collection[str]) -> str | None:
    """Returns the last block that can be the solution: it defines those names or, if there are none, reads its input.

    So a later block of usage or of output is passed over.
    """
    blocks = [(source, tree) for source in reversed(list(python_blocks(text))) if (tree := parsed(source))]
    if tested_names:
        return next((source for source, tree in blocks if set(tested_names) <= bound_names(tree)), None)
    active = [(source, tree) for source, tree in blocks if any(isinstance(it, ast.Call) for it in ast.walk(tree))]
    readers = (source for source, _ in active if _READS_INPUT.search(re.sub("#.*", "", source)))
    return next(readers, active[0][0] if active else None)


def python_blocks(text: str) -> Iterator[str]:
    opening, lines = None, list[str]()
    for line in text.split("\n"):
        fence = _FENCE.fullmatch(line)
        if opening is None:
            opening, lines = fence, []
        elif fence and not fence[2]:
            if opening[2].lower() in _PYTHON_TAGS:
                yield "\n".join(lines)
            opening = None
        else:
            lines.append(line.removeprefix(opening[1]))


def parsed(source: str) -> ast.Module | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def bound_names(tree: ast.AST) -> set[str]:
    """Returns the names that the code defines or assigns, in any scope."""
    nodes = list(ast.walk(tree))
    assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    return assigned | {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}


def used_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def usual_imports(names: Iterable[str]) -> str:
    """Returns the imports for those of `names` that a LeetCode solution may take for granted."""
    return "\n".join(_usual_names()[name] for name in sorted(names) if name in _usual_names())


@functools.cache
def _usual_names() -> dict[str, str]:
    imports = {"maxsize": "from sys import maxsize"}
    for module in map(importlib.import_module, _USUAL_MODULES.split()):
        public = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
        # A builtin keeps its meaning: `math.pow` takes no modulus.
        imports |= {name: f"from {module.__name__} import {name}" for name in public if not hasattr(builtins, name)}
    return imports | {module: f"import {module}" for module in (*_USUAL_MODULES.split(), "sys", "json")}
