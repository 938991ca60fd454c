"""DPO and reward models against TRL's trainers, and trained reward models in transformers."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl.models.trainable import by_path, from_paths
from tests import tiny
from tests.recorded.record_losses import PAIRS, conversational, pair_trainer

pytestmark = [pytest.mark.parity, pytest.mark.usefixtures("job")]


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("{name: dpo, kl_coef: 0.3}", {"beta": 0.3}),
        ("{name: dpo, loss: ipo, kl_coef: 0.3}", {"beta": 0.3, "loss_type": ["ipo"]}),
        ("{name: reward_model, centering_coef: 0.05}", {"center_rewards_coefficient": 0.05}),
    ],
)
def test_the_loss_and_the_gradient_match_trl(job, tiny_model, algorithm, settings):
    from transformers import AutoModelForCausalLM

    is_dpo = "dpo" in algorithm
    rows = conversational(PAIRS, margins=not is_dpo)
    tiny.write_rows(job / "train.jsonl", rows)
    # After a step of plain SGD the model differs from its start, and the next step's move is its gradient.
    trainer = tiny.make_trainer(
        f"algorithm={algorithm}", "optimizer={name: sgd, learning_rate: 0.1, max_grad_norm: null}"
    )
    trainer.step()
    theirs, batch = pair_trainer("dpo" if is_dpo else "reward_model", tiny.export(trainer), rows, **settings)
    if is_dpo:
        theirs.ref_model.load_state_dict(AutoModelForCausalLM.from_pretrained(tiny_model, dtype="float32").state_dict())
    loss = theirs.compute_loss(theirs.model, batch)
    loss.backward()

    before = from_paths({path: np.array(leaf) for path, leaf in by_path(trainer.state.policy.params).items()})
    assert trainer.step().metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    moves = jax.tree.map(lambda old, new: (old - new) / 0.1, before, trainer.state.policy.params)
    ours = tiny.by_tensor_name(trainer.models.result_description, moves)
    gradient = {name: tensor.grad.numpy() for name, tensor in theirs.model.named_parameters()}
    assert ours.keys() == gradient.keys()
    for name, want in gradient.items():
        np.testing.assert_allclose(ours[name], want, atol=1e-5, rtol=1e-4, err_msg=name)


def scores_in_transformers(folder, rows):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    model, loading = AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    conversations = [row["prompt"] + row["chosen"] for row in conversational(rows)]
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(conversations, padding=True, return_tensors="pt")
    return model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, 0].tolist()


def check_trained_scores(job, *settings):
    tiny.write_rows(job / "train.jsonl", PAIRS)
    trainer = jaxrl.Trainer(
        jaxrl.load_config("job.yaml", ["algorithm.name=reward_model", "model.path=model", *settings])
    )
    trainer.train()
    ours = [score["reward"] for score in trainer.score_texts(PAIRS, [row["chosen"] for row in PAIRS])]
    assert np.ptp(ours) > 0.01
    assert scores_in_transformers("run/hf", PAIRS) == pytest.approx(ours, abs=1e-4)


@pytest.mark.parametrize(
    ("tokens", "settings"),
    [({"pad_token": "<end>"}, []), ({"pad_token": None}, ["lora.rank=4"])],
    ids=["the pad ends a turn", "no pad, adapters"],
)
def test_transformers_gives_a_padded_batch_the_same_scores(job, tokens, settings):
    model = tiny.write_model(job / "model", tie_word_embeddings=False, pad_token_id=7)
    tiny.edit_json(model / "tokenizer_config.json", **tokens)
    check_trained_scores(job, *settings)


@pytest.mark.long
@pytest.mark.parametrize("case", ["qwen3_moe", "qwen3_next", "qwen3_5_text", "gemma3_text", "olmo3"])
def test_other_families_give_the_same_scores(job, tiny_model, case):
    tiny.write_recorded(job / "model", case)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (job / "model" / name).write_bytes((tiny_model / name).read_bytes())
    check_trained_scores(job, "optimizer.learning_rate=1e-3", "run.steps=8")
