"""Finds the program in a response, and what it may use without importing."""

import ast
import builtins
import functools
import importlib
import re
import warnings
from collections.abc import Collection, Iterable, Iterator

# Models also open a block after other text, as in "<answer>```python", and close it on a line that has more.
_OPENING = re.compile(r"[ \t]*+`{3,}+[ \t]*+([^`\s]*+)[^`]*|[^`]*+(?:`{1,2}+[^`]++)*+`{3,}+([\w+#]++)\s*")
_CLOSING = re.compile(r"[ \t]*+`{3,}+(?!\w)[^`]*|(?P<code>[^`]*+)`{3,}+(?:</\w+>)?\s*")
_PYTHON_TAGS = ("python", "python3", "py", "")
_INPUT_NAMES = {"input", "stdin", "__stdin__"}
# What LeetCode imports for a solution. Where two have a name, the later wins.
_USUAL_MODULES = (
    "datetime statistics string re random operator copy typing math heapq bisect functools itertools collections"
)


def find_program(text: str, tested_names: Collection[str]) -> str | None:
    """Returns the last block that can be the solution: it defines those names or, if there are none, reads its input.

    So a later block of usage or of output is passed over.
    """
    last_first = reversed(list(python_blocks(text)))
    blocks = [(source, tree) for source in last_first if (tree := parsed(source))]
    if tested_names:
        return next((source for source, tree in blocks if set(tested_names) <= _outer_names(tree)), None)
    with_calls = [(source, tree) for source, tree in blocks if _has_call(tree)]
    for source, tree in with_calls:
        if any(map(_reads_input, ast.walk(tree))):
            return source
    return with_calls[0][0] if with_calls else None


def python_blocks(text: str) -> Iterator[str]:
    opening = None
    lines = list[str]()
    for line in text.split("\n"):
        if opening is None:
            opening = _OPENING.fullmatch(line)
            lines = []
        elif closing := _CLOSING.fullmatch(line):
            if (opening[1] or opening[2] or "").lower() in _PYTHON_TAGS:
                yield _unindented([*lines, closing["code"]] if closing["code"] else lines)
            opening = None
        else:
            lines.append(line)


def _unindented(lines: list[str]) -> str:
    """Removes the first line's indent. A block in a list is indented as a whole, but a long string in it may not be."""
    first = next((line for line in lines if line.strip()), "")
    indent = first[: len(first) - len(first.lstrip())]
    return "\n".join(line.removeprefix(indent) for line in lines)


def _has_call(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Call) for node in ast.walk(tree))


def _reads_input(node: ast.AST) -> bool:
    match node:
        case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name, ctx=ast.Load()):
            return name in _INPUT_NAMES
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=[ast.Constant(value=0), *_]):
            return name in ("open", "fdopen", "read")
    return False


def _outer_names(tree: ast.Module) -> set[str]:
    """Returns the names that the code binds outside of functions. A method counts, and a local variable does not."""
    names = set[str]()
    pending = list[ast.AST](tree.body)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        if not isinstance(node, ast.FunctionDef):
            pending += ast.iter_child_nodes(node)
    return names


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
    imports = {name: f"from sys import {name}" for name in ("maxsize", "setrecursionlimit")}
    for module in map(importlib.import_module, _USUAL_MODULES.split()):
        public = getattr(module, "__all__", None) or [name for name in vars(module) if not name.startswith("_")]
        # A builtin keeps its meaning: `math.pow` takes no modulus.
        imports |= {name: f"from {module.__name__} import {name}" for name in public if not hasattr(builtins, name)}
    return imports | {module: f"import {module}" for module in (*_USUAL_MODULES.split(), "sys", "json")}
