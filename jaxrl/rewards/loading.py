"""From a reward's name in the config to a function."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.errors import RewardError, suggest


def import_function(name: str, key: str, modules: dict[str, ModuleType]) -> Callable[..., Any]:
    """Imports `file.py:function` or `package.module:function`. Files in `modules` are not run again."""
    source, _, attribute = name.rpartition(":")
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise RewardError(f"{key}: there is no file {source}. A relative path starts from the current folder.")
    try:
        if source not in modules:
            modules[source] = _run_file(source) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise RewardError(f"{key}: importing {source} raised {describe_exception(error)}") from error
    module = modules[source]
    function = getattr(module, attribute, None)
    if not callable(function):
        known = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise RewardError(f"{key}: {source} has no function {attribute}. {suggest(attribute, known) if known else ''}")
    return function


def _run_file(source: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    # As with a script, the file may import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"jaxrl_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def describe_exception(error: BaseException) -> str:
    """Returns the type, text and line of an exception in a user's code."""
    where = traceback.extract_tb(error.__traceback__)[-1]
    line = "" if isinstance(error, SyntaxError | ImportError) else f" ({where.filename}, line {where.lineno})"
    return f"{type(error).__name__}: {error}{line}"
