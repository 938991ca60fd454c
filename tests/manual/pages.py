"""Reads the manual's pages as a user would: each block of code, and the file that the text says it belongs in."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_FENCED = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)


class Block(NamedTuple):
    language: str
    text: str
    file: str | None
    """The file that the paragraph before it begins with, as in "`job.yaml` has ..."."""
    is_run: bool
    """False after a comment `<!-- not run: REASON -->`."""


def blocks(page: Path) -> list[Block]:
    text, found = page.read_text(), []
    for match in _FENCED.finditer(text):
        before = text[: match.start()].rstrip().rpartition("\n\n")[2]
        named = re.match(r"`(\w+\.(?:jsonl|csv|yaml|py))` ", before)
        found.append(Block(match[2], textwrap.dedent(match[3]), named and named[1], "<!-- not run: " not in before))
    return found


def commands(script: str) -> list[list[str]]:
    return list(filter(None, (shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines())))


def prose(page: Path) -> str:
    return _FENCED.sub("", page.read_text())


def anchors(page: Path) -> set[str]:
    """As GitHub makes them."""
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
