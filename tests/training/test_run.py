"""Whole runs, through the command lines."""

import json
import re
import shutil

import numpy as np
import pytest

import jaxrl
from jaxrl import evaluate, generate, train
from jaxrl.config.loading import load_config
from tests import tiny

# Fails once it is told to, as a reward with a bug or a process that is killed does.
FRAGILE = """
import os, pathlib, signal, time
from tests.tiny import share_of_vowels

def reward(completions, trainer_state, log_extra):
    if trainer_state.global_step == 3 and pathlib.Path("raise").exists():
        raise ValueError("the grader is down")
    if trainer_state.global_step == 3 and pathlib.Path("kill").exists():
        while not pathlib.Path("run/checkpoints/2").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)
    log_extra("text", completions)
    return share_of_vowels(completions)
"""
RESUMABLE = [
    "rewards=[fragile.py:reward]",
    "data.eval=eval.jsonl",
    "algorithm.kl_coef=0.1",
    "optimizer.schedule=linear",
    "run={steps: 7, save_every: 2, eval_every: 5, keep_checkpoints: 2}",
]


def main(*arguments):
    return train.main(["--config", "job.yaml", *arguments])


def test_a_run_leaves_what_it_promises(job, capsys):
    assert main("data.eval=eval.jsonl", "run.eval_every=2", "run.save_every=2", "run.profile_step=3") == 0
    metrics, printed = tiny.read_metrics(), capsys.readouterr().out
    assert [line["step"] for line in metrics] == [0, 1, 2, 3]
    assert ["eval/accuracy" in line for line in metrics] == [True, False, True, True]
    assert {"reward/mean", "loss", "grad_norm", "entropy", "time/step", "time/rollout", "time/update"} <= set(
        metrics[1]
    )
    assert re.search(
        r"Before training.*step 3/3 +reward \S+  length \S+  cut off \d+%.*tokens/s.*left.*After training",
        printed,
        re.S,
    )
    assert load_config("run/config.yaml").rollout.slots == 16
    assert list(job.glob("run/profile/**/*.xplane.pb"))
    assert {"tokenizer.json", "chat_template.jinja", "generation_config.json"} <= {f.name for f in job.glob("run/hf/*")}
    assert "lm_head.weight" not in tiny.read_tensors("run/hf")

    names = "run/hf", "run", "run/checkpoints/3", "run/checkpoints/2"
    final, *same, earlier = (jaxrl.forward(*jaxrl.load(name), [[7, 8]]) for name in names)
    np.testing.assert_array_equal([final, final], same)
    assert np.abs(final - earlier).max() > 1e-3

    assert evaluate.main(["--config", "job.yaml", "model.path=run", "data.eval=eval.jsonl"]) == 0
    assert f"accuracy {metrics[-1]['eval/accuracy']:.3f} on 6 prompts" in capsys.readouterr().out


@pytest.mark.parametrize(("fault", "saved"), [("raise", 3), pytest.param("kill", 2, marks=pytest.mark.long)])
def test_a_resumed_run_equals_an_unbroken_one(job, capsys, fault, saved):
    (job / "fragile.py").write_text(FRAGILE)
    assert main(*RESUMABLE, "run.dir=unbroken") == 0
    (job / fault).touch()
    broken = tiny.python("-m", "jaxrl.train", "--config", "job.yaml", *RESUMABLE)
    assert broken.returncode != 0
    if fault == "raise":
        assert re.fullmatch(r"error: rewards.0 .* raised ValueError: the grader is down .*\n", broken.stderr)
    (job / fault).unlink()
    with (job / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "half a li')
    (job / "run/checkpoints/.unfinished-save").mkdir()

    assert main(*RESUMABLE) == 0
    assert f"Resuming from step {saved} of 7" in capsys.readouterr().out
    assert tiny.read_metrics("run", timings=False) == tiny.read_metrics("unbroken", timings=False)
    assert (job / "run/extras.jsonl").read_text() == (job / "unbroken/extras.jsonl").read_text()
    assert tiny.bits(tiny.read_tensors("run/hf")) == tiny.bits(tiny.read_tensors("unbroken/hf"))
    assert sorted(path.name for path in (job / "run/checkpoints").iterdir()) == ["6", "7"]


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(
            [
                "algorithm={name: ppo, minibatches: 2, kl_coef: 0.1, kl_target: 0.1, kl_horizon: 64}",
                "algorithm.reference_sync_every=2",
                "shaping={running_norm: true, dynamic_rounds: 2}",
                "critic={value_norm: exp, warmup_steps: 1}",
                "optimizer={ema_decay: 0.9, warmup_steps: 2}",
                "pretrain={data: train.jsonl, column: prompt}",
                "update={offload_optimizer: true, offload_frozen: true}",
                "trajectories.save=2",
            ],
            id="ppo with every statistic",
        ),
        pytest.param(["lora={rank: 2, dropout: 0.1}", "algorithm.kl_coef=0.1", "model.dtype=bfloat16"], id="lora"),
        pytest.param(["algorithm.name=sft", "optimizer.name=sgd"], id="sft, with no optimiser state"),
    ],
)
def test_every_kind_of_state_survives_a_resume(job, settings):
    assert main(*settings, "run={steps: 5, dir: unbroken}") == main(*settings) == main(*settings, "run.steps=5") == 0
    assert tiny.read_metrics("run", timings=False) == tiny.read_metrics("unbroken", timings=False)
    for export in ("hf", "adapter", "critic"):
        assert tiny.bits(tiny.read_tensors(f"run/{export}")) == tiny.bits(tiny.read_tensors(f"unbroken/{export}"))
    np.testing.assert_allclose(*(tiny.flat(jaxrl.load(name)[1]) for name in ("run", "run/hf")), rtol=0.01, atol=1e-3)


def test_lengths_and_intervals_in_epochs(job):
    # 22 rows and 4 a step: a pass ends within steps 6 and 11, and a part of a rollout is left over.
    intervals = "run={steps: 2.3 epochs, save_every: 1 Epoch, eval_every: 2 epochs, log_every: 0.5 epochs}"
    assert main(intervals, "data.eval=eval.jsonl", "trajectories={save: 2, every: 5}") == 0
    history = tiny.read_metrics()
    assert [line["step"] for line in history] == [0, 3, 6, 9, 11, 12]
    assert [line["step"] for line in history if "eval/accuracy" in line] == [0, 11, 12]
    assert sorted(int(path.name) for path in job.glob("run/checkpoints/*")) == [6, 11, 12]
    saved = [json.loads(line) for line in (job / "run/trajectories.jsonl").read_text().splitlines()]
    assert [record["step"] for record in saved] == [5, 5, 10, 10, 12, 12]


def test_prompts_that_dynamic_sampling_replaces_count_towards_an_epoch(job):
    assert main("algorithm.name=dapo", "rewards=[tests.tiny:vowels_in_even_rows]", "run.steps=2 epochs") == 0
    *_, before, last = tiny.read_metrics()
    assert last["step"] < 8
    assert before["data/epoch"] <= 40 / 22 < last["data/epoch"]


def test_a_critic_starts_from_an_exported_one_under_its_own_head_name(job):
    critic = "algorithm.name=ppo", "critic={head_name: value_head, value_norm: ma}", "rewards.0.weight=50"
    assert main(*critic) == 0
    settings = *critic, "critic={path: run, export: false}", "run.dir=second"
    first, second = tiny.make_trainer(*critic).state, tiny.make_trainer(*settings).state
    assert second.progress.value_moments.denormalise(1) == pytest.approx(first.progress.value_moments.denormalise(1))
    assert main(*settings, "critic.value_norm=null") == 1
    head = second.critic.params["score"]["weight"]
    np.testing.assert_array_equal(head, tiny.read_tensors("run/critic")["value_head.weight"])
    assert head.any()
    assert main(*settings) == 0
    assert not (job / "second/critic").exists()


def test_a_teacher_with_another_vocabulary_is_refused(job, capsys):
    teacher = tiny.write_model(job / "teacher")
    (teacher / "tokenizer.json").write_text((teacher / "tokenizer.json").read_text().replace('"q":', '"qq":'))
    assert main("algorithm.name=distill", f"teacher.path={teacher}") == 1
    assert re.search(r"teacher.path: .* another vocabulary .* 'q'", capsys.readouterr().err)


def test_an_evaluation_that_fails_loses_no_step_and_is_made_up_for(job):
    (job / "fragile.py").write_text(FRAGILE)
    (job / "raise").touch()
    settings = "rewards=[fragile.py:reward]", "data.eval=eval.jsonl"
    assert main(*settings) == 1
    trained = tiny.read_metrics()
    (job / "raise").unlink()
    assert main(*settings) == 0
    *earlier, last = tiny.read_metrics()
    assert earlier == trained[:3]
    assert last.items() > trained[3].items()
    assert "eval/accuracy" in last


def test_a_finished_run_can_be_extended_but_not_changed(job, capsys):
    assert main() == 0
    finished, weights = tiny.read_metrics(), tiny.bits(tiny.read_tensors("run/hf"))
    assert main() == 0
    assert main("rollout.temperature=1") == main("run.steps=2") == 1
    assert re.search(r"temperature was 0.7 and is now 1.0.*is at step 3", capsys.readouterr().err, re.S)
    assert (tiny.read_metrics(), tiny.bits(tiny.read_tensors("run/hf"))) == (finished, weights)
    resolved = (job / "run/config.yaml").read_text()
    (job / "run/config.yaml").write_text(resolved.replace("seed: 0", "seed: 1"))
    assert train.main(["--config", "run/config.yaml", "run.steps=5"]) == 1
    (job / "run/config.yaml").write_text(resolved)
    assert train.main(["--config", "run/config.yaml", "run.steps=5"]) == 0
    assert [line["step"] for line in tiny.read_metrics()] == [1, 2, 3, 4, 5]
    assert tiny.bits(tiny.read_tensors("run/hf")) != weights


def test_a_run_that_starts_from_another_holds_on_to_that_checkpoint(job, capsys):
    (job / "second").mkdir()
    (job / "second/train.log").touch()
    assert main() == main("model.path=run", "run.dir=second") == main("run.steps=4") == 0
    assert main("model.path=run", "run.dir=second", "run.steps=4") == 0
    assert main("model.path=run/checkpoints/3", "run.dir=unbroken", "run.steps=4") == 0
    assert tiny.bits(tiny.read_tensors("second/hf")) == tiny.bits(tiny.read_tensors("unbroken/hf"))
    assert main("model.path=run/checkpoints/4", "run.dir=second", "run.steps=5") == 1
    assert "was 'run/checkpoints/3' and is now 'run/checkpoints/4'" in capsys.readouterr().err


def test_a_damaged_checkpoint_is_named_and_kept(job, capsys):
    assert main() == 0
    shutil.rmtree(job / "run/checkpoints/3/optimizer/ocdbt.process_0")
    assert main("run.steps=4") == 1
    assert "checkpoints/3/optimizer" in capsys.readouterr().err
    assert len(tiny.read_metrics()) == 3


def test_the_export_stops_where_training_did(job):
    model = tiny.write_model(job / "model", eos_token_id=tiny.END, torch_dtype="bfloat16")
    (model / "generation_config.json").unlink()
    assert main(f"model.path={model}") == 0
    assert json.loads((job / "run/hf/generation_config.json").read_text()) == {"eos_token_id": [tiny.EOS, tiny.END]}
    assert json.loads((job / "run/hf/config.json").read_text())["torch_dtype"] == "float32"


def test_a_run_that_cannot_learn_says_so(job, capsys):
    (job / "mine.py").write_text("def flat(prompts): return [1] * len(prompts)")
    model = tiny.write_model(job / "model", eos_token_id=None)
    (model / "generation_config.json").unlink()
    tiny.edit_json(model / "tokenizer_config.json", eos_token=None)
    assert main("rewards=[mine.py:flat]", f"model.path={model}", "run.steps=7") == 0
    warnings = capsys.readouterr().err
    assert warnings.count("cut off") == warnings.count("all rewards tie") == 1


def test_a_kernel_that_cannot_run_falls_back_and_says_so(job, capsys):
    assert main("model.attention=cudnn") == 0
    assert "using plain in place of cudnn, since it does not run on a CPU" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.group_sise=4", "Did you mean rollout.group_size?"),
        ("data.train=absent.jsonl", "data.train: cannot read absent.jsonl"),
        ("data.train=null", "data.train is missing"),
        ("data.eval=broken.jsonl", "data.eval: broken.jsonl, line 2"),
        ("model.path=.", "model.path: . is not a model folder: it has no config.json"),
        ("model.path=./absent", "model.path: There is no folder ./absent"),
        ("model.path=gpt", "unsupported architecture: model_type 'gpt2'"),
        ("model.path=bare", "has no tokenizer.json"),
        ("rollout.group_size=1", "rollout.group_size is 1"),
        ("mesh.tensor=2", "mesh.tensor=2, mesh.expert=1) needs a multiple of 2 devices, but JAX sees 1"),
        ("mesh.data=-1", "mesh.data and mesh.fsdp are each -1"),
        ("update.pack_tokens=8", "update.pack_tokens is 8"),
        ("rollout.cache_tokens=2", "rollout.cache_tokens is 2"),
        ("data.max_prompt_tokens=2", "Every prompt is longer"),
        ("run.dir=gpt", "run.dir is gpt, which holds something other than a run"),
        ("run.dir=job.yaml/run", "Cannot write run.dir"),
        ("optimizer.name=adamm", "Did you mean adam"),
        ("optimizer.name=lbfgs", "cannot take a step from a gradient"),
        ("optimizer={name: sgd, betas: [0.9, 0.9]}", "optimizer.betas cannot apply"),
        ("optimizer.options.nestrov=true", "Did you mean nesterov?"),
        ("model.freeze=embedding", "model.freeze has 'embedding', which matches no parameter. Did you mean embed"),
        ("model.freeze='*'", "nothing to train"),
        ("lora={rank: 2, targets: qproj}", "matches no projection. Did you mean q_proj?"),
        ("rollout.stop_ids=32", "ids end at 31"),
        ("pretrain.data=train.jsonl", "pretrain.column sets the name"),
        ("--devices=8", "go with --dry-run"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(job, capsys, override, message):
    (job / "broken.jsonl").write_text('{"prompt": "a"}\n{"prompt": \n')
    for name, config in {"gpt": {"model_type": "gpt2"}, "bare": tiny.CONFIG}.items():
        (job / name).mkdir()
        (job / name / "config.json").write_text(json.dumps(config))
    assert main(override) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (job / "run").exists()


def test_generate_prints_the_greedy_answer(tmp_path, capsys):
    tiny_model = tiny.write_model(tmp_path, tie_word_embeddings=False)
    model, params = jaxrl.load(tiny_model)
    ids = [tiny.BOS, tiny.USER, 7, 8, tiny.END, tiny.ASSISTANT]
    while len(ids) < 12 and ids[-1] not in (tiny.EOS, tiny.END):
        ids.append(int(jaxrl.forward(model, params, [ids + [0] * (12 - len(ids))])[0, len(ids) - 1].argmax()))
    assert generate.main([str(tiny_model), "b c", "--max-new-tokens", "6"]) == 0
    want = [tiny.WORDS[token] for token in ids[6:] if token >= len(tiny.SPECIAL)]
    assert capsys.readouterr().out.split() == want != []
    assert generate.main([str(tiny_model), "b c", "--top-p", "2"]) == 1
    assert "--top-p is 2.0" in capsys.readouterr().err


def test_importing_jaxrl_and_its_commands_loads_no_jax():
    result = tiny.python("-c", "import sys, jaxrl.train, jaxrl.generate, jaxrl.convert; print('jax' in sys.modules)")
    assert result.stdout == "False\n"


def test_the_packages_of_servers_maths_and_tables_are_imported_only_where_they_are_used():
    script = "import sys, jaxrl.training.loop\n"
    script += "print({'httpx2', 'tenacity', 'latex2sympy2_extended', 'sympy', 'datasets', 'pyarrow'} & {*sys.modules})"
    assert tiny.python("-c", script).stdout == "set()\n"


def test_a_run_that_is_resumed_on_a_processor_with_bfloat16_keeps_its_compute_type(job, monkeypatch):
    def dtype_after(has_bfloat16, *settings):
        monkeypatch.setattr("jaxrl.sharding.devices._processor_has_bfloat16", lambda: has_bfloat16)
        jaxrl.run_training(config := jaxrl.load_config("job.yaml", ["model.dtype=auto", *settings]))
        return jaxrl.load_config(f"{config.run.dir}/config.yaml").model.dtype

    assert dtype_after(False, "run.steps=1") == "float32"
    assert dtype_after(True, "run.steps=2") == "float32"
    assert dtype_after(True, "run.steps=1", "run.dir=new") == "bfloat16"
    assert jaxrl.load("new", "auto")[0].dtype == "float32"
