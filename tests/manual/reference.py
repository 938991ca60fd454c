"""Writes the keys in docs/configuration.md from the config's types and docstrings: `make docs`.

A section's introduction is its class's docstring. In any docstring, `docs/page.md#part` becomes a link.
"""

import inspect
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxrl.config.sections import Config
from jaxrl.data.config import Source
from jaxrl.settings import BaseConfig

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"
MARK = "<!-- What follows is written by `make docs`. To change it, edit the settings' docstrings. -->"
_KINDS = {"string": "text", "boolean": "switch", "object": "mapping", "integer": "integer", "number": "number"}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def sections() -> Iterator[tuple[str, str, type[BaseConfig]]]:
    """Yields each section's title, the prefix of its keys, and its type."""
    for name, field in Config.model_fields.items():
        if typing.get_origin(field.annotation) is tuple:
            yield name, f"{name}.N", typing.get_args(field.annotation)[0]
        else:
            yield name, name, field.annotation
        if name == "data":
            yield "data.train and data.eval", "data.train", Source


def schemas(kind: type[BaseConfig]) -> dict[str, dict[str, Any]]:
    """A class's own keys come before those that it inherits."""
    properties, own = kind.model_json_schema()["properties"], inspect.get_annotations(kind)
    return {name: properties[name] for name in sorted(properties, key=lambda name: name not in own)}


def current_page() -> str:
    contents = " · ".join(f"[{title}](#{title})" for title, prefix, kind in sections() if kind is not Source)
    written = PAGE.read_text().partition(MARK)[0]
    return "\n\n".join([written + MARK, contents, *(_section(*section) for section in sections())]) + "\n"


def _section(title: str, prefix: str, kind: type[BaseConfig]) -> str:
    rows = ["| Key | Default | Takes | Meaning |", "|---|---|---|---|"]
    for name, schema in schemas(kind).items():
        field = kind.model_fields[name]
        assert field.description, f"{kind.__name__}.{name} needs a docstring, which is its entry in the manual."
        default = "required" if field.is_required() else _spelt(field.get_default(call_default_factory=True))
        values = takes(schema, shows_null=field.default is not None)
        rows.append(f"| `{prefix}.{name}` | {default} | {values} | {_linked(' '.join(field.description.split()))} |")
    introduction = [_linked(inspect.cleandoc(kind.__doc__))] if kind.__doc__ else []
    return "\n\n".join([f"## {title}", *introduction, "\n".join(rows)])


def _spelt(value: Any) -> str:
    if value in (None, (), {}):
        return ""
    text = f"{value:g}".replace("e-0", "e-") if isinstance(value, float) else json.dumps(value)
    return f"`{value if isinstance(value, str) and value.isprintable() else text}`"


def takes(schema: dict[str, Any], shows_null: bool = True) -> str:
    if "anyOf" in schema:
        return ", ".join(dict.fromkeys(filter(None, (takes(option, shows_null) for option in schema["anyOf"]))))
    if "enum" in schema or "const" in schema:
        return ", ".join(map(_spelt, schema.get("enum") or [schema["const"]]))
    kind = schema.get("type", "object")
    if kind == "null":
        return "`null`" if shows_null else ""
    if kind == "array":
        return f"list of {len(schema['prefixItems'])}" if "prefixItems" in schema else "list"
    bounds = " and ".join(f"{sign} {schema[key]:.10g}" for key, sign in _BOUNDS.items() if key in schema)
    return f"{_KINDS[kind]} {bounds}".strip().replace("> 0", "≥ 1" if kind == "integer" else "> 0")


def _linked(text: str) -> str:
    def link(match: re.Match[str]) -> str:
        title = (PAGE.parent / match[2]).read_text().partition("\n")[0].lstrip("# ")
        return f"[{title}]({match[1]})"

    return re.sub(r"docs/((\w+\.md)(#[\w-]+)?)", link, text)


if __name__ == "__main__":
    PAGE.write_text(current_page())
