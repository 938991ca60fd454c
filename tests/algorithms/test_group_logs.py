"""Which completions are kept for the report, and how they are cut down."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from jaxrl.algorithms.group_logs import group_records
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.data.scores import Scores
from jaxrl.weights.saved_model import SavedModel
from tests.reporting.hostile import config_with

EURO, STRAY, A, B = [0, 1, 2], 3, 4, 5


@pytest.fixture(scope="module")
def encoder(tiny_model, tmp_path_factory):
    """It spells what it has no word for in bytes, as SentencePiece's models do."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("bytes") / "model")
    words = ["<0xE2>", "<0x82>", "<0xAC>", "<0xFF>", "a", "b"]
    tokenizer = Tokenizer(models.BPE({word: at for at, word in enumerate(words)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(folder / "tokenizer.json"))
    return PromptEncoder(SavedModel.open(folder), False)


def shown(encoder, groups, rewards, prompt="a"):
    """Each token's entropy is 1, and each advantage is its completion's reward."""
    completions, total, config = [ids for group in groups for ids in group], np.ravel(rewards), config_with()
    length = np.array(list(map(len, completions)))
    tokens = np.array([ids + [0] * (length.max() - len(ids)) for ids in completions])
    ones = np.ones(tokens.shape)
    batch = RolloutBatch(
        [[A]] * len(groups),
        tokens,
        length,
        rows=[Row(f"{prompt}{at}", {}, "") for at in range(len(groups))],
        entropy=ones,
        truncated=length > 99,
        scores=Scores(total, {"mine": total}),
        loss_mask=(np.arange(length.max()) < length[:, None]) & ~np.isnan(total)[:, None],
        advantages=ones * total[:, None],
    )
    return group_records(batch, 1, config, encoder)


def test_groups_that_teach_come_first_and_equal_completions_are_counted(encoder):
    groups = shown(encoder, [[[A], [B], [A], [A, B]]] * 3, [[0, 0, 0, 0], [0, 0, 0, 0], [-1, 2, -1, np.nan]])
    assert [group["prompt"] for group in groups] == [[("user", "a2")], [("user", "a0")]]
    assert [(it["pieces"][0][0], it["count"], it["reward"], it["advantage"]) for it in groups[0]["completions"]] == (
        [("b", 1, 2, 2), ("a", 1, None, 0), ("a", 2, -1, -1)]
    )


def test_a_large_group_keeps_its_best_its_worst_and_the_ends_of_its_texts(encoder):
    (group,) = shown(encoder, [[[A] * 5000 + [B] * 5000] * 64], [np.arange(64.0)], prompt="x" * 50_000)
    assert [it["advantage"] for it in group["completions"]] == [63, 54, 45, 36, 27, 18, 9, 0]
    assert (
        group["completions"][0]["pieces"] == [("a", 1)] * 256 + [("\n[9,488 more tokens]\n", None)] + [("b", 1)] * 256
    )
    assert len(json.dumps(group)) < 60_000


def test_a_character_of_several_tokens_is_whole_and_broken_ones_do_no_harm(encoder):
    (group,) = shown(encoder, [[[A, *EURO, B], [A, *EURO, STRAY, B, B], [A, *EURO[:2]]]], [[3.0, 2, 1]])
    whole, spoilt, cut = (it["pieces"] for it in group["completions"])
    assert whole == [("a", 1), ("€", 3), ("b", 1)]
    assert "".join(text for text, _ in spoilt).replace("\ufffd", "") == "a€bb"
    assert cut == [("a", 1), ("\ufffd", 2)]
