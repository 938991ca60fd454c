"""Parses YAML as people type it: text stays as it was typed, and what YAML would silently change is refused."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any, ClassVar

import yaml

from jaxrl.config.key_types import takes_only_text, takes_text
from jaxrl.data.escapes import escape_in_setting
from jaxrl.errors import ConfigError

MAX_REPEATED = 2**20
"""The most characters that aliases may add."""
_TEXT = "tag:yaml.org,2002:str"
_MERGE = "tag:yaml.org,2002:merge"
_GUESSED = [f"tag:yaml.org,2002:{name}" for name in ("int", "float", "bool", "value")]
_NULL_WORDS = ("", "~", "null", "Null", "NULL")
# YAML 1.1 reads 010 as 8, 1:30 as 90 and 2024-01-31 as a date. As text, 010 is still ten to a key that takes a number.
_NO_NUMBER = re.compile(r"[-+]?(0[\d_]+|\d[\d_]*(:\d+)+(\.[\d_]*)?)|\d{4}-\d\d?-\d\d?.*")
_ONE_QUOTED_TEXT = re.compile(r"""'(?:[^']|'')*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_PROSE_KEYS = ("system_prompt", "input_template", "prompt", "pattern")
_HASH_IN_PROSE = re.compile(r"[ \t]+#[#\d]")
_WRITE_BACKSLASHES = "Put the text in single quotes, where a backslash is itself, or write each backslash twice."
_Key = tuple[str, ...]


class _Dumper(yaml.SafeDumper):
    # Other control characters are written by their numbers, which cannot be mistaken for LaTeX.
    ESCAPE_REPLACEMENTS: ClassVar = {"\n": "n", '"': '"', "\\": "\\"}  # type: ignore[misc]


class _Loader(yaml.SafeLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        is_text = kind is yaml.ScalarNode and _NO_NUMBER.fullmatch(value)
        return _TEXT if is_text else super().resolve(kind, value, implicit)


# In YAML 1.1, which PyYAML follows, 1e-6 is text. The dumper must know too, so as to quote text that looks like it.
yaml.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
    Loader=_Loader,
    Dumper=_Dumper,
)


def dump(tree: Any) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False)


def parse(text: str | bytes, source: str, key: _Key = (), *, is_typed: bool = True) -> Any:
    """Parses the value for `key`, or a whole config. Unless a person typed it, every escape is taken as meant."""
    with _as_config_errors(source):
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None
        _check_aliases(root, source)
        if is_typed:
            _check_typing(root, key, source)
        return loader.construct_document(_with_text_kept(root, key))


def parse_override(key: str, text: str) -> Any:
    """Parses an override's value.

    A key that takes text gets it as typed, unless it is null, all in quotes, or a list that the key also takes.
    """
    parts = tuple(key.split("."))
    bare = text.strip()
    is_collection = bare.startswith(("[", "{", "- ")) and not takes_only_text(parts)
    is_yaml = is_collection or bare in _NULL_WORDS or _ONE_QUOTED_TEXT.fullmatch(bare)
    is_free_text = {"options", "chat_template_kwargs"}.intersection(parts[:-1]) and "#" in text
    if (takes_text(parts) or is_free_text) and not is_yaml:
        return text
    return parse(text, f"The value of {key}", parts)


@contextlib.contextmanager
def _as_config_errors(source: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        context = f" ({error.context}, from line {error.context_mark.line + 1})" if error.context_mark else ""
        hint = f" {_WRITE_BACKSLASHES}" if "escape" in str(error.problem) else ""
        raise ConfigError(f"{source}{line} is not valid YAML: {error.problem}{context}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{source} is not valid YAML in UTF-8: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise ConfigError(f"{source} is nested too deeply, or has an alias within its own anchor.") from None


def _check_aliases(root: yaml.Node, source: str) -> None:
    """Refuses aliases that expand too far. It measures each node once, so its time does not depend on how far."""
    sizes: dict[yaml.Node, int] = {}

    def expanded_size(node: yaml.Node) -> int:
        if node not in sizes:
            sizes[node] = _own_size(node) + sum(expanded_size(child) for child in _children(node))
        return sizes[node]

    if expanded_size(root) - sum(map(_own_size, sizes)) > MAX_REPEATED:
        raise ConfigError(f"{source} has aliases that repeat more than the limit of 1 MiB. Nest fewer of them.")


def _own_size(node: yaml.Node) -> int:
    """Returns a node's size without its children. Even an empty value takes time and memory, so it counts too."""
    return 16 + (len(node.value) if isinstance(node, yaml.ScalarNode) else 0)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [child for pair in node.value for child in pair]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _entries(node: yaml.Node, key: _Key) -> list[tuple[yaml.Node, _Key]]:
    """Returns the values of a list or a mapping, each with its key."""
    if isinstance(node, yaml.MappingNode):
        return [(value, (*key, "<<" if name.tag == _MERGE else str(name.value))) for name, value in node.value]
    if key[-1:] == ("<<",):  # A list of mappings to merge.
        return [(item, key) for item in _children(node)]
    return [(item, (*key, str(index))) for index, item in enumerate(_children(node))]


def _without_merges(key: _Key) -> _Key:
    return tuple(part for part in key if part != "<<")


def _check_typing(node: yaml.Node, key: _Key, source: str) -> None:
    """Refuses text that YAML reads otherwise than it was meant: LaTeX in double quotes, or prose cut at a `#`."""
    for child, child_key in _entries(node, key):
        _check_typing(child, child_key, source)
    if not isinstance(node, yaml.ScalarNode):
        return
    start = node.start_mark
    end = node.end_mark
    name = ".".join(_without_merges(key))
    place = f"{source}, line {start.line + 1}: {name}"
    text = str(end.buffer)
    if node.style == '"' and (escape := escape_in_setting(text[start.pointer : end.pointer])):
        raise ConfigError(f"{place} has {escape} within double quotes. {_WRITE_BACKSLASHES}")
    if node.style is None and key and key[-1] in _PROSE_KEYS and _HASH_IN_PROSE.match(text, end.pointer or 0):
        raise ConfigError(f"{place} would end at the #, which starts a comment. Put the text in single quotes.")


def _with_text_kept(node: yaml.Node, key: _Key) -> yaml.Node:
    """Tags as text each value whose key takes text.

    It returns a copy, since an alias may stand for text in one place and for a number in another.
    """
    if isinstance(node, yaml.ScalarNode):
        is_text = node.tag in _GUESSED and takes_text(_without_merges(key))
        return yaml.ScalarNode(_TEXT if is_text else node.tag, node.value, node.start_mark, node.end_mark)
    values: list[Any] = [_with_text_kept(*entry) for entry in _entries(node, key)]
    if isinstance(node, yaml.MappingNode):
        names = [name for name, _ in node.value]
        _check_distinct(names)
        values = list(zip(names, values, strict=True))
    return type(node)(node.tag, values, node.start_mark, node.end_mark)


def _check_distinct(names: list[yaml.Node]) -> None:
    """Refuses a repeated key. PyYAML would keep the last of the two and silently drop the other."""
    seen = set()
    for name in names:
        if not isinstance(name, yaml.ScalarNode):
            continue
        if name.value in seen:
            raise yaml.MarkedYAMLError(problem=f"{name.value} is given twice", problem_mark=name.start_mark)
        seen.add(name.value)
