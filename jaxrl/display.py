"""Formats objects for a terminal and a notebook. Text from a user or a model never acts as markup."""

import html
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

_CELL = "text-align: left; vertical-align: top; white-space: pre-wrap; overflow-wrap: anywhere"
# Control characters except tab and newline, marks that reverse the rest of a line, and surrogates, which UTF-8 lacks.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class ReprMixin:
    """A base that shows an object's `_facts` on one line in a terminal, and as a table in a notebook."""

    def _facts(self) -> Mapping[str, Any]:
        raise NotImplementedError

    def __repr__(self) -> str:
        return facts_line(type(self).__name__, self._facts())

    def _repr_html_(self) -> str:
        return html_table(type(self).__name__, self._facts().items())


def printable(text: str) -> str:
    """Spells out control characters, so that a model's or a file's text cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def facts_line(title: str, facts: Mapping[str, Any]) -> str:
    listing = "; ".join(f"{name} {value}" for name, value in facts.items())
    return printable(f"<{title}: {listing}>")


def html_table(title: str, rows: Iterable[Sequence[Any]], header: Sequence[str] = (), *, folded: bool = False) -> str:
    def line(tag: str, cells: Sequence[Any]) -> str:
        return "<tr>" + "".join(f'<{tag} style="{_CELL}">{_escaped(cell)}</{tag}>' for cell in cells) + "</tr>"

    body = (line("th", header) if header else "") + "".join(line("td", row) for row in rows)
    # Without these classes, Jupyter would typeset whatever lies between two dollar signs.
    opening = f'<details class="tex2jax_ignore mathjax_ignore"{"" if folded else " open"}>'
    return f"{opening}<summary>{_escaped(title)}</summary><table>{body}</table></details>"


def _escaped(value: Any) -> str:
    return html.escape(printable(str(value)))
