"""The source stays as `docs/architecture.md` describes it."""

import ast
import collections
import re

from tests.manual.pages import ROOT

SOURCE = ROOT / "jaxrl"
MODULES = sorted(SOURCE.rglob("*.py"))


def test_no_class_name_is_used_twice():
    nodes = (node for module in MODULES for node in ast.walk(ast.parse(module.read_text())))
    names = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_no_folder_has_more_than_twenty_modules():
    assert max(collections.Counter(module.parent for module in MODULES).values()) <= 20


def test_the_source_files_that_the_guides_name_exist():
    for page in ("docs/architecture.md", "CONTRIBUTING.md"):
        named = re.findall(r"`(?:jaxrl/)?([\w/]+\.py)`", (ROOT / page).read_text())
        missing = [name for name in named if not (any(SOURCE.rglob(name)) or (ROOT / name).exists())]
        assert named and not missing
