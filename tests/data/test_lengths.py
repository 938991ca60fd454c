"""Rows that are too long for a limit or for the model, and what odd rows cost."""

import sys

import pytest
import transformers

from jaxrl.config.loading import load_config
from jaxrl.data.config import DataConfig
from jaxrl.data.readers.sources import read_rows
from jaxrl.data.turns import Turn
from jaxrl.errors import ConfigError
from jaxrl.job.job import Job
from tests import tiny

pytestmark = pytest.mark.usefixtures("job")
# The template adds four tokens to a prompt, and job.yaml allows eight new ones.
LENGTHS = 4, 5, 10, 11, 20, 21, 52, 53
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
HUGE = "a b " * 500_000


def open_job(*overrides):
    return Job.open(load_config("job.yaml", overrides))


def with_positions(job, **changes):
    tiny.write_rows(job / "train.jsonl", [{"prompt": "a " * length, "answer": "b"} for length in LENGTHS])
    return tiny.write_model(job / "model", **{"max_position_embeddings": 16} | changes)


def kept(prompts):
    return [len(row.prompt.split()) for row in prompts.rows]


@pytest.mark.parametrize(
    ("stated", "scaling", "longest"),
    [
        (16, None, 4),
        (16, {"type": "linear", "factor": 2}, 20),
        (16, {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16}, 52),
        (32, {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 8}, 20),
        (32, LLAMA3 | {"factor": 8, "original_max_position_embeddings": 8}, 20),
    ],
)
def test_a_prompt_leaves_the_model_positions_for_its_completion(job, caplog, stated, scaling, longest):
    model = with_positions(job, max_position_embeddings=stated, rope_scaling=scaling)
    opened, fitting = open_job(f"model.path={model}", "data.eval=train.jsonl"), [it for it in LENGTHS if it <= longest]
    for prompts in (opened.stream.length_sample, opened.eval_sets["train"]):
        assert (kept(prompts), prompts.dropped) == (fitting, len(LENGTHS) - len(fitting))
    assert opened.stream.take(0, 8)[0].longest == longest + 4
    assert "max_position_embeddings" in caplog.text


def test_every_kind_of_sequence_stays_within_the_positions(job):
    model = with_positions(job)
    assert kept(open_job(f"model.path={model}", "algorithm.name=sft").stream.length_sample) == [4, 5, 10]
    assert kept(open_job(f"critic.path={model}", "algorithm.name=ppo").stream.length_sample) == [4]
    texts = open_job(f"model.path={model}", "pretrain={data: train.jsonl, column: prompt}").pretrain_stream
    assert texts.length_sample.longest == 16
    shorter = open_job(f"model.path={model}", "data.eval=train.jsonl", "evaluation.max_new_tokens=2")
    assert kept(shorter.eval_sets["train"]) == [4, 5, 10]
    with pytest.raises(ConfigError, match=r"rollout\.max_new_tokens \(16\) leaves no room .*16 positions"):
        open_job(f"model.path={model}", "rollout.max_new_tokens=16")


class Endless:
    def reset(self):
        return None

    def step(self, reply):
        return "c", False


def test_an_episode_ends_within_the_positions(job):
    model = with_positions(job, max_position_embeddings=32)
    config = load_config("job.yaml", [f"model.path={model}"], environment={"name": Endless})
    opened, contexts = Job.open(config), []
    with opened.environments.started([opened.stream.rows[0]], [0]) as (dialogue,):
        while context := dialogue.reply(Turn([], [tiny.WORDS.index("a"), tiny.END])).result(60):
            contexts.append(len(context))
    assert contexts == [14, 20]


@pytest.fixture
def tokenised(monkeypatch):
    """The length of each text that the real tokenizer is given."""
    lengths, call = [], transformers.PreTrainedTokenizerBase.__call__

    def counting(self, text, **options):
        lengths.append(len(text))
        return call(self, text, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "__call__", counting)
    return lengths


@pytest.mark.parametrize("settings", [{}, {"algorithm": "sft"}, {"environment": {"name": Endless}}], ids=str)
def test_a_huge_row_is_dropped_without_being_tokenised(job, tokenised, settings):
    spacious = {"prompt": "a" + " " * 300_000 + "b", "answer": "a"}
    tiny.write_rows(job / "train.jsonl", [spacious, {"prompt": HUGE, "answer": "a"}])
    opened = Job.open(load_config("job.yaml", ["data.eval=train.jsonl"], **settings))
    for prompts in (opened.stream.length_sample, opened.eval_sets["train"]):
        assert [row.prompt for row in prompts.rows] == [spacious["prompt"]]
        assert prompts.too_long[0].tokens == pytest.approx(1_000_000, rel=0.01)
    assert opened.stream.take(0, 3)[0].dropped in (2, 3)
    assert max(tokenised) < len(HUGE) / 5


def test_a_huge_text_is_cut_without_being_tokenised(job, tokenised):
    tiny.write_rows(job / "texts.jsonl", [{"text": HUGE}])
    (example,) = open_job("pretrain={data: texts.jsonl, max_tokens: 5}").pretrain_stream.length_sample.ids
    assert example.context + example.rest == [tiny.BOS, *map(tiny.WORDS.index, "abab")]
    assert max(tokenised) < len(HUGE) / 5


def calls_made(work):
    count = 0

    def note(*_):
        nonlocal count
        count += 1

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_keys_that_few_rows_have_cost_no_more_than_others(job):
    def work(key):
        tiny.write_rows(job / "train.jsonl", [{"prompt": "a", key(index): 1} for index in range(1500)])
        return calls_made(open_job)

    open_job()
    assert work(lambda index: f"note{index}") < 1.5 * work(lambda _: "note")
    rows = read_rows(
        str(tiny.write_rows(job / "two.jsonl", [{"prompt": "a", "x": 1}, {"prompt": "b", "y": 2}])), "k", DataConfig()
    )
    assert [dict(row.columns) for row in rows] == [{"x": 1, "y": None}, {"x": None, "y": 2}]


def test_a_sheet_may_have_any_number_of_empty_columns(job):
    """With time quadratic in their number, this would take many minutes."""
    gap = "," * 100_000
    (job / "wide.csv").write_text(f"prompt{gap}answer\n" + f"a{gap}b\n" * 5)
    assert [(row.prompt, row.columns) for row in read_rows("wide.csv", "k", DataConfig())] == [
        ("a", {"answer": "b"})
    ] * 5
