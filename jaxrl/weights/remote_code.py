"""Finds the code that a model's `auto_map` names. jaxrl never runs it, but other libraries need it to load."""

import re
from pathlib import Path

import jax

from jaxrl.weights.folders import read_json

_SIBLING_IMPORT = re.compile(rb"^\s*from\s+\.(\w*)\s+import\s+(\w*)", re.MULTILINE)


def code_patterns(folder: Path) -> tuple[str, ...]:
    """Returns the patterns of the code files to download beside the weights."""
    return ("*.py",) if _named_modules(folder) else ()


def code_files(folder: Path) -> list[Path]:
    """Returns the named modules and those that they import, but no other script that lies in the folder."""
    files = list[Path]()
    waiting = _named_modules(folder)
    while waiting:
        file = folder / f"{waiting.pop()}.py"
        if file.is_file() and file not in files:
            files.append(file)
            waiting += [(module or name).decode() for module, name in _SIBLING_IMPORT.findall(file.read_bytes())]
    return files


def _named_modules(folder: Path) -> list[str]:
    files = (folder / "config.json", folder / "tokenizer_config.json", *folder.glob("*processor_config.json"))
    classes = jax.tree.leaves([read_json(file).get("auto_map") for file in files if file.is_file()])
    modules = (str(name).rpartition(".")[0] for name in classes)
    return [module for module in modules if module.isidentifier()]
