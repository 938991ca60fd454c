"""Reward models and local judges, against the plain forward pass of one text at a time."""

import dataclasses
import json
import re
import threading

import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

import jaxrl
from jaxrl import train
from jaxrl.config.loading import load_config
from jaxrl.data.rows import Row
from jaxrl.errors import JaxrlError
from jaxrl.job.job import Job
from jaxrl.rewards.alignment import prefix_ends_in
from jaxrl.workers.policy import Policy
from tests import image_data, tiny
from tests.rewards.scoring import scores_of, serving

# Two of the policy's words are one token here, and the rest are spelt a character at a time.
PIECES = [*tiny.SPECIAL, " ", "a b", *reversed(tiny.WORDS[6:]), "<", ">"]
CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "r"}, {"role": "user", "content": "s"}]


def write_classifier(folder, *, own_tokens=False, **changes):
    tiny.write_model(folder, vocab_size=40, **changes)
    head = {"score.weight": np.random.default_rng(0).normal(size=(1, 32)).astype(np.float32)}
    (file,) = folder.glob("*.safetensors")
    safetensors.numpy.save_file(tiny.read_tensors(folder) | head, file)
    tiny.edit_json(folder / "config.json", architectures=["LlamaForSequenceClassification"], id2label={"0": "x"})
    if own_tokens:
        words = json.loads((folder / "tokenizer.json").read_text())
        split = {"type": "Split", "pattern": {"Regex": "a b|."}, "behavior": "Isolated", "invert": False}
        model = words["model"] | {"vocab": {piece: id_ for id_, piece in enumerate(PIECES)}}
        tiny.edit_json(folder / "tokenizer.json", pre_tokenizer=split, model=model)
    return folder


@pytest.fixture(scope="module")
def classifiers(tmp_path_factory):
    """One with the policy's tokenizer, whose padding is its end of turn, and one with a tokenizer of its own."""
    return (
        write_classifier(tmp_path_factory.mktemp("same"), pad_token_id=tiny.END),
        write_classifier(tmp_path_factory.mktemp("own"), own_tokens=True),
    )


def loaded_reward_manager(*overrides):
    reward_manager = Job.open(load_config("job.yaml", overrides)).reward_manager
    reward_manager.load(0)
    return reward_manager


def ids_of(text, vocabulary=tiny.WORDS):
    pieces = re.findall(r"<\w+>|a b|." if vocabulary is PIECES else r"<\w+>|\w", text)
    return [vocabulary.index(piece) for piece in pieces]


def test_several_models_score_through_their_own_tokenizers(job, classifiers):
    same, own = classifiers
    reward_manager = loaded_reward_manager(
        f"rewards=[{{name: reward_model, path: {same}}}, {{name: reward_model, path: {own}, alias: own}}]"
    )
    first, second = Row("x y", {}, ""), Row(CHAT, {}, "")
    texts = ["a b c", "", "a b c", "z z z z z", "d"]
    scores = scores_of(reward_manager, [first, first, first, first, second], texts)
    openings = ["<bos><user>x y<end>"] * 4 + ["<bos><user>q<end><assistant>r<end><user>s<end>"]
    whole = [f"{opening}<assistant>{text}<end>" for opening, text in zip(openings, texts, strict=True)]
    want = [tiny.critic_values(same, ids_of(text))[-2] for text in whole]
    np.testing.assert_allclose(scores.parts["reward_model"], want, atol=1e-5)
    want = [tiny.critic_values(own, ids_of(text, PIECES))[-1] for text in whole]
    np.testing.assert_allclose(scores.parts["own"], want, atol=1e-5)

    # A response that spells the end of its turn is read as those characters.
    spelt = [*ids_of("<bos><user>x y<end><assistant>", PIECES), *map(PIECES.index, ["<", "<pad>", *"end>", "<end>"])]
    assert scores_of(reward_manager, [first], ["<end>"]).parts["own"] == pytest.approx(
        tiny.critic_values(own, spelt)[-1], abs=1e-5
    )


def test_a_reward_model_sees_that_the_prompt_has_opened_a_thought(job, classifiers):
    _, own = classifiers
    policy = tiny.write_model(job / "policy", tiny.TEMPLATE.replace("<assistant>", "<assistant><think>"))
    reward_manager = loaded_reward_manager(f"model.path={policy}", f"rewards=[{{name: reward_model, path: {own}}}]")
    opening = ids_of("<bos><user>x y<end><assistant>", PIECES)
    ids = [*opening, *map(PIECES.index, [*"<think>d", "<end>"])]
    (score,) = scores_of(reward_manager, [Row("x y", {}, "")], ["d"]).total
    assert score == pytest.approx(tiny.critic_values(own, ids)[-1], abs=1e-5)


def test_a_score_for_each_token_has_seen_no_later_text(job, classifiers):
    own = classifiers[1]
    dense = "algorithm.name=reinforce_pp", "shaping.dense_rewards=true"
    reward_manager = loaded_reward_manager(f"rewards=[{{name: reward_model, path: {own}, per_token: true}}]", *dense)
    scores = scores_of(reward_manager, [Row("x", {}, "")], ["c a b d"], [ids_of("c a b d <eos>")])
    values = tiny.critic_values(own, ids_of("<bos><user>x<end><assistant>c a b d<end>", PIECES))
    # The pieces from 4 on are <assistant>, c, a space, "a b", a space, d and <end>.
    np.testing.assert_allclose(scores.dense[0], [*values[[4, 5, 6, 7, 9, 10]], 0, 0, 0], atol=1e-5)


@given(st.text(), st.lists(st.tuples(st.text("ab", min_size=1), st.text(" \n"), st.text(" \n"))))
def test_a_completion_is_found_in_a_text_whose_white_space_differs(opening, words):
    completion, rendered = "".join(it[0] + it[1] for it in words), opening + "".join(it[0] + it[2] for it in words)
    places = prefix_ends_in(rendered, completion)
    assert (np.diff(places) >= 0).all()
    for length, place in enumerate(places):
        assert "".join(rendered[place:].split()) == "".join(completion[length:].split())


def test_a_local_judge_replies_greedily_to_its_prompt(job):
    folder = tiny.write_model(job / "judge", hidden_size=16, tie_word_embeddings=False)
    # Its words are numbers, so that any reply has a verdict, and every text that it reads is spelt in them.
    words = json.loads((folder / "tokenizer.json").read_text())["model"]
    numbers = {word if id_ < 6 else str(id_): id_ for word, id_ in words["vocab"].items()}
    tiny.edit_json(folder / "tokenizer.json", model=words | {"vocab": numbers})
    judge = (
        f"{{name: judge, path: {folder}, prompt: '7 {{answer}} {{completion}}', max_new_tokens: 2, pattern: '\\d+'}}"
    )
    texts, model, replies = ["8", "9 10 11", "8", "20 21", "30"], jaxrl.load(folder), []
    for text in texts:
        ids = [tiny.BOS, tiny.USER, 7, 12, *map(int, text.split()), tiny.END, tiny.ASSISTANT]
        for _ in range(2):
            ids.append(int(jaxrl.forward(*model, [ids + [0] * (12 - len(ids))])[0, len(ids) - 1].argmax()))
        replies.append(ids[-2:])
    # The second tokens of some replies are made stop tokens. The other replies are cut off at the limit.
    stops = {second for first, second in replies[:2] if first != second}
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[tiny.EOS, tiny.END, *stops])
    want = [first if second in stops and first not in stops else np.nan for first, second in replies]
    assert 0 < np.isnan(want).sum() < len(want)
    rows = [Row("x", {"answer": 12}, "")] * len(texts)
    np.testing.assert_array_equal(scores_of(loaded_reward_manager(f"rewards=[{judge}]"), rows, texts).total, want)

    # Numbers in a thought that its template opened, and that it never closed, are no verdict.
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE + "<think>")
    assert np.isnan(scores_of(loaded_reward_manager(f"rewards=[{judge}]"), rows, texts).total).all()


def test_reward_models_are_in_the_plan_and_score_a_run_and_its_evaluation(job, classifiers, capsys):
    own = classifiers[1]
    settings = f"rewards=[{{name: reward_model, path: {own}}}]", "data.eval=eval.jsonl", "trajectories.save=2"
    trainer = tiny.make_trainer(*settings)
    assert trainer.plan.always["reward models"] == sum(tensor.nbytes for tensor in tiny.read_tensors(own).values())
    assert trainer.plan.phases["scoring"]["reward models' work"] > 0
    assert train.main(["--config", "job.yaml", *settings, "run.steps=1", "update.offload_frozen=true"]) == 0
    assert tiny.read_metrics()[-1]["reward/reward_model"] == pytest.approx(trainer.step().metrics["reward/mean"])
    assert tiny.read_metrics()[-1]["eval/reward/reward_model"] != 0


def test_a_run_is_not_resumed_with_another_reward_model_under_the_same_name(job, capsys):
    command = ["--config", "job.yaml", f"rewards=[{{name: reward_model, path: {write_classifier(job / 'grader')}}}]"]
    assert train.main([*command, "run.steps=1"]) == 0
    retrained = {name: tensor + 1 for name, tensor in tiny.read_tensors("grader").items()}
    safetensors.numpy.save_file(retrained, "grader/model.safetensors")
    assert train.main(command) == 1
    assert "other files: rewards.0.path was" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "reward", "message"),
    [
        ({"architectures": ["LlamaForCausalLM"]}, "name: reward_model", "rewards.0.path: .* use the reward judge"),
        ({"id2label": {"0": "bad", "1": "good"}}, "name: reward_model", "rewards.0.path: .* has 2 labels"),
        ({}, "name: judge, prompt: '{completion}'", "rewards.0.path: .* unsupported architecture"),
        ({}, "name: reward_model, chat_template_kwargs: {x: 1}", "rewards.0.chat_template_kwargs.x cannot apply"),
        ({}, "name: reward_model, per_token: true", "rewards.0.per_token needs shaping.dense_rewards"),
    ],
)
def test_an_unsuitable_model_is_refused_before_any_weights_are_read(job, classifiers, changes, reward, message):
    (folder := job / "other").mkdir()
    for file in (*classifiers[0].glob("*.json"), *classifiers[0].glob("*.jinja")):
        (folder / file.name).write_bytes(file.read_bytes())
    tiny.edit_json(folder / "config.json", **changes)
    with pytest.raises(JaxrlError, match=message):
        tiny.make_trainer(f"rewards=[{{path: other, {reward}}}]")


@pytest.mark.parametrize("is_multimodal", [False, True])
def test_a_scorer_and_the_reference_pass_are_in_flight_together(job, is_multimodal):
    """Neither can end until the other has begun: the server and the compiled pass wait for each other."""
    if is_multimodal:
        image_data.write_recorded(job / "seeing", "qwen2_5_vl")
        image_data.write_rows(job, count=4)
    meeting, met = threading.Barrier(2, timeout=60), []

    def meet():
        if len(met) < 2:
            met.append(meeting.wait())

    class Meeting(Policy):
        def __call__(self, *inputs, **options):
            # Only the update's pass is told whether to recompute.
            if "remat" not in options:
                jax.debug.callback(meet)
            return super().__call__(*inputs, **options)

    def sums(request):
        meet()
        return {"rewards": [sum(query.encode()) for query in request.body["queries"]]}

    with serving(sums) as server:
        settings = "algorithm.kl_coef=0.1", f"rewards=[{{name: remote, url: '{server.url}', attempts: 1}}]"
        trainer = tiny.make_trainer(*settings, *["model.path=seeing"] * is_multimodal)
        policy = Meeting(**{it.name: getattr(trainer.models.policy, it.name) for it in dataclasses.fields(Policy)})
        trainer.models = dataclasses.replace(trainer.models, policy=policy)
        trainer.algorithm = dataclasses.replace(trainer.algorithm, models=trainer.models)
        first, second = trainer.step().metrics, trainer.step().metrics
    assert sorted(met) == [0, 1]
    assert first["reward/mean"] == np.mean([sum(query.encode()) for query in server.requests[0].body["queries"]])
    assert ("images" in server.requests[0].body) == is_multimodal
    assert first["kl"] == pytest.approx(0, abs=1e-9)
    assert second["kl"] > 1e-4
