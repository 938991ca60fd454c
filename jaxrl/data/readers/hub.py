"""Loads data sets from the Hugging Face Hub, and finds the commit that is read."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from jaxrl.errors import DataError

_COMMIT = re.compile(r"[0-9a-f]{40}")
_TABLES = ["README.md", "*.csv*", "*.tsv*", "*.zip"]


def is_commit(revision: str | None) -> bool:
    return bool(revision and _COMMIT.fullmatch(revision))


def commit_of(name: str, subset: str | None, revision: str | None, origin: str) -> str | None:
    """Returns the commit that `revision` stands for now. Without the Hub, it is that of the cached copy, if known."""
    import datasets
    from datasets.packaged_modules.cache.cache import Cache

    with as_data_error(_not_found(origin)):
        builder = datasets.load_dataset_builder(name, subset, revision=revision)
    commit = builder.hash if is_commit(builder.hash) else None
    # `datasets` falls back on its newest copy, whatever revision was asked for.
    if isinstance(builder, Cache) and revision and revision != commit:
        raise DataError(
            f"{origin} is wanted at the revision {revision}, but the Hub cannot be reached, and the newest cached copy "
            f"is of {f'the commit {commit}' if commit else 'an unknown commit'}."
        )
    return commit


def hub_dataset(name: str, subset: str | None, revision: str | None, split: str, origin: str) -> Any:
    import datasets
    import huggingface_hub

    commit = revision and commit_of(name, subset, revision, origin)
    with as_data_error(_not_found(origin)):
        typed = datasets.load_dataset(name, subset, split=split, revision=commit)
    if typed.info.builder_name != "csv":
        return typed
    commit = commit or commit_of(name, subset, None, origin)
    as_text = datasets.Features(dict.fromkeys(typed.column_names, datasets.Value("string")))
    with as_data_error(_not_found(origin)):
        # Without the Hub, `datasets` finds no cached copy that was read with options, so it is given the files.
        folder = huggingface_hub.snapshot_download(name, repo_type="dataset", revision=commit, allow_patterns=_TABLES)
        texts = datasets.load_dataset(
            folder, subset, split=split, features=as_text, keep_default_na=False, na_values=[""]
        )
    changed = [column for column in typed.column_names if _is_changed(typed, texts, column)]
    parts = [typed.remove_columns(changed), texts.select_columns(changed)]
    return datasets.concatenate_datasets([part for part in parts if part.column_names], axis=1)


def _is_changed(typed: Any, texts: Any, column: str) -> bool:
    """Returns whether the type that `datasets` guessed for a CSV's column loses something, as 7 does of 007."""
    pairs = zip(typed[column], texts[column], strict=True)
    return any((None if value is None else str(value)) != text for value, text in pairs)


def _not_found(origin: str) -> str:
    return f"{origin} is no file or folder, and cannot be loaded from the Hugging Face Hub"


@contextlib.contextmanager
def as_data_error(prefix: str) -> Iterator[None]:
    """Turns any error into a `DataError` whose message starts with `prefix`."""
    try:
        yield
    except Exception as error:  # `datasets` has no common base for bad files, unknown names and network faults.
        is_wrapper = type(error).__name__ == "DatasetGenerationError" and error.__cause__
        cause = error.__cause__ if is_wrapper else error
        raise DataError(f"{prefix}: {' '.join(str(cause).split())}") from error
