import argparse

import pytest

from tests.manual.interface import breaks, current, explain, of_object, of_parser, recorded


def test_nothing_public_is_removed_or_changed_incompatibly():
    assert not (found := breaks(recorded(), current())), explain(found)


def test_all_that_is_public_is_recorded():
    assert recorded() == current(), "Run `make docs` to record what was added."


@pytest.mark.parametrize(
    ("changed", "found"),
    [
        (lambda a, b=1, d=0, *, c=2, e=3: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (lambda a, b=1: 0, ["f: c is gone"]),
        (lambda a, b=5, *, c=2: 0, ["f: b has lost: default 1"]),
        (lambda a, d=0, b=1, *, c=2: 0, ["f: b has lost: place 1"]),
        (lambda a, /, b=1, *, c=2: 0, ["f: a has lost: by name"]),
        (lambda a, b=1, *, c=2, d: 0, ["f: d has become required"]),
    ],
)
def test_a_signature_may_grow_but_not_break_a_call(changed, found):
    assert breaks(dict(of_object("f", lambda a, b=1, *, c=2: 0)), dict(of_object("f", changed))) == found


def test_a_flag_may_gain_a_choice_but_not_lose_one():
    def with_choices(*choices):
        parser = argparse.ArgumentParser()
        parser.add_argument("--to", choices=choices)
        return dict(of_parser("x", parser))

    assert breaks(with_choices("a"), with_choices("a", "b")) == []
    assert breaks(with_choices("a", "b"), with_choices("a")) == ["command x: --to has lost: takes b"]
