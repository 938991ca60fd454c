"""Search, the vault, and the examples that use them."""

import dataclasses
import re

import pytest

from jaxrl.config.loading import load_config
from jaxrl.data.datasets import DataSets
from jaxrl.envs.bm25 import BM25Index
from jaxrl.envs.calculator import calculator
from jaxrl.envs.factory import EnvFactory
from jaxrl.errors import DataError, EpisodeError
from tests import tiny
from tests.envs.chat import HERMES, ROW, encoder_of, make, observed, play, say

PASSAGES = [
    {"title": "Lornay", "text": "The island exports wool."},
    {"title": None, "text": "The island of Quillay exports SALT."},
    {"title": "Tea", "text": "A drink."},
]


@pytest.fixture
def search(tmp_path):
    corpus = str(tiny.write_rows(tmp_path / "corpus.jsonl", PASSAGES))
    return lambda **options: make(name="search", options={"corpus": corpus} | options)


def asking(answer):
    return dataclasses.replace(ROW, columns={"answer": answer})


def test_rare_words_and_short_texts_come_first():
    index = BM25Index(["a cat sat on a mat", "a dog", "a cat", "a cat", "\uff23afé in 东京", ""])
    assert index.best("CAT", 9) == [2, 3, 0]
    assert index.best("cat dog?", 2) == [1, 2]
    assert index.best("cafe\u0301", 9) == index.best("东京在哪", 9) == [4]
    assert index.best("bird", 9) == index.best("", 9) == []


def test_the_first_tag_after_the_thinking_is_the_action(search):
    agent_loop = play(
        search(passages=2),
        "<think><answer>tin</answer></think>I use <search> so: <search>island salt</search><answer>tin</answer>",
        "<search>zebra</search>",
        "<answer>salt",
        "<answer>Sea  Salt.</answer>",
        row=asking(["halite", "sea salt"]),
    )
    found, nothing, reminder = observed(agent_loop)
    assert found == "[1] The island of Quillay exports SALT.\n[2] Lornay: The island exports wool."
    assert nothing == "Nothing found." and "neither a search nor an answer" in reminder
    assert (agent_loop.score, agent_loop.metrics["searches"], agent_loop.metrics["malformed"]) == (1, 2, 1)
    assert "Question: Begin." in agent_loop.transcript


@pytest.mark.parametrize(
    ("answer", "reply", "score"),
    [
        (0, "<answer>0</answer>", 1),
        ({"target": ["salt"]}, "<answer>salt</answer>", 1),
        (["", "salt"], "<answer>tin</answer>", 0.5),
        ("salt", "salt", 0),
        ("The Beatles", "<answer> beatles! </answer>", 1),
        ("U.S.", "<answer>the US</answer>", 1),
        ("Jean-Paul Sartre", "<answer>Jean Paul Sartre</answer>", 1),
        ("1,000", "<answer>1000</answer>", 1),
        ("A", "<answer>a.</answer>", 1),
        ("Oman", "<answer>Romania</answer>", 0.5),
        ("Oman", "<answer>Yemen or Oman</answer>", 0.5),
        ("Oman", "<answer>Oman</answer><answer>Yemen</answer>", 0.5),
        ("A", "<answer></answer>", 0.5),
        ("vitamin A", "<answer>vitamin</answer>", 0.5),
        ("C", "<answer>C++</answer>", 0.5),
        ("35", "<answer>3.5</answer>", 0.5),
        ("5", "<answer>-5</answer>", 0.5),
        ("5", "<answer>\N{EN DASH}5</answer>", 0.5),
        ("15", "<answer>1,5</answer>", 0.5),
        ("-5", "<answer>\N{MINUS SIGN}5</answer>", 1),
        ("1914-1918", "<answer>1914\N{EN DASH}1918</answer>", 1),
        ("Beatles, The", "<answer>The Beatles</answer>", 1),
        ("$5 million", "<answer>5 million</answer>", 1),
    ],
)
def test_only_a_tagged_answer_scores(tmp_path, answer, reply, score):
    (tmp_path / "corpus.csv").write_bytes("Passage;Title\r\nSel de mer;Été\r\n".encode("utf-8-sig"))
    options = {"corpus": str(tmp_path / "corpus.csv"), "column": "passage", "wrong_answer_score": 0.5}
    agent_loop = play(
        make(name="search", options=options, max_turns=2), "<search>été</search>", reply, row=asking(answer)
    )
    assert (observed(agent_loop), agent_loop.score) == (["[1] Été: Sel de mer"], score)


def test_a_row_without_an_answer_and_a_corpus_without_the_column_are_named(search):
    with pytest.raises(EpisodeError, match=r"search, on train.jsonl, line 7: .*no answer"):
        play(search(), row=asking(None))
    with pytest.raises(DataError, match=r"no column 'contents'.*environment.options.column sets"):
        search(column="contents")


def follow_the_notes(environments, seed, row=ROW):
    with environments.started([row], [seed]) as (agent_loop,):
        context = agent_loop.opening
        while context:
            word = re.findall(r"(?:at the|code is) (\w+)", encoder_of().decode_raw(context))[-1]
            context = say(agent_loop, f"Open {word}." if word.isdigit() else f"I look at the {word}")
    return agent_loop


def test_the_vault_opens_only_to_the_code_in_its_last_note():
    environments = make(name="vault", options={"notes": 3})
    games = [follow_the_notes(environments, seed) for seed in (0, 0, 1)]
    assert [(game.score, game.metrics["turns"]) for game in games] == [(1, 4)] * 3
    assert games[0].transcript == games[1].transcript and games[0].last_reply != games[2].last_reply
    guess = play(environments, "dance", games[2].last_reply, seed=0)
    assert (guess.score, guess.truncated, guess.metrics["malformed"]) == (0, False, 1)


@pytest.mark.parametrize("name", ["calculator", "search", "vault"])
def test_the_examples_can_be_won(name, monkeypatch):
    monkeypatch.chdir(tiny.ROOT)
    config = load_config(f"configs/{name}.yaml", ["environment.max_context_tokens=4096"])
    environments = EnvFactory(config.environment, encoder_of(HERMES), {}, config.rollout.max_new_tokens)
    sets = DataSets(config.data, 0)
    for row in (*sets.train[:3], *next(iter(sets.eval.values()))[:3]):
        if name == "calculator":
            assert calculator(re.search(r"is (.*)\?", row.prompt)[1]) == row.columns["answer"]
        elif name == "search":
            island = re.search(r"of (\w+)", row.prompt)[1]
            (found,) = observed(play(environments, f"<search>{island}</search>", row=row))
            assert row.columns["answer"][0] in found
        else:
            assert follow_the_notes(environments, 0, row).score == 1
