"""Finds the configs that come with jaxrl, which run by name from any folder."""

import re
from pathlib import Path
from typing import Any

_PACKAGE = Path(__file__).parent.parent
# A wheel has a copy of the repository's configs and data, in the same layout; see pyproject.toml.
ROOT = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent
_DATA = re.compile(r"(?P<kind>(?:verifiers:)?)(?P<path>(?:data|examples)/.*)")


def shipped_configs() -> dict[str, Path]:
    return {file.stem: file for file in sorted(ROOT.glob("configs/*.yaml"))}


def with_shipped_data(value: Any) -> Any:
    """Makes a shipped config's data paths absolute, unless they lead to the same files from the current folder."""
    if isinstance(value, dict):
        return {name: with_shipped_data(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [with_shipped_data(inner) for inner in value]
    data = _DATA.fullmatch(value) if isinstance(value, str) else None
    return f"{data['kind']}{ROOT / data['path']}" if data and Path.cwd() != ROOT.resolve() else value
