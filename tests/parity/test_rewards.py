"""Reward models against transformers, and TRL's reward functions against themselves."""

import json
import shutil

import numpy as np
import pytest

from jaxrl.config.loading import load_config
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.weights.saved_model import SavedModel
from jaxrl.workers.reward_models.scoring import open_reward_manager
from tests.recorded import record
from tests.rewards.scoring import make_reward_manager, scores_of

pytestmark = pytest.mark.parity
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [{"role": "user", "content": "What is 1/3 of 1?"}]
TEXTS = [r"<think>Hm.</think> \boxed{\frac{1}{3}}", "It is \\boxed{2}, é 🙂.\n\nSo so so so so so", ""]


@pytest.mark.parametrize(("case", "pad"), [("llama_biases", 0), ("qwen2_window", 198), ("qwen3_moe", 2)])
def test_a_reward_model_matches_transformers(tmp_path, case, pad):
    import torch
    from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

    policy, tokenizer = SavedModel.open(SMOLLM2, weights=False), AutoTokenizer.from_pretrained(SMOLLM2)
    own = {"vocab_size": len(tokenizer), "num_labels": 1, "pad_token_id": pad, "initializer_range": 0.15}
    (tmp_path / "config.json").write_text(json.dumps(record.SIZE | record.CONFIGS[case] | own))
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(AutoConfig.from_pretrained(tmp_path)).eval()
    model.save_pretrained(tmp_path)
    for file in policy.folder.glob("tokenizer*"):
        shutil.copy(file, tmp_path)

    config = load_config(
        model={"path": SMOLLM2, "dtype": "float32"},
        rewards=[{"name": "reward_model", "path": str(tmp_path), "per_token": True}],
        rollout={"prompts": 1, "group_size": 3, "max_new_tokens": 32},
        shaping={"dense_rewards": True},
    )
    reward_manager = open_reward_manager(config, PromptEncoder(policy, None), make_mesh(MeshConfig()), {})
    reward_manager.load(0)
    texts = [TEXTS[0], "It is a third,\nI think", ""]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    ids = [[*tokenizer.encode(text), tokenizer.eos_token_id] for text in texts]
    scores = scores_of(reward_manager, [Row(CHAT, {}, "")] * 3, texts, ids)
    start = len(tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"])
    for text, own_ids, total, dense in zip(texts, ids, scores.total, scores.dense, strict=True):
        whole = tokenizer.apply_chat_template([*CHAT, {"role": "assistant", "content": text}], return_tensors="pt")
        with torch.no_grad():
            want, heads = model(**whole).logits.item(), model.score(model.model(**whole).last_hidden_state)[0, :, 0]
        assert total == pytest.approx(want, abs=1e-4)
        np.testing.assert_allclose(dense[: len(own_ids)], heads[start - 1 :][: len(own_ids)], atol=1e-4)


def test_every_function_of_trl_rewards_runs_unchanged(tmp_path):
    from trl import rewards

    made = {
        "get_cosine_scaled_reward": "(max_len=8)",
        "get_repetition_penalty_reward": "(ngram_size=2)",
        "get_soft_overlong_punishment": "(max_completion_len=6, soft_punish_cache=4)",
    }
    names = [name for name in dir(rewards) if name.startswith("get_") or name.endswith("_reward")]
    source = "from trl import rewards\n" + "".join(f"{name} = rewards.{name}{made.get(name, '')}\n" for name in names)
    (tmp_path / "mine.py").write_text(source)
    exec(source, functions := {})
    reward_manager = make_reward_manager(
        *(f"{tmp_path}/mine.py:{name}" if name in made else f"trl.rewards:{name}" for name in names)
    )
    rows, ids = [Row(CHAT, {"solution": r"$\frac{1}{3}$"}, "")] * 3, [[1, 2, 3], [4, 4, 4, 4, 4], [2]]
    reward_manager.check(rows)
    parts = scores_of(reward_manager, rows, TEXTS, ids).parts
    completions = [[{"role": "assistant", "content": text}] for text in TEXTS]
    assert len(parts) == 6
    for name, part in parts.items():
        want = functions[name](completions=completions, completion_ids=ids, solution=[r"$\frac{1}{3}$"] * 3)
        assert part.tolist() == want
        assert len(set(want)) > 1
