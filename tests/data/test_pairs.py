"""Preference rows, from a file to token ids."""

import pytest

from jaxrl.config.loading import load_config
from jaxrl.errors import DataError
from jaxrl.job.job import Job
from tests import tiny
from tests.tiny import ASSISTANT, BOS, END, EOS, USER

pytestmark = pytest.mark.usefixtures("job")
A, B, C, D = range(6, 10)
PROMPT = [BOS, USER, A, END, ASSISTANT]


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


WHOLE = {"chosen": [user("a"), assistant("b")], "rejected": [user("a"), assistant("c d")]}
TEXTS = {"prompt": "a", "chosen": "b", "rejected": "c d"}


def opened(job, rows, *settings):
    tiny.write_rows(job / "train.jsonl", rows)
    return Job.open(load_config("job.yaml", ["algorithm.name=dpo", *settings]))


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(TEXTS, id="texts"),
        pytest.param({"Prompt": "a", "Chosen": "b<eos>", "REJECTED": "c d", "margin": 0}, id="spellings"),
        pytest.param(
            {"prompt": [user("a")], "chosen": [assistant("b")], "rejected": [assistant("c d")]}, id="messages"
        ),
        pytest.param({"prompt": [user("a")], "chosen": {"from": "gpt", "value": "b"}, "rejected": "c d"}, id="mixed"),
        pytest.param(WHOLE, id="implicit"),
        pytest.param(WHOLE | {"prompt": "a"}, id="a prompt beside whole conversations"),
        pytest.param(WHOLE | {"prompt": None}, id="a null prompt"),
    ],
)
def test_all_forms_of_a_pair_give_the_same_tokens(job, row):
    (pair,) = opened(job, [row]).stream.length_sample.ids
    assert (pair.context, pair.sides, all(pair.is_target)) == (PROMPT, ([B, END], [C, D, END]), True)


@pytest.mark.parametrize(
    ("row", "settings"),
    [({"chosen": "a b", "rejected": "a c d<eos>"}, []), (TEXTS, ["data.chat_template=false"])],
    ids=["two whole texts", "no template"],
)
def test_plain_texts_end_with_one_eos(job, row, settings):
    (pair,) = opened(job, [row], *settings).stream.length_sample.ids
    assert (pair.context, pair.sides) == ([BOS, A], ([B, EOS], [C, D, EOS]))


def test_an_eos_is_not_doubled_where_the_shared_start_ends_inside_it(job):
    (pair,) = opened(job, [{"chosen": "a <eos>", "rejected": "a <end>"}]).stream.length_sample.ids
    assert (pair.context, pair.sides) == ([BOS, A], ([EOS], [END, EOS]))


@pytest.mark.parametrize("is_templated", [False, True])
def test_a_token_that_merges_with_the_reply_on_one_side_is_learnt_on_both(job, is_templated):
    """The prompt ends in the word b, which one side makes into bb. The tokenizer reads that as its pad."""
    row, settings, end = {"chosen": "a b c", "rejected": "a bb"}, [], EOS
    if is_templated:
        model = tiny.write_model(job / "model", tiny.TEMPLATE.replace("<assistant>", "<assistant>b"))
        row, settings, end = {"prompt": "a", "chosen": " c", "rejected": "b"}, [f"model.path={model}"], END
        template = model / "chat_template.jinja"
        template.write_text(template.read_text().replace("role }}>", "role }}>{{ 'b' * (m.role == 'assistant') }}"))
    (pair,) = opened(job, [row], *settings).stream.length_sample.ids
    assert (pair.sides, all(pair.is_target)) == (([B, C, end], [tiny.PAD, end]), True)


def test_a_first_reply_of_weight_0_is_not_learnt(job):
    chosen = [assistant("b") | {"weight": 0}, user("c"), assistant("d")]
    (pair,) = opened(job, [TEXTS | {"chosen": chosen, "rejected": "c"}]).stream.length_sample.ids
    assert [id_ for id_, is_target in zip(pair.rest, pair.is_target, strict=True) if is_target] == [D, END, C, END]


def test_only_the_assistants_turns_after_the_shared_ones_are_learnt(job):
    shared = [user("d"), assistant("d"), user("a")]
    row = {"chosen": [*shared, assistant("b"), user("c"), assistant("d")], "rejected": [*shared, assistant("")]}
    (pair,) = opened(job, [row]).stream.length_sample.ids
    assert pair.context == [BOS, USER, D, END, ASSISTANT, D, END, *PROMPT[1:]]
    assert [id_ for id_, is_target in zip(pair.rest, pair.is_target, strict=True) if is_target] == [B, END, D, END, END]


def test_a_table_gives_a_reward_model_its_margins(job):
    (job / "pairs.csv").write_text("prompt;chosen;rejected;Margin\na;b;c d;1.5\na;c;b;\n")
    stream = opened(job, [], "algorithm.name=reward_model", "data.train=pairs.csv").stream
    assert [pair.margin for pair in stream.length_sample.ids] == [1.5, 0]


def test_the_limit_is_on_each_side_and_equal_sides_are_reported(job, caplog):
    rows = [TEXTS | {"chosen": "b " * 6, "rejected": "b " * 6}, TEXTS | {"rejected": "c " * 7}]
    sample = opened(job, rows, "data.max_prompt_tokens=4").stream.length_sample
    assert ([len(pair) for pair in sample.ids], [row.tokens for row in sample.too_long]) == ([12], [13])
    assert "In 1 of 2 pairs checked, chosen equals rejected, first in data.train: train.jsonl, line 1" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "answer": "b"}, "needs the columns 'chosen' and 'rejected'"),
        ({"prompt": "a", "chosen": "b"}, "column 'rejected', is None"),
        (TEXTS | {"chosen": []}, r"column 'chosen', is \[\]"),
        (TEXTS | {"chosen": True}, "column 'chosen', is True"),
        (TEXTS | {"prompt": None}, "column 'prompt' is None"),
        (TEXTS | {"margin": "wide"}, "column 'margin', is 'wide'"),
        (TEXTS | {"margin": 1}, "has a margin, which only reward_model reads"),
        (TEXTS | {"chosen": '[{"role": "assistant", "content": "b"}]'}, "written out as text"),
        (TEXTS | {"prompt": [user("a"), assistant("b")]}, "prompt that ends with the assistant's turn"),
        (TEXTS | {"chosen": [assistant([{"type": "image"}])]}, "has an image or a video"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, "name that in data.prompt_column"),
        ({"chosen": [assistant("b")], "rejected": [assistant("c")]}, "has no prompt"),
        ({"chosen": "a b", "rejected": "a c", "chat_template_kwargs": {"x": 1}}, "read as they are"),
        (WHOLE | {"rejected": [user("b"), assistant("c")]}, "differ in message 1"),
        (WHOLE | {"rejected": [user("a")]}, "ends with the role 'user'"),
        (WHOLE | {"prompt": "z"}, "conversations with another"),
    ],
)
def test_a_bad_row_is_named(job, row, message):
    with pytest.raises(DataError, match=f"line 2.*{message}"):
        opened(job, [TEXTS, row])
