"""Imports and calls the functions that users write: rewards, advantages and losses."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxrl.errors import ConfigError, JaxrlError, suggest
from jaxrl.inline import PREFIX, InlineObject


def import_function(
    name: str, key: str, modules: dict[str, ModuleType], error_type: type[JaxrlError]
) -> Callable[..., Any]:
    """Imports `file.py:function` or `package.module:function`. Files in `modules` are not run again."""
    if isinstance(name, InlineObject):
        return name.value
    source, _, attribute = name.rpartition(":")
    if source.startswith(PREFIX):
        raise error_type(
            f"{key}: {attribute} was passed from Python. Pass it again, or name it as file.py:{attribute}."
        )
    if source.endswith(".py") and not Path(source).expanduser().is_file():
        raise error_type(f"{key}: there is no file {source}. A relative path starts from the current folder.")
    try:
        if source not in modules:
            modules[source] = _run_file(source) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise error_type(f"{key}: importing {source} raised {describe_exception(error)}") from error
    module = modules[source]
    function = getattr(module, attribute, None)
    if not callable(function):
        known = [name for name, value in vars(module).items() if callable(value) and not name.startswith("_")]
        raise error_type(f"{key}: {source} has no function {attribute}. {suggest(attribute, known) if known else ''}")
    return function


def require_package(module: str, extra: str, needed_by: str) -> None:
    """Checks that an optional package is installed, without importing it."""
    if importlib.util.find_spec(module) is None:
        raise ConfigError(f"{needed_by} needs {module}, which is not installed. Run pip install 'jaxrl[{extra}]'.")


def _run_file(source: str) -> ModuleType:
    path = Path(source).expanduser().resolve()
    # As with a script, the file may import its neighbours.
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"jaxrl_user_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def accepted_arguments(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the `arguments` that a function takes: all if it has `**kwargs`, or else those that it names."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def describe_exception(error: BaseException) -> str:
    """Returns the type, text and line of an exception in a user's code."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    line = "" if isinstance(error, SyntaxError | ImportError) else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{line}"
