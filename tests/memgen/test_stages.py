"""A memory's stages, through the command lines and the public functions."""

import itertools
import json
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
import yaml

import jaxrl
from jaxrl import evaluate, generate, train
from jaxrl.checkpoint.resume import resume_keys
from jaxrl.config.loading import dump_config
from jaxrl.config.presets import PRESETS
from jaxrl.data.datasets import DataSets
from jaxrl.data.sft import SFTExample
from jaxrl.errors import ConfigError, DataError, FolderError, ModelError, RewardError
from jaxrl.job.job import Job, open_evaluation
from jaxrl.memgen.algorithms import make_memory_algorithm, sft_episodes, sparsity_penalty
from jaxrl.memgen.model_set import MemoryModelSet
from jaxrl.memgen.run import _open
from jaxrl.memgen.saved import SavedMemory
from jaxrl.memgen.stages import stages_of
from jaxrl.training.loop import TrainLoop
from jaxrl.training.run_folder import RunFolder
from jaxrl.workers.runner import ModelRunner
from tests import image_data, tiny
from tests.envs.test_training import Echo
from tests.memgen.test_invariants import woven
from tests.reporting.hostile import data_of

Z = tiny.WORDS.index("z")
FAILS_AT = []


def is_wanted(completion_ids, wanted, trainer_state):
    if trainer_state.global_step in FAILS_AT and len(completion_ids) == 64:
        raise RuntimeError("the grader is down")
    return [ids[0] == it for ids, it in zip(completion_ids, wanted, strict=True)]


@pytest.fixture(scope="module")
def task(tiny_model, tmp_path_factory):
    """The weaver learns to say z. That is right where a prompt ends in a, and elsewhere the bare reasoner is."""
    folder = tmp_path_factory.mktemp("task")
    texts = [f"{one} {two} {last}" for one, two in itertools.product("cdefgh", repeat=2) for last in "ab"]
    bare = np.asarray(jaxrl.forward(*jaxrl.load(tiny_model), list(map(tiny.prompt_ids, texts))))[:, -1].argmax(1)
    assert Z not in bare
    rows = [
        {"prompt": text, "completion": "z", "answer": "?", "wanted": Z if text[-1] == "a" else int(own)}
        for text, own in zip(texts, bare, strict=True)
    ]
    sources = {"train": rows[12:], "eval": rows[:12]}
    stages = {
        "weaver_sft": {"optimizer": {"learning_rate": 0.02}, "run": {"steps": 12, "eval_every": 6}},
        "weaver_grpo": {"optimizer": {"learning_rate": 1e-4}, "run": {"steps": 2}, "algorithm": {"kl_coef": 0.01}},
        "trigger_grpo": {"optimizer": {"learning_rate": 0.03}, "run": {"steps": 40, "eval_every": 10}},
    }
    config = {
        "model": {"path": str(tiny_model), "dtype": "float32"},
        "data": {use: str(tiny.write_rows(folder / f"{use}.jsonl", it)) for use, it in sources.items()},
        "rewards": ["tests.memgen.test_stages:is_wanted"],
        "rollout": {"prompts": 8, "group_size": 8, "max_new_tokens": 1},
        "memory": {"prompt_latents": 2, "max_insertions": 0, "gate_prompt": True, "rank": 4, "alpha": 8},
        "run": {"dir": str(folder / "run"), "save_every": 10},
    }
    config["memory"] |= {"validation": 0.2, "sparsity": 0.05, "stages": stages}
    (folder / "job.yaml").write_text(yaml.safe_dump(config))
    return folder


@pytest.fixture(scope="module")
def run(task):
    assert train.main(["--config", str(task / "job.yaml")]) == 0
    return task / "run"


def accuracy(task, output, *overrides):
    assert evaluate.main(["--config", str(task / "job.yaml"), "--output", str(output), *overrides]) == 0
    return json.loads((output / "results.json").read_text())["metrics"]["eval/accuracy"]


def trainer_of(task, name, *overrides, start=None):
    config = jaxrl.load_config(task / "job.yaml", [f"run.dir={task / 'unused'}", *overrides])
    (stage,) = (stage for stage in stages_of(config, None) if stage.name == name)
    job = Job.open(stage.config)
    if name == "trigger_grpo":
        start = start or SavedMemory.find(task / "run/checkpoints/weaver_sft/best")
    models = MemoryModelSet.of(job.config, job.device, job.encoder, start, stage.trains)
    return TrainLoop(make_memory_algorithm(job, models), RunFolder(job.config))


def test_the_report_has_every_stage_and_the_completions_of_those_that_sample(run):
    data = data_of(run)
    assert data["charts"][0]["stages"] == [["weaver_sft", 0], ["weaver_grpo", 12], ["trigger_grpo", 14]]
    assert (data["groups"][0]["step"], data["groups"][-1]["step"]) == (13, 54)
    assert any(it["advantage"] for group in data["groups"] if group["step"] > 14 for it in group["completions"])


@pytest.mark.long
def test_a_trained_trigger_beats_always_and_never(task, run, tmp_path):
    modes = ("always", "never", "learned")
    always, never, learned = (accuracy(task, tmp_path, f"model.path={run}", f"memory.mode={it}") for it in modes)
    assert (always, never) == (0.5, 0.5)
    assert learned > 0.9


def test_one_log_goes_from_the_bare_reasoner_to_the_saved_memory(task, run, tmp_path):
    lines = tiny.read_metrics(run)
    assert [line["step"] for line in lines] == list(range(55))
    assert [line["stage"] for line in lines] == ["weaver_sft"] * 13 + ["weaver_grpo"] * 2 + ["trigger_grpo"] * 40
    assert "eval/episode/insertions" not in lines[0]
    assert lines[0]["eval/accuracy"] == accuracy(task, tmp_path)
    assert lines[-1]["eval/accuracy"] == accuracy(task, tmp_path, f"model.path={run / 'memory'}")
    assert not (run / "hf").exists()
    *answers, summary = map(json.loads, (run / "evaluate/answer.json").read_text().splitlines())
    assert (run / "evaluate/answer.json").read_text() == (tmp_path / "answer.json").read_text()
    assert (answers[0]["prompt"], answers[0]["solution"], answers[0]["completion"]) == ("c c a", "?", "z")
    assert summary["summary_metrics"] == {
        "accuracy": lines[-1]["eval/accuracy"],
        "insertions": lines[-1]["eval/episode/insertions"],
    }


@pytest.mark.long
def test_a_finished_run_is_scored_on_a_new_set_as_the_command_scores_it(task, run, tmp_path, capsys):
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=True)
    rows = [{"prompt": f"c {word} a", "answer": "?", "wanted": Z if word < "e" else 0} for word in "cdef"]
    other = f"data.eval={tiny.write_rows(tmp_path / 'other.jsonl', rows)}"
    assert train.main(["--config", str(task / "job.yaml"), f"run.dir={copy}", other]) == 0
    assert "Accuracy is 0.500. Before step 54" in capsys.readouterr().out
    assert (copy / "memory/memory.safetensors").read_bytes() == (run / "memory/memory.safetensors").read_bytes()
    assert evaluate.main([str(copy)]) == 0
    assert json.loads((copy / "evaluate/results.json").read_text())["metrics"]["eval/accuracy"] == 0.5


def test_a_stage_that_only_does_harm_keeps_what_it_started_from(task, run, tmp_path):
    stages = "memory.stages={weaver_sft: {optimizer: {learning_rate: 30}, run: {steps: 2}}, weaver_grpo: false}"
    settings = [stages, "memory.stages.trigger_grpo=false", "memory.sparsity=0", f"run.dir={tmp_path}"]
    start = run / "checkpoints/weaver_sft/best"
    # Attempts with other settings, which stopped before their first checkpoints.
    shutil.copy(run / "jaxrl.json", tmp_path)
    for folder in ("weaver_sft/0", "weaver_grpo/0"):
        shutil.copytree(run / "checkpoints/trigger_grpo/best", tmp_path / "checkpoints" / folder)
    result = jaxrl.run_training(jaxrl.load_config(task / "job.yaml", [*settings, f"model.path={start}"]))
    assert tiny.read_metrics(tmp_path)[-1]["validation/best_step"] == 0
    kept, before, last = (SavedMemory.find(it).tensors for it in (result, start, tmp_path / "checkpoints/weaver_sft/2"))
    assert tiny.bits(kept) == tiny.bits(before) != tiny.bits(last)
    with pytest.raises(FolderError, match=f"model.path was '{start.resolve()}'"):
        jaxrl.run_training(jaxrl.load_config(task / "job.yaml", [*settings, f"model.path={tmp_path}"]))


def test_a_callback_sees_the_steps_of_all_stages_and_can_end_the_run_between_two(task, run, tmp_path):
    config, seen = jaxrl.load_config(task / "job.yaml", [f"run.dir={tmp_path}"]), []
    for last, stage in (12, "weaver_sft"), (13, "weaver_grpo"):
        result = jaxrl.run_training(config, callbacks=[seen.append, lambda line, last=last: line["step"] == last])
        assert tiny.read_metrics(tmp_path, timings=False) == tiny.read_metrics(run, timings=False)[: last + 1]
        best = SavedMemory.find(tmp_path / "checkpoints" / stage / "best")
        assert tiny.bits(SavedMemory.find(result).tensors) == tiny.bits(best.tensors)
    assert [(it["step"], it["stage"]) for it in seen] == [
        (it["step"], it["stage"]) for it in tiny.read_metrics(run)[1:14]
    ]


def test_a_run_that_stops_in_each_stage_resumes_to_the_same_bits(task, run, tmp_path, monkeypatch):
    config, step, steps = (
        jaxrl.load_config(task / "job.yaml", [f"run.dir={tmp_path}"]),
        TrainLoop.step,
        itertools.count(),
    )

    def stopped_at_times(*arguments):
        if next(steps) in (7, 14):
            signal.raise_signal(signal.SIGTERM)
        return step(*arguments)

    monkeypatch.setattr(TrainLoop, "step", stopped_at_times)
    for saved in ("weaver_sft/7", "weaver_grpo/1"):
        with pytest.raises(KeyboardInterrupt):
            jaxrl.run_training(config)
        assert (tmp_path / "checkpoints" / saved).exists()
    FAILS_AT.append(23)
    try:
        with pytest.raises(RewardError, match="the grader is down"):
            jaxrl.run_training(config)
    finally:
        FAILS_AT.clear()
    shutil.rmtree(tmp_path / "checkpoints/trigger_grpo/23")
    with pytest.raises(ModelError, match="has not finished its memory"):
        jaxrl.load(tmp_path)
    assert tiny.bits(SavedMemory.find(jaxrl.run_training(config)).tensors) == tiny.bits(SavedMemory.find(run).tensors)
    assert tiny.read_metrics(tmp_path, timings=False) == tiny.read_metrics(run, timings=False)
    with pytest.raises(FolderError, match="holds the stage trigger_grpo"):
        jaxrl.run_training(jaxrl.load_config(tmp_path / "config.yaml", ["memory.stages.weaver_sft.run.steps=13"]))


def test_a_memory_whose_checkpoints_were_removed_is_not_overwritten(run, tmp_path):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(FolderError, match="no checkpoint to resume"):
        jaxrl.run_training(jaxrl.load_config(run / "config.yaml", [f"run.dir={tmp_path}"]))


def test_an_extended_stage_makes_up_for_a_last_evaluation_that_failed(run, tmp_path, monkeypatch):
    def fail(*_):
        raise RewardError("the grader is down")

    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    config = jaxrl.load_config(run / "config.yaml", [f"run.dir={tmp_path}", "memory.stages.trigger_grpo.run.steps=41"])
    with monkeypatch.context() as patch:
        patch.setattr("jaxrl.memgen.run.evaluate_memory", fail)
        with pytest.raises(RewardError):
            jaxrl.run_training(config)
    jaxrl.run_training(config)
    assert [line["step"] for line in tiny.read_metrics(tmp_path) if "eval/accuracy" in line][-2:] == [54, 55]


def test_generate_and_the_python_api_load_a_memory(run, capsys):
    assert "mode never" in repr(jaxrl.Memory(run, mode="never"))
    inserted, skipped = jaxrl.Memory(run).generate(["c d a", "c d b"], temperature=0, max_new_tokens=1)
    assert (inserted.text, inserted.insertions, skipped.insertions) == ("z", (0,), ())
    assert generate.main([str(run), "c d a", "--max-new-tokens", "1"]) == 0
    assert capsys.readouterr().out.strip() == "z"
    with pytest.raises(ModelError, match="holds a latent memory"):
        jaxrl.load(run)


def test_a_memory_with_a_tensor_missing_is_refused(run, tmp_path):
    saved = SavedMemory.find(run)
    del saved.tensors["weaver/project_in/bias"]
    saved.write(tmp_path)
    with pytest.raises(ModelError, match=r"weaver/project_in/bias should be \(32,\), but is missing"):
        jaxrl.Memory(tmp_path)


@pytest.mark.parametrize("name", ["weaver_sft", "weaver_grpo", "trigger_grpo"])
def test_a_step_changes_only_its_own_part(task, run, name):
    trainer = trainer_of(task, name, "rewards=[tests.tiny:share_of_vowels]" if name == "weaver_grpo" else "run.seed=0")
    before = jax.tree.map(np.array, trainer.state.policy.weights)
    trainer.step()
    after = trainer.state.policy.weights
    assert list(after.trained) == [name.split("_")[0]]
    assert (tiny.flat(after.trained) != tiny.flat(before.trained)).any()
    assert tiny.flat(after.frozen).tobytes() == tiny.flat(before.frozen).tobytes()


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(["rewards=[tests.tiny:nothing]", "memory.sparsity=0"], id="equal rewards"),
        pytest.param(["memory={gate_prompt: false, max_insertions: 1, inference_latents: 1}"], id="no decisions"),
    ],
)
def test_what_teaches_nothing_gives_no_gradient(task, run, settings):
    weaver = trainer_of(task, "weaver_sft", *settings)
    start = weaver.models.as_saved(weaver.state.policy.result)
    metrics = trainer_of(task, "trigger_grpo", *settings, start=start).step().metrics
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)


def test_the_sparsity_penalty_follows_the_better_half_of_a_group():
    scores = np.array([[1, 1, 0, 0], [0, np.nan, 2, 1]])
    insertions, decisions = np.array([[1, 0, 4, 2], [1, 1, 3, 1]]), np.array([[4, 0, 4, 2], [1, 1, 3, 2]])
    want = [[7 / 8, 0, 3.5, 7 / 4], [1 / 4, 1 / 4, 3 / 4, 1 / 4]]
    np.testing.assert_allclose(sparsity_penalty(scores, insertions, decisions), want)


def test_each_chosen_turn_of_a_conversation_is_learnt_after_its_history_without_latents(task):
    models = trainer_of(task, "weaver_sft").models
    example, rng = (
        SFTExample([1, 4], [7, 3, 4, 8, 9, 3], [True, True, False, False, True, True]),
        np.random.default_rng(0),
    )
    ((first, second),) = sft_episodes([example], models, 2, rng).turns
    assert (first.context, first.fed, second.context) == ([1, 4], [-2, -3, 7, 3], [1, 4, 7, 3, 4, 8])
    assert {tuple(sft_episodes([example], models, 1, rng).completion_ids[0]) for _ in range(20)} == {(7, 3), (9, 3)}


def test_whatever_samples_from_a_whole_conversation_is_not_shown_its_last_turn(task, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": it}, {"role": "assistant", "content": "z"}]} for it in "cdef"]
    file = str(tiny.write_rows(tmp_path / "rows.jsonl", rows))
    config = jaxrl.load_config(task / "job.yaml", data={"train": file, "eval": file}, rewards=["exact_match"])
    tests = open_evaluation(config, DataSets(config.data, 0))
    (sft, _), (grpo, validation) = (_open(stage, None, {}, tests) for stage in stages_of(config, None)[:2])
    assert sft.stream.length_sample.ids[0].rest == [Z, tiny.END]
    for prompts in (*tests.eval_sets.values(), grpo.stream.length_sample, validation):
        assert prompts.ids[0] in map(tiny.prompt_ids, "cdef") and prompts.rows[0].columns["answer"] == "z"
    assert grpo.reward_manager is tests.reward_manager


@pytest.mark.long
def test_a_memory_trains_and_is_evaluated_on_episodes(job):
    episodes = "environment={name: tests.envs.test_training:Echo, max_turns: 2, max_context_tokens: 32}"
    memory = "memory={prompt_latents: 2, max_insertions: 0, rank: 2, stages: [weaver_sft, weaver_grpo]}"
    settings = (
        episodes,
        memory,
        "rollout.max_new_tokens=2",
        "data.eval=eval.jsonl",
        "data.max_eval_rows=2",
        "run.steps=1",
    )
    assert train.main(["--config", "job.yaml", *settings]) == 0
    last = tiny.read_metrics()[-1]
    assert last["episode/turns"] == last["episode/insertions"] == 2
    lines = Path("run/evaluate/conversations.txt").read_text().splitlines()
    assert (lines[1:3], lines[5], lines[-3:-1]) == (["", "Conversation:"], "-" * 40, ["Final Results", "=" * 40])
    assert lines[3].startswith("<bos><user>g o<end><assistant>")
    assert lines[-1] == f"Average Reward: {last['eval/accuracy']:.4f}"


@pytest.mark.long
def test_a_vision_reasoners_memory_depends_on_the_image_in_sampling_and_in_replay(tmp_path):
    image_data.write_recorded(tmp_path / "model", "qwen3_vl")
    for seed in range(2):
        image_data.noise_image(24, 24, seed).save(tmp_path / f"{seed}.png")
    rows = [{"prompt": "What?", "answer": "red", "image": f"{seed % 2}.png"} for seed in range(4)]
    config = jaxrl.load_config(
        model={"path": str(tmp_path / "model"), "dtype": "float32"},
        data={"train": str(tiny.write_rows(tmp_path / "train.jsonl", rows))},
        rollout={"prompts": 4, "group_size": 2, "max_new_tokens": 3},
        memory={"prompt_latents": 2, "max_insertions": 0, "rank": 2, "stages": ["weaver_grpo"]},
        algorithm={"minibatches": 2},
        run={"dir": str(tmp_path / "run")},
    )
    job = Job.open(stages_of(config, None)[0].config)
    models = MemoryModelSet.of(job.config, job.device, job.encoder, None, "weaver")
    trainer = TrainLoop(make_memory_algorithm(job, models), RunFolder(config))
    batch = tiny.rollout_of(trainer)
    np.testing.assert_allclose(batch.old_log_probs, batch.sampler_log_probs, atol=1e-4)

    replay, weights = ModelRunner(models.policy, trainer.plan.update, job.mesh), trainer.state.policy.weights
    latents = {}
    for group, row in enumerate(batch.rows):
        ((packs, _),) = replay.batches(weights, batch, np.arange(8) == 2 * group)
        latents[row.columns["image"]] = np.asarray(woven(models.policy, weights.whole, packs))[packs.ids < 0]
    assert not np.allclose(*latents.values(), atol=1e-3)

    models.as_saved(trainer.state.policy.result).write(tmp_path)
    prompts = [{"prompt": "What?", "images": [str(tmp_path / f"{seed}.png")]} for seed in range(2)]
    one, other = (memory := jaxrl.Memory(tmp_path)).generate(prompts, temperature=0, max_new_tokens=1)
    assert abs(one.log_probs[0] - other.log_probs[0]) > 1e-3
    (tmp_path / "1.png").write_bytes(b"not an image")
    with pytest.raises(DataError, match=r"1\.png"):
        memory.generate(prompts, temperature=0, max_new_tokens=1)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("memory.stages.weaver_sfft={}", "weaver_sfft is not a stage. Did you mean weaver_sft"),
        ("memory.stages.weaver_sft.model.path=x", "weaver_sft: model.path is not a stage's to set"),
        ("memory.stages.weaver_sft.optimizer.lr=1", "weaver_sft: optimizer.lr is not a config key"),
        ("memory.stages={weaver_sft: false, weaver_grpo: false}", "needs a trained weaver"),
        ("memory.stages.trigger_grpo=false", "memory.sparsity cannot apply"),
        ("memory.gate_prompt=false", "nothing to decide"),
        ("memory.mode=always", "would replace the trigger"),
        ("memory.stages.weaver_grpo.memory.mode=learned", "no trigger has been trained"),
        ("memory.targets=[nothing]", "memory.targets has 'nothing'"),
        ("memory.stages.weaver_sft.rewards=[math]", "weaver_sft: rewards cannot apply"),
        ("memory.stages.trigger_grpo.memory.mode=never", "trigger_grpo: memory.mode cannot apply"),
        ("rollout.min_p=0.1", "trigger_grpo: its tokens are greedy, so rollout.min_p"),
        ("memory={trigger: other, sparsity: 0, stages: {trigger_grpo: false}}", "memory.trigger cannot apply"),
        ("lora.rank=4", "lora.rank cannot apply to a memory"),
        ("algorithm.name=ppo", "without a critic"),
        ("rollout.temperature=0", "weaver_grpo: rollout.temperature is 0"),
    ],
)
def test_what_cannot_work_is_named_before_anything_is_written(task, tmp_path, setting, message):
    with pytest.raises(ConfigError, match=message):
        jaxrl.run_training(jaxrl.load_config(task / "job.yaml", [setting, f"run.dir={tmp_path / 'run'}"]))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("setting", ["algorithm.name=dapo", "algorithm.kl_coef=0.1", "shaping.reward_clip=2"])
def test_a_jobs_algorithm_is_refused_if_no_stage_samples(setting):
    with pytest.raises(ConfigError, match=f"{setting.partition('=')[0]} cannot apply"):
        stages_of(jaxrl.load_config("memgen_quickstart", [setting]), None)


@pytest.mark.parametrize("of_job", ["grpo", "dapo"])
def test_a_stage_has_the_defaults_of_its_own_settings_also_from_a_saved_config(task, tmp_path, of_job):
    own = "{algorithm: {name: dapo}, rollout: {max_new_tokens: 20}, optimizer: {name: sgd}, rewards: [exact_match]}"
    settings = [f"algorithm.name={of_job}", "shaping.reward_clip=2", f"memory.stages.weaver_grpo={own}"]
    config = jaxrl.load_config(task / "job.yaml", settings)
    (tmp_path / "config.yaml").write_text(dump_config(config))
    for it in (config, jaxrl.load_config(tmp_path / "config.yaml")):
        stage = stages_of(it, None)[1].config
        assert (stage.shaping.dynamic_rounds, stage.shaping.dynamic_reward) == (10, "exact_match")
        assert (stage.shaping.overlong_buffer, stage.shaping.reward_clip, stage.optimizer.betas) == (4, 2, None)


def test_a_stage_takes_code_from_python_and_saves_its_name(task):
    config = jaxrl.load_config(task / "job.yaml", memory={"stages": {"weaver_grpo": {"environment": {"name": Echo}}}})
    assert stages_of(config, None)[1].config.environment.name.value is Echo
    assert "name: tests.envs.test_training:Echo" in dump_config(config)


def test_the_triggers_settings_leave_the_weavers_stages_as_they_were_so_that_it_can_be_added_later(task):
    before, after = (
        stages_of(jaxrl.load_config(task / "job.yaml", [f"memory={it}"]), None)
        for it in ("{sparsity: 0, stages: {trigger_grpo: false}}", "{trigger: other}")
    )
    assert (after[:2], after[2].config.memory.trigger) == (before, "other")


def test_a_dry_run_plans_every_stage(task, capsys):
    assert train.main(["--config", str(task / "job.yaml"), "--dry-run"]) == 0
    assert capsys.readouterr().out.count("It fits.") == 3


@pytest.mark.long
def test_a_stage_keeps_the_default_that_it_began_with(job, monkeypatch):
    settings = ["--config", "job.yaml", "memory.stages={weaver_grpo: {algorithm: {name: cispo}}}"]
    with monkeypatch.context() as earlier_release:
        earlier_release.setitem(PRESETS["cispo"], "clip_high", 0.2)
        assert train.main([*settings, "run.steps=1"]) == 0
    assert train.main([*settings, "run.steps=2"]) == 0
    assert (
        yaml.safe_load(Path("run/checkpoints/weaver_grpo/2/config.yaml").read_text())["algorithm"]["clip_high"] == 0.2
    )


def test_a_job_that_keeps_to_no_mask_replay_leaves_its_sft_stage_as_that_was_stored(job):
    """That stage has no filters, so its checkpoints are read with today's default."""
    settings = ["memory.stages=[weaver_sft, weaver_grpo]", "rollout.top_p=0.8"]
    begun, resumed = (
        stages_of(jaxrl.load_config("job.yaml", [*settings, *kept]), None)
        for kept in ([], ["rollout.mask_replay=false"])
    )
    assert resume_keys(resumed[0].config) == resume_keys(begun[0].config)
    assert not resumed[1].config.rollout.replays_mask
