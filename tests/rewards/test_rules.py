import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl.data.encoder import PromptEncoder
from jaxrl.errors import ConfigError, DataError, RewardError
from jaxrl.rewards.answers import FORMS, find_answer, in_form
from jaxrl.weights.saved_model import SavedModel
from tests import tiny
from tests.rewards.scoring import make_reward_manager, rows_with, score, scores_of


@pytest.mark.parametrize(
    ("completion", "answer", "want"),
    [
        (" Paris.\n", "paris", 1),
        ("paris", " PARIS. ", 1),
        ("42", 42, 1),
        ("0", 0, 1),
        ("b", ["a", "B"], 1),
        ("7", "007", 0),
        ("paris..", "paris", 0),
        ("in Paris", "paris", 0),
        ("", "paris", 0),
        ("none", None, None),
        ("", " ", None),
        ("nan", float("nan"), None),
        ("<think>Lyon?</think>\n\nParis", "paris", 1),
        ("<think>Paris</think>", "paris", 0),
    ],
)
def test_exact_match(completion, answer, want):
    assert score("exact_match", completion, answer) == want


@pytest.mark.parametrize("rule", ["exact_match", "math"])
def test_answers_are_checked_up_front(rule):
    rows = rows_with("x", "y", None)
    make_reward_manager(rule, "format").check(iter(rows))
    with pytest.raises(DataError, match="line 3 has nothing in the column 'answer'"):
        make_reward_manager(rule).check(rows)
    with pytest.raises(DataError, match=r"line 1.*data.answer_column"):
        make_reward_manager(rule, "format").check(rows_with(None, " "))
    with pytest.raises(DataError, match="line 1, column 'answer'"):
        make_reward_manager(rule).check(rows_with({"a": 1}))


@pytest.mark.parametrize(
    ("form", "text", "want"),
    [
        ("box", r"\boxed{1}. No, \boxed{\frac{1}{2}} {", r"\frac{1}{2}"),
        ("box", r"\boxed{1} or \boxed{2} or \boxed{1}", "1, 2"),
        ("box", r"\boxed{\left\{ x \right.}", r"\left\{ x \right."),
        ("box", r"\boxed{1} or \boxed{\frac{1}{2}", None),
        ("box", r"\boxed{ }", None),
        ("line", "Answer: 1\nso\n**Final Answer:** 2 \r\nBye", "2"),
        ("line", "answer:\n2", "2"),
        ("line", "my answer: 2", None),
        ("hashes", "#### Steps\n1 + 1\n####2\n", "2"),
        ("hashes", "2 ####", None),
        ("tags", "<answer>1</answer> <answer>\n2\n</answer>.", "1, 2"),
        ("tags", "<answer>1</answer> <answer>2", None),
    ],
)
def test_the_last_answer_of_a_form_is_found(form, text, want):
    assert find_answer(text, form) == want


_NESTED = st.recursive(
    st.text("ab1+,", min_size=1), lambda inner: st.lists(inner, min_size=1).map(lambda parts: f"{{{''.join(parts)}}}")
)


@given(st.text(), _NESTED, st.sampled_from(list(FORMS)))
def test_an_answer_put_into_a_form_is_found_after_any_text(before, answer, form):
    text = f"{before}.\nSo then\n{in_form(answer, form)}\n"
    assert find_answer(text, form) == answer
    assert score({"name": "exact_match", "answer_form": form}, f"</think>{text}", answer) == ("<think>" not in before)


@pytest.mark.parametrize("box", ["", " ", r"\ ", "{}", r"\text{ }", r"\quad", "$$", r"\dots"])
def test_an_empty_box_earns_no_format_reward(box):
    assert score("format", rf"<think></think>\boxed{{{box}}}") == 0
    assert score({"name": "format", "answer_form": "tags"}, f"<think></think><answer>{box}</answer>") == 0
    assert score("format", rf"<think></think>\boxed {{{box}0}}") == 1


@pytest.mark.parametrize(
    ("prompt", "text", "right", "formatted"),
    [
        ("p", r"<think>\n</think> \boxed{4}", 1, 1),
        ("p", r"\boxed{4}", 1, 0),
        ("p", r"<think>\boxed{4}</think> So it is.", 0, 0),
        ("p", r"<think>\boxed{4}", 0, 0),
        ("p", r"<think></think>\boxed{4}<think>", 0, 0),
        ("p <think>\n", r"\boxed{4}", 0, 0),
        ("p <think>\n", r"hm</think>\boxed{4}", 1, 1),
        (r"As in <think></think>\boxed{4}", "4", 0, 0),
    ],
)
def test_only_what_follows_a_closed_thought_is_graded(prompt, text, right, formatted):
    regex = {"name": "regex", "pattern": r"boxed\{4"}
    reward_manager = make_reward_manager("math", {"name": "exact_match", "answer_form": "box"}, regex, "format")
    parts = scores_of(reward_manager, rows_with(4, prompt=prompt), [text]).parts
    assert [part[0] for part in parts.values()] == [right, right, right, formatted]


def test_a_thought_counts_that_the_template_opens_and_a_special_token_closes(tmp_path):
    template = tiny.TEMPLATE.replace("<assistant>", "<assistant><think>\n")
    folder = tiny.write_model(tmp_path, template)
    words = (folder / "tokenizer.json").read_text().replace("<user>", "</think>")
    (folder / "tokenizer.json").write_text(words)
    encoder, a = PromptEncoder(SavedModel.open(folder, weights=False), None), tiny.WORDS.index("a")
    ids = [[a, tiny.EOS], [a + 1, json.loads(words)["model"]["vocab"]["</think>"], a, tiny.EOS]]
    assert encoder.decode(ids) == ["a", "b a"]
    scores = scores_of(
        make_reward_manager("exact_match", encoder=encoder), rows_with("a", "a"), encoder.decode(ids), ids
    )
    assert scores.total.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("reward", "text", "want"),
    [
        ({"name": "regex", "pattern": r"^\d+$"}, "12", 1),
        ({"name": "regex", "pattern": r"^\d+$"}, "a 12", 0),
        ({"name": "regex", "pattern": r"(?s)^<think>.+</think>"}, "<think>\n</think>", 1),
        ({"name": "regex", "pattern": r"\((?P<answer>\w)\)"}, "not (A) but (b)", 1),
        ({"name": "regex", "pattern": r"\((?P<answer>\w)\)"}, "not (B) but (a)", 0),
        ({"name": "format", "answer_form": "tags"}, "<think></think><answer>z</answer>", 1),
        ({"name": "format", "answer_form": "tags"}, "<think><answer>z</answer></think>", 0),
        ({"name": "format", "answer_form": "tags"}, "<answer>z</answer>", 0),
    ],
)
def test_regex_and_other_formats(reward, text, want):
    assert score(reward, text, "B") == want


def test_a_faulty_pattern_is_named():
    with pytest.raises(ConfigError, match=r"rewards\.0\.pattern is no regular expression"):
        make_reward_manager({"name": "regex", "pattern": "("})
    with pytest.raises(RewardError, match=r"rewards\.0\.pattern took more than 0\.1 s"):
        score({"name": "regex", "pattern": r"^(a|aa)+$", "timeout": 0.1}, "a" * 100 + "!")


def test_rules_are_tried_on_the_references():
    rewards = "math", "format", {"name": "regex", "pattern": r"^\d+$"}, "tests.tiny:nothing"
    rows = rows_with("2 + 2 = 4\n#### 4", 7, r"\frac{1}{2", "8", None)
    assert make_reward_manager(*rewards).score_references(rows) == {"math": 0.75, "format": 0.75, "regex": 0.5}
    assert make_reward_manager("math").score_references(rows_with("Two and two of them make 4 in all.")) == {"math": 0}


@pytest.mark.parametrize(
    "content",
    [r"\phantom{1}", r"\hspace{1cm}", r"\\", "\u200b", r"\displaystyle\enspace", r"\(\)", r"\underline{\quad}"],
)
def test_a_box_that_shows_nothing_is_empty(content):
    assert score("format", rf"<think></think>\boxed{{{content}}}") == 0
    assert score("format", rf"<think></think>\boxed{{{content} 1}}") == 1
