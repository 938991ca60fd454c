"""A trainer as a notebook uses it."""

import errno
import os
import re
from pathlib import Path

import datasets
import numpy as np
import pytest
import scipy.special
import transformers

import jaxrl
from jaxrl import train
from tests import tiny
from tests.api.outcome import outcome
from tests.envs import chat

PROMPTS = [row["prompt"] for row in tiny.ROWS[:4]]


def test_it_learns_from_a_plain_function_and_the_saved_model_generates_the_same(make):
    def vowels(completions):
        return tiny.share_of_vowels(completions)

    trainer = make(data=datasets.Dataset.from_list(tiny.ROWS), rewards=vowels, run={"steps": 25})
    before = tiny.share_of_vowels([it.text for it in trainer.generate(PROMPTS, group_size=4)])
    trainer.train()
    completions = trainer.generate(PROMPTS, group_size=4)
    assert np.mean(before) < 0.4 < 0.7 < np.mean(tiny.share_of_vowels([it.text for it in completions]))
    (curve,) = trainer.plot("reward/vowels").data
    assert curve.y == pytest.approx([line["reward/mean"] for line in trainer.history], rel=1e-5)

    model = jaxrl.RolloutModel(trainer.save("mine"))
    model.load_weights()
    again = model.generate(PROMPTS, group_size=4, max_new_tokens=8, temperature=0.7)
    assert [it.token_ids for it in again] == [it.token_ids for it in completions]


def test_steps_in_any_portions_equal_the_command(job, make):
    assert train.main(["--config", "job.yaml", "run.steps=5", "data.eval=eval.jsonl", "run.eval_every=3"]) == 0
    trainer = make(data={"train": tiny.ROWS, "eval": tiny.ROWS[:6]}, run={"steps": 3, "eval_every": 3})
    first = trainer.step()
    trainer.generate(PROMPTS, group_size=4)
    trainer.train(1)
    assert (trainer.steps_done, trainer.steps_left) == (2, 1)
    trainer.train(10)
    with pytest.raises(jaxrl.JaxrlError, match=r"taken all its 3 steps .* call extend"):
        trainer.step()
    trainer.extend(2)
    trainer.train()
    history, weights = outcome(trainer)
    assert history == tiny.read_metrics("run", timings=False)
    assert weights == tiny.bits(tiny.read_tensors("run/hf"))
    assert weights == tiny.bits(tiny.read_tensors(Path(trainer.config.run.dir, "hf")))
    assert first["reward/mean"] == history[1]["reward/mean"]
    for found in trainer.evaluate(), trainer.evaluate(tiny.ROWS[:6]):
        assert found["eval/accuracy"] == history[-1]["eval/accuracy"]


def test_callbacks_see_each_step_and_one_can_stop_the_run(job, make):
    seen, config = [], jaxrl.load_config("job.yaml")
    jaxrl.run_training(config, callbacks=[lambda it: np.int32(it.pop("step")) == 2, seen.append])
    assert [line["step"] for line in seen] == [line["step"] for line in tiny.read_metrics()] == [1, 2]

    trainer = jaxrl.Trainer(config)
    assert trainer.steps_done == 2
    trainer.train(
        callbacks=lambda _: seen.append((trainer.history[-1]["step"], len(trainer.generate(PROMPTS, group_size=4))))
    )
    assert seen[2:] == [(3, 16)]
    trainer.extend(1)
    with pytest.raises(jaxrl.JaxrlError, match="cannot also train it"):
        trainer.train(callbacks=lambda _: trainer.step())


def test_texts_are_scored_and_completed_in_the_form_of_the_data(make, tiny_model):
    rewards = [tiny.share_of_vowels, {"name": "exact_match", "weight": 2}, tiny.length]
    trainer = make(data={"train": tiny.ROWS, "input_template": "q {prompt}"}, rewards=rewards)
    scored = trainer.score_texts([{"prompt": "b", "answer": "a c"}, "c", "d"], ["a c", "e", ""])
    assert [it["reward"] for it in scored] == pytest.approx([0.5 + 2 + 0.03, 1 + 0.02, 0.01])
    assert scored[1]["rewards"] == {"share_of_vowels": 1, "exact_match": None, "length": 0.02}

    ids = [*tiny.prompt_ids("q b"), *map(tiny.WORDS.index, "ac"), tiny.END]
    expected = tiny.next_token_log_probs(tiny_model, ids)[-3:]
    np.testing.assert_allclose(trainer.log_probs(["b", "c d e"], ["a c", ""])[0], expected, atol=1e-4)
    first, *_ = trainer.generate(["b", "c", "d", "e"], group_size=4)
    assert first.token_ids == make().generate(["q b", "q c", "q d", "q e"], group_size=4)[0].token_ids


def double(number: int):
    """Doubles a number.

    Args:
        number: Any.
    """
    return 2 * number


def test_texts_follow_the_schemas_of_the_tools_as_in_training(make):
    folder = tiny.with_random_weights(chat.folder_of(chat.HERMES))
    trainer = make(model={"path": str(folder), "dtype": "float32"}, environment={"tools": [double]})
    tokenizer, question = transformers.AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "Hi"}]
    prompt = tokenizer.apply_chat_template(question, tools=[double], add_generation_prompt=True)["input_ids"]
    assert "Doubles a number." in tokenizer.decode(prompt)

    def expected(ids):
        logits = jaxrl.forward(*jaxrl.load(folder), [prompt + ids])[0, len(prompt) - 1 : -1]
        return scipy.special.log_softmax(logits, axis=1)[range(len(ids)), ids]

    (completion,) = trainer.generate(["Hi"], temperature=1)
    np.testing.assert_allclose(completion.log_probs, expected(completion.token_ids), atol=1e-4)
    ids = tokenizer(f"ok{chat.END}")["input_ids"]
    np.testing.assert_allclose(trainer.log_probs(["Hi"], ["ok"])[0], expected(ids), atol=1e-4)


@pytest.mark.parametrize("call", ["flush", "rename"])
def test_a_save_that_fails_at_the_last_leaves_the_old_model(make, monkeypatch, call):
    def fsync(descriptor):
        # The record is the last thing that is written.
        if any(Path().glob(".*/.jaxrl-saved.json")):
            raise OSError(errno.ENOSPC, "No space left on device")

    def rename(source, target):
        if Path(target).name == "mine" and not failed:
            failed.append(source)
            raise OSError(errno.ENOSPC, "No space left on device")
        return Path(source).replace(target)

    trainer, failed = make(), []
    before = tiny.bits(tiny.read_tensors(trainer.save("mine")))
    trainer.step()
    with monkeypatch.context() as patch:
        patch.setattr(os, *(("fsync", fsync) if call == "flush" else ("rename", rename)))
        with pytest.raises(jaxrl.JaxrlError, match="No space left"):
            trainer.save("mine")
    assert tiny.bits(tiny.read_tensors("mine")) == before
    assert tiny.bits(tiny.read_tensors(trainer.save("mine"))) != before
    assert sorted(path.name for path in Path().iterdir()) == ["mine", "runs"]


def test_saving_again_replaces_only_what_was_saved(make, tiny_model):
    trainer = make(lora={"rank": 2})
    before = tiny.bits(tiny.read_tensors(trainer.save("mine")))
    trainer.step()
    assert tiny.bits(tiny.read_tensors(trainer.save("mine"))) != before
    assert Path("mine/adapter/adapter_config.json").exists()
    assert not (make().save("mine") / "adapter").exists()
    Path("mine/README.md").write_text("My card")
    for folder, message in ("mine", "holds README.md"), (".", "is not empty"), (tiny_model, "starts from"):
        with pytest.raises(jaxrl.JaxrlError, match=message):
            trainer.save(folder)
    assert Path("mine/README.md").exists()


def test_a_loop_of_single_steps_is_warned_once(make, caplog):
    trainer = make(rewards=tiny.nothing, run={"steps": 7})
    while trainer.steps_left:
        trainer.step()
    assert caplog.text.count("all rewards tie") == 1


def test_a_wrong_call_says_what_is_wrong(make):
    trainer = make()
    for call, message in [
        (lambda: jaxrl.Trainer(trainer.config, run={"steps": 2}), "A Config is final, so run cannot apply"),
        (lambda: jaxrl.run_training("job.yaml"), "what jaxrl.load_config returns"),
        (lambda: make(reward=tiny.length), "reward is not a config key. Did you mean rewards?"),
        (lambda: make(memory={"stages": ["weaver_grpo"]}), "Use jaxrl.run_training"),
        (lambda: make(algorithm="sft").sample(), "sft, which samples nothing"),
        (lambda: trainer.train(0), "steps is 0"),
        (lambda: trainer.extend("2 epochs"), "steps is '2 epochs'"),
        (lambda: trainer.train(callbacks=[3]), "callbacks is [3]"),
        (lambda: trainer.evaluate(), "nothing to evaluate on"),
        (lambda: trainer.plot(), "the history is empty"),
        (lambda: trainer.generate("a b"), "prompts is 'a b'; it should be a list"),
        (lambda: trainer.generate([]), "prompts has no rows"),
        (lambda: trainer.generate([{"text": "a"}]), "prompts, row 1 has no column 'prompt'"),
        (lambda: trainer.generate(["a"], max_tokens=3), "Did you mean max_new_tokens?"),
        (lambda: trainer.score_texts(["a", "b"], ["a"]), "a text for each of the 2 prompts"),
        (lambda: trainer.sample(["a"]), "a step takes rollout.prompts, which is 4"),
        (lambda: trainer.sample(["a", "b", "c " * 2000, "d"]), "prompts, row 3 is longer than data.max_prompt_tokens"),
    ]:
        with pytest.raises(jaxrl.JaxrlError, match=re.escape(message)):
            call()
    assert not Path("runs").exists()
