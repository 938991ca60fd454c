"""Opens a taskset of verifiers as a source of rows."""

import contextlib
import copy
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pydantic

from jaxrl.credentials import redact
from jaxrl.data.config import Source
from jaxrl.data.readers.tables import RecordTable
from jaxrl.errors import ConfigError, DataError, JaxrlError
from jaxrl.settings import first_problem
from jaxrl.user_code import describe_exception, require_package

VERIFIERS = "verifiers:"
TASK_COLUMN = "verifiers_task"
NO_URL = "unset://give-this-client-a-base-url"
"""Stands in for the address that a client of verifiers has by default. No HTTP library will open it."""


def verifiers_table(source: Source, key: str) -> RecordTable:
    """Returns a row for each task. Its `TASK_COLUMN` has all that the task is rebuilt from, as JSON."""
    origin = f"{key}: {source.path}"
    prepare_verifiers(origin)
    from verifiers.v1.utils.loaders import load_taskset, taskset_config_type

    if "id" in source.options:
        raise ConfigError(f"{key}.options.id cannot apply: {key}.path names the taskset.")
    settings = source.options | {"id": _importable(source.path.removeprefix(VERIFIERS), origin)}
    with as_config_error(origin, f"{key}.options"):
        taskset = load_taskset(taskset_config_type(settings["id"]).model_validate(copy.deepcopy(settings)))
        if not (taskset.bounded or source.max_rows):
            raise DataError(f"{origin} has no end. Set {key}.max_rows.")
        fields = taskset.task_type().data_type().model_fields
        if excluded := [name for name, field in fields.items() if field.exclude]:
            raise DataError(f"{origin} excludes {excluded[0]} from its tasks' data, so they cannot be kept as rows.")
        records = [_record(task.data, settings) for task in itertools.islice(taskset, source.max_rows)]
    columns = ["prompt", TASK_COLUMN]
    return RecordTable(len(records), columns, lambda index: (records[index], f"{origin}, task {index}"))


def prepare_verifiers(needed_by: str) -> None:
    """Checks that verifiers is installed, and keeps its clients from its vendor's servers unless the user chose those.

    It has to come before a taskset is imported, whose classes may hold a judge with the default address.
    """
    require_package("verifiers", "verifiers", needed_by)
    os.environ["PRIME_INFERENCE_URL"] = os.environ.get("PRIME_INFERENCE_URL") or NO_URL


@contextlib.contextmanager
def as_config_error(origin: str, options_key: str) -> Iterator[None]:
    """Turns whatever verifiers or a taskset raises while loading into a sentence."""
    try:
        yield
    except JaxrlError:
        raise
    except pydantic.ValidationError as error:
        raise ConfigError(redact(f"{options_key}.{' '.join(first_problem(error))}.")) from None
    except Exception as error:
        raise ConfigError(f"{origin} cannot be loaded: {redact(describe_exception(error))}") from error


def _importable(name: str, origin: str) -> str:
    """Returns a taskset's id, which is the name of its module. A file's folder is added to Python's path."""
    if not name.endswith(".py"):
        return name
    file = Path(name).expanduser().resolve()
    if not file.is_file():
        raise DataError(f"{origin}: there is no such file. A relative path starts from the current folder.")
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
        # A tool server imports the file in a process of its own.
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(file.parent)]))
    return file.stem


def _record(data: Any, settings: dict[str, Any]) -> dict[str, str]:
    # The model never reads this prompt. In a conversation that the environment opens, the task has none.
    prompt = data.prompt_text.strip() or f"Task {data.idx}"
    return {"prompt": prompt, TASK_COLUMN: json.dumps({"taskset": settings, "data": data.model_dump(mode="json")})}
