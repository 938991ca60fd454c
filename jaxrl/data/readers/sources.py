"""Finds what a source names, on disk or on the Hub, and opens it as rows."""

import dataclasses
import functools
import glob
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from jaxrl.data.config import DataConfig, Source
from jaxrl.data.readers.column_mapping import USUAL_ANSWERS, ColumnMapping
from jaxrl.data.readers.files import Spool, unpacked_name
from jaxrl.data.readers.hub import as_data_error, hub_dataset
from jaxrl.data.readers.in_memory import is_instance
from jaxrl.data.readers.problems import PROBLEMS, problems_table
from jaxrl.data.readers.reasoning_gym import REASONING_GYM, reasoning_gym_table
from jaxrl.data.readers.tables import FORMATS, RecordTable, dataset_table, file_table
from jaxrl.data.readers.verifiers import VERIFIERS, verifiers_table
from jaxrl.data.rows import Row, Rows, sample_evenly
from jaxrl.errors import ConfigError, DataError
from jaxrl.inline import PREFIX, InlineObject
from jaxrl.user_code import import_function

MAX_COLUMNS = 10_000
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def read_rows(
    source: str | Source,
    key: str,
    config: DataConfig,
    column_key: str = "data.prompt_column",
    *,
    split: str = "train",
    modules: dict[str, ModuleType] | None = None,
    reads_pairs: bool = False,
) -> Rows:
    """Opens the source that the config key `key` names, and checks its rows: all, or of a large one a sample.

    Args:
        column_key: The key that sets `config.prompt_column`.
        split: The split to take, where the source has splits and names none.
        modules: The user's files that were imported already.
        reads_pairs: Whether `chosen` and `rejected` are two completions, which may hold the prompt too.
    """
    source = Source(path=source) if isinstance(source, str) else source
    mapping = _column_mapping(source, key, config, column_key, {} if modules is None else modules)
    mapping = dataclasses.replace(mapping, reads_pairs=reads_pairs)
    if source.options and not source.path.startswith((REASONING_GYM, VERIFIERS)):
        raise ConfigError(f"{key}.options cannot apply: it needs a path such as {REASONING_GYM}chain_sum.")
    is_inline = isinstance(source.path, InlineObject)
    origin = key if is_inline else f"{key}: {source.path}"
    tables = [_inline_table(source, key, split)] if is_inline else _tables(source, key, split, mapping.prompt_column)
    name = source.name or short_name(source)
    rows = Rows.join([_rows(table, mapping, name) for table in tables])[: source.max_rows]
    if not rows:
        raise DataError(f"{origin} has no rows.")
    if len(rows.columns) > MAX_COLUMNS:
        raise DataError(f"{origin} has {len(rows.columns):,} columns; the limit is {MAX_COLUMNS:,}.")
    starts = itertools.accumulate((table.size for table in tables), initial=0)
    representatives = [
        start + index for start, table in zip(starts, tables, strict=False) for index in table.representatives
    ]
    columns = dict.fromkeys(rows.columns)
    has_answer = False
    for row in itertools.chain(sample_evenly(rows), (rows[index] for index in representatives if index < len(rows))):
        columns.update(dict.fromkeys(row.own_columns))
        has_answer |= row.columns.get(config.answer_column) is not None
    if source.answer_column and not has_answer:
        raise DataError(
            f"{origin} has nothing in the column {source.answer_column!r}. {key}.answer_column sets the name."
        )
    return dataclasses.replace(rows, columns=tuple(columns)).map(functools.partial(_refuse_new_columns, columns))


def short_name(source: Source) -> str:
    """Returns the last part of the path that is no pattern, without a file's endings, and then the subset."""
    if source.path.startswith(PROBLEMS):
        return "problems"
    if source.path.startswith(VERIFIERS):
        return Path(source.path.removeprefix(VERIFIERS)).name.removesuffix(".py")
    parts = [part for part in Path(source.path.removeprefix(REASONING_GYM)).parts if not _is_pattern(part)]
    last = Path(parts[-1] if parts else source.path)
    name = unpacked_name(last).stem if _is_file_name(last) else str(last)
    return f"{name}-{source.subset}" if source.subset else name


def _column_mapping(
    source: Source, key: str, config: DataConfig, column_key: str, modules: dict[str, ModuleType]
) -> ColumnMapping:
    overrides = {name: value for name, value in source if name in DataConfig.model_fields and value is not None}
    merged = config.model_copy(update=overrides)
    transform = None
    transform_key = f"{key if source.transform else 'data'}.transform"
    if merged.transform:
        if ":" not in merged.transform:
            raise ConfigError(f"{transform_key} is {merged.transform!r}; it should be file.py:function.")
        transform = import_function(merged.transform, transform_key, modules, DataError)
    return ColumnMapping(
        prompt_column=merged.prompt_column,
        prompt_key=f"{key}.prompt_column" if source.prompt_column else column_key,
        answer_column=config.answer_column,
        answer_origins=(source.answer_column,) if source.answer_column else (config.answer_column, *USUAL_ANSWERS),
        transform=transform,
        input_template=merged.input_template,
        system_prompt=merged.system_prompt,
    )


def _rows(table: RecordTable, mapping: ColumnMapping, name: str) -> Rows:
    def read(index: int) -> Row:
        row = mapping(*table.record(index))
        data_source = row.columns.get("data_source")
        source = name if data_source is None else (str(data_source).strip() or name)
        return dataclasses.replace(row, folder=table.folder, source=source)

    return Rows(read, np.arange(table.size), tuple(mapping.columns(table.columns)))


def _refuse_new_columns(columns: Mapping[str, None], row: Row) -> Row:
    if new := [name for name in row.own_columns if name not in columns]:
        raise DataError(
            f"{row.place} has a column {min(new)!r} that the rows checked at the start lack. "
            "A transform should return the same columns for every row."
        )
    return row


def _tables(source: Source, key: str, split: str, prompt_column: str) -> list[RecordTable]:
    path = Path(source.path).expanduser()
    origin = f"{key}: {source.path}"
    if source.path.startswith(PREFIX):
        raise DataError(f"{key} was passed from Python. Pass those rows again, or name a file that holds them.")
    if source.path.startswith(REASONING_GYM):
        _refuse_unused(source, key, "subset", "revision")
        return [reasoning_gym_table(source, key, source.split or split)]
    if source.path.startswith(PROBLEMS):
        _refuse_unused(source, key, "subset", "revision", "split")
        return [problems_table(source.path, key)]
    if source.path.startswith(VERIFIERS):
        _refuse_unused(source, key, "subset", "revision", "split")
        return [verifiers_table(source, key)]
    if is_on_hub(source.path):
        split = source.split or split
        dataset = hub_dataset(source.path, source.subset, source.revision, split, origin)
        return [dataset_table(dataset, f"{origin}, split {split}")]
    _refuse_unused(source, key, "revision")
    if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
        return [dataset_table(_saved_dataset(path, source, key, split), origin, path.absolute())]
    if path.is_dir():
        split = source.split or split
        files = _text_files(path, source, key, split)
        if not files:
            return [_folder_table(path, source, origin, split)]
    else:
        files = _matching_files(path, key)
        _refuse_unused(source, key, "subset", "split")
    spool = Spool()
    return [file_table(file, key, prompt_column, spool) for file in files]


def _inline_table(source: Source, key: str, split: str) -> RecordTable:
    assert isinstance(source.path, InlineObject)
    rows = source.path.value
    _refuse_unused(source, key, "subset", "revision")
    if is_instance(rows, "datasets", "DatasetDict"):
        rows = _split_of(rows, source.split or split, source, key)
    else:
        _refuse_unused(source, key, "split")
    if isinstance(rows, list):
        columns = dict.fromkeys(str(name) for row in rows for name in row)
    elif rows.format["type"] == "custom":  # What `with_transform` makes is not in the stored table.
        columns = dict.fromkeys(rows[0] if len(rows) else ())
    else:
        return dataset_table(rows, key)
    return RecordTable(len(rows), list(columns), lambda index: (rows[index], f"{key}, row {index + 1}"))


def _is_pattern(path: str) -> bool:
    return glob.escape(path) != path


def _is_file_name(path: Path) -> bool:
    return unpacked_name(path).suffix.lower() in FORMATS


def is_on_hub(name: str) -> bool:
    """Returns whether `name` is a Hub id. It is strict, so that a slip in a local path fetches no stranger's data."""
    return bool(_HUB_ID.fullmatch(name)) and not (_is_file_name(Path(name)) or Path(name).parent.is_dir())


def _matching_files(path: Path, key: str) -> list[Path]:
    if path.exists():
        return [path]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 (the pattern may be absolute)
    files = [match for match in matches if match.is_file()]
    if not files:
        cause = "no file matches it" if _is_pattern(str(path)) else "there is no such file or folder"
        raise DataError(f"{key}: cannot read {path}: {cause}. A relative path starts from the current folder.")
    return files


def _refuse_unused(source: Source, key: str, *options: str) -> None:
    for option in options:
        if getattr(source, option):
            raise ConfigError(f"{key.removesuffix('.data')}.{option} cannot apply: {source.path} has no {option}s.")


def _saved_dataset(folder: Path, source: Source, key: str, split: str) -> Any:
    import datasets

    _refuse_unused(source, key, "subset")
    with as_data_error(f"{key}: {source.path} cannot be loaded"):
        saved = datasets.load_from_disk(str(folder.absolute()))
    if isinstance(saved, datasets.Dataset):
        _refuse_unused(source, key, "split")
        return saved
    return _split_of(saved, source.split or split, source, key)


def _text_files(folder: Path, source: Source, key: str, split: str) -> list[Path]:
    """Returns the split's files if the folder is just CSV or JSON, in which `datasets` would read 007 as 7."""
    import datasets

    with as_data_error(f"{key}: {source.path} cannot be loaded"):
        builder = datasets.load_dataset_builder(str(folder.absolute()), source.subset)
    if not (builder.name == "csv" or (builder.name == "json" and not builder.config.field)):
        return []
    return list(map(Path, _split_of(builder.config.data_files, split, source, key)))


def _split_of(splits: Mapping[str, Any], split: str, source: Source, key: str) -> Any:
    if split not in splits:
        names = ", ".join(map(str, splits))
        raise DataError(f"{key}: {source.path} has no split {split!r}, only {names}. {key}.split sets it.")
    return splits[split]


def _folder_table(folder: Path, source: Source, origin: str, split: str) -> RecordTable:
    """Opens a folder that is laid out like a data set on the Hub."""
    import datasets

    with as_data_error(f"{origin} cannot be loaded"):
        dataset = datasets.load_dataset(str(folder.absolute()), source.subset, split=split)
    return dataset_table(dataset, f"{origin}, split {split}", folder.absolute())
