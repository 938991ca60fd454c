"""What a run keeps, what it does when that is damaged or cannot be written, and what it refuses to mix."""

import errno
import itertools
import json
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl import convert, train
from jaxrl.checkpoint.start import with_fixed_start
from jaxrl.training.loop import train_model
from jaxrl.weights import atomic, orbax
from tests import tiny

pytestmark = pytest.mark.usefixtures("job")
STORED = Path(__file__).parent.parent / "stored" / "format_1"
# The scores of the evaluations at steps 0 to 6.
GRADES = [0.9, 0.1, 0.7, 0.3, 0.5, 0.2, 0.4]
GRADED = (
    "rewards=[tests.tiny:share_of_vowels, {name: 'tests.checkpoint.test_checkpoints:grade', weight: 0}]",
    "evaluation.reward=grade",
    "data.eval=eval.jsonl",
    "run={steps: 6, eval_every: 1, save_every: 0, keep_checkpoints: 1}",
)


def grade(completions, trainer_state):
    return [GRADES[trainer_state.global_step]] * len(completions)


def main(*overrides):
    return train.main(["--config", "job.yaml", *overrides])


def kept(run="run"):
    return sorted(path.name for path in Path(run, "checkpoints").glob("[!.]*"))


def weights(name):
    return tiny.flat(jaxrl.load(name)[1]).tobytes()


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_same_runs(run, other):
    assert tiny.read_metrics(run, timings=False) == tiny.read_metrics(other, timings=False)
    assert tiny.bits(tiny.read_tensors(f"{run}/hf")) == tiny.bits(tiny.read_tensors(f"{other}/hf")) != {}


@pytest.mark.parametrize(("metric", "best"), [("eval/accuracy", "2"), ("-eval/accuracy", "1")])
def test_the_best_step_is_saved_and_outlasts_newer_ones_and_a_resume(job, metric, best):
    assert main(*GRADED, f"run.keep_best={metric}", "run.steps=4") == main(*GRADED, f"run.keep_best={metric}") == 0
    assert kept() == [best, "6", "best"]
    assert main(*GRADED, f"run={{steps: {best}, dir: short}}") == 0
    assert weights("run/checkpoints/best") == weights("short") != weights("run")


def test_a_best_by_a_metric_that_is_not_there_is_refused_before_any_step(capsys):
    assert main("run.keep_best=eval/accuracy") == main(*GRADED, "run.keep_best=eval/acuracy") == 1
    assert re.search(r"Set data.eval.*Did you mean eval/accuracy\?", capsys.readouterr().err, re.S)
    assert not list(Path("run").glob("checkpoints/*"))


def test_the_cap_holds_even_while_a_checkpoint_is_written(capsys, monkeypatch):
    def used():
        return sum(map(len, files("run/checkpoints").values()))

    assert main("run.steps=1") == 0
    publish, cap, peaks = atomic.publish, 2.6 * used(), []
    monkeypatch.setattr(atomic, "publish", lambda *paths: (peaks.append(used()), publish(*paths)))
    assert main(f"run={{steps: 6, save_every: 1, keep_checkpoints: 9, max_checkpoints_gib: {cap / 2**30}}}") == 0
    assert (kept(), max(peaks) <= cap, capsys.readouterr().err) == (["5", "6"], True, "")
    assert main("run={steps: 8, save_every: 1, max_checkpoints_gib: 1e-9}") == 0
    assert (kept(), capsys.readouterr().err.count("above run.max_checkpoints_gib")) == (["8"], 1)


def test_training_goes_on_while_a_checkpoint_is_written_and_does_not_change_it(monkeypatch):
    publish, go_on, seen = atomic.publish, threading.Event(), {}

    def look(metrics):
        seen[metrics["step"]] = Path("run/checkpoints/3").exists()
        if metrics["step"] == 5:
            go_on.set()

    monkeypatch.setattr(atomic, "publish", lambda *paths: (go_on.wait(120), publish(*paths)))
    train_model(jaxrl.load_config("job.yaml", ["run={steps: 6, save_every: 3}"]), [look])
    assert (seen[4], seen[5], seen[6]) == (False, False, True)
    assert main("run.dir=short") == 0
    assert weights("run/checkpoints/3") == weights("short/hf")


def test_exports_along_the_way_are_the_models_of_their_steps(job):
    assert main("run={steps: 5, export_every: 2}") == main("run={steps: 2, dir: short}") == 0
    assert sorted(path.name for path in job.glob("run/exports/*")) == ["2", "4"]
    assert tiny.bits(tiny.read_tensors("run/exports/2/hf")) == tiny.bits(tiny.read_tensors("short/hf"))


def test_an_extended_run_renews_its_model_and_keeps_the_files_beside_it(job):
    assert main("run.steps=2") == main("run.dir=unbroken") == 0
    shutil.move("run/hf", "published")
    (job / "run/hf").symlink_to(job / "published")
    (job / "published/.git/refs").mkdir(parents=True)
    for name in ("README.md", "model.safetensors.index.json", "model-00001-of-00002.safetensors"):
        (job / "published" / name).write_text("mine")
    assert main() == 0
    assert_same_runs("run", "unbroken")
    found, usual = ({file.name for file in (job / name).rglob("*")} for name in ("published", "unbroken/hf"))
    assert found == usual | {"README.md", ".git", "refs"}


def fails_at_step_4(completions, trainer_state):
    return tiny.share_of_vowels(completions) if trainer_state.global_step < 3 else 1 / 0


def test_a_run_with_exports_alone_exports_when_it_fails_and_is_never_overwritten(job, capsys):
    settings = "run={steps: 5, export_every: 2, keep_checkpoints: 0}", f"rewards=[{__name__}:fails_at_step_4]"
    assert main(*settings) == 1
    assert not (job / "run/checkpoints").exists()
    assert main("run.dir=short") == 0
    assert weights("run") == weights("run/exports/3/hf") == weights("short")
    before = files("run")
    assert main(*settings) == 1
    assert ("no checkpoint to resume" in capsys.readouterr().err, files("run")) == (True, before)


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def cut_short(checkpoint):
    file = largest_file(checkpoint / "optimizer")
    file.write_bytes(file.read_bytes()[:100])


def flip_a_bit(checkpoint):
    content = bytearray((file := largest_file(checkpoint / "params")).read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def zero_a_file(checkpoint):
    (file := largest_file(checkpoint / "optimizer")).write_bytes(bytes(file.stat().st_size))


DAMAGE = {
    "cut short": cut_short,
    "a bit flipped": flip_a_bit,
    "zeros": zero_a_file,
    "a tree gone": lambda checkpoint: shutil.rmtree(checkpoint / "params"),
    "no marker": lambda checkpoint: (checkpoint / "jaxrl.json").unlink(),
    "an empty marker": lambda checkpoint: (checkpoint / "jaxrl.json").write_text(""),
    "half its progress": lambda checkpoint: (checkpoint / "progress.json").write_text('{"seed": 0}'),
    "half its config": lambda checkpoint: (checkpoint / "config.yaml").write_text("model: {pa"),
}


def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_is_kept(job, capsys):
    assert main("run={steps: 4, save_every: 2, dir: unbroken}") == 0
    for name, damage in DAMAGE.items():
        shutil.copytree("unbroken", name)
        shutil.rmtree(f"{name}/hf")
        damage(job / name / "checkpoints/4")
        damaged = sorted(files(f"{name}/checkpoints/4").values())
        capsys.readouterr()
        assert main(f"run={{steps: 4, dir: {name}}}") == 0
        assert re.fullmatch(r"warning: A checkpoint is damaged: .*going on from step 2.\n", capsys.readouterr().err)
        assert_same_runs(name, "unbroken")
        assert sorted(files(f"{name}/checkpoints/4.damaged").values()) == damaged


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit])
def test_with_no_sound_checkpoint_nothing_is_changed(job, capsys, damage):
    assert main() == 0
    damage(job / "run/checkpoints/3")
    before = files("run")
    assert main("run.steps=4") == 1
    assert ("no sound one before it" in capsys.readouterr().err, files("run")) == (True, before)


@pytest.mark.parametrize("name", ["contents.json", "progress.json", "config.yaml"])
def test_a_read_that_fails_is_no_damage(capsys, monkeypatch, name):
    def opened(path, *arguments, **options):
        if path.match(f"checkpoints/2/{name}") and next(faults, False):
            raise OSError(errno.EIO, "Input/output error")
        return real_open(path, *arguments, **options)

    assert main("run={steps: 2, save_every: 1}") == 0
    before, real_open, faults = files("run"), Path.open, itertools.repeat(True)
    monkeypatch.setattr(Path, "open", opened)
    assert main() == 1
    assert "cannot be read just now" in capsys.readouterr().err
    faults = iter(())
    assert files("run") == before
    faults = iter([True])
    assert main() == 0
    assert (kept(), "Resuming from step 2" in capsys.readouterr().out) == (["1", "2", "3"], True)


def test_tensors_that_the_system_refuses_to_read_are_no_damage(job, capsys, monkeypatch):
    """The file is fine when the checkpoint is found, and a loop of links by the time that it is read."""

    def broken(*arguments):
        if not file.is_symlink():
            file.rename("aside")
            file.symlink_to(file.name)
        return read_tree(*arguments)

    assert main("run={steps: 2, save_every: 1}") == 0
    file, read_tree = largest_file(job / "run/checkpoints/2/optimizer"), orbax.read_tree
    monkeypatch.setattr(orbax, "read_tree", broken)
    assert main() == 1
    assert ("cannot be read just now" in capsys.readouterr().err, kept()) == (True, ["1", "2"])


@pytest.mark.parametrize("kind", [ZeroDivisionError, SystemExit])
def test_a_callback_that_raises_loses_no_step(kind):
    def fail(metrics):
        if metrics["step"] == 2:
            raise kind

    with pytest.raises(kind):
        jaxrl.run_training(jaxrl.load_config("job.yaml"), callbacks=fail)
    assert kept() == ["2"]


@pytest.mark.parametrize("base", ["run", "run/checkpoints/best"])
def test_a_checkpoint_that_another_run_started_from_is_never_thinned_out(base):
    first, second = (*GRADED, "run.keep_best=eval/accuracy"), (f"model.path={base}", "run.dir=next", "lora.rank=2")
    assert main(*first, "run.steps=1") == main(*second, "run.steps=1") == main(*first) == 0
    assert kept() == ["1", "2", "6", "best"]
    assert main(*second, "run.steps=2") == 0


def test_a_disk_that_takes_no_more_loses_only_the_steps_since_the_last_checkpoint(job):
    assert main("run={steps: 6, dir: unbroken}") == main("run.steps=2") == 0
    # The system refuses to let any file grow past this, which the logs stay within and tensors do not.
    limit = (
        "import resource, sys, jax; from jaxrl import train; resource.setrlimit(resource.RLIMIT_FSIZE, (30000,) * 2)"
    )
    script = f"{limit}; jax.config.update('jax_persistent_cache_min_compile_time_secs', 1e9); sys.exit(train.main())"
    full = tiny.python("-c", script, "--config", "job.yaml", "run={steps: 6, save_every: 2}")
    assert (full.returncode, "Traceback" in full.stderr, kept()) == (1, False, ["2"])
    assert re.search(r"error: Cannot write .*checkpoints/4: File too large. .* step 2 is whole", full.stderr)
    assert main("run.steps=6") == 0
    assert_same_runs("run", "unbroken")


def test_other_files_under_the_same_names_are_refused(job, capsys, tiny_model):
    shutil.copytree(tiny_model, "model")
    assert main("model.path=model") == 0
    before, rows = files("run"), (job / "train.jsonl").read_text()
    tiny.write_rows(job / "train.jsonl", [*tiny.ROWS[:-1], tiny.ROWS[-1] | {"answer": "b"}])
    assert main("model.path=model", "run.steps=4") == 1
    assert re.search(r"data.train was '22 rows with checksum .*add run.init_from=run\.", capsys.readouterr().err)
    (job / "train.jsonl").write_text(rows.replace("\n", "\r\n\r\n"))
    shutil.copy("run/hf/model.safetensors", "model")
    assert main("model.path=model", "run.steps=4") == 1
    assert re.search(r"other files: model.path was 'weights with checksum [^;]*Choose", capsys.readouterr().err)
    assert files("run") == before


def test_init_from_takes_the_state_that_fits_and_starts_the_counting_again(capsys):
    old = "algorithm={name: ppo, kl_coef: 0.1}", "optimizer.ema_decay=0.5", "critic.value_norm=ma"
    assert main(*old) == 0
    new = *old, "run={init_from: run, dir: next}", "rollout.temperature=1", "optimizer.learning_rate=0.001"
    before, after, fresh = (tiny.make_trainer(*overrides).state for overrides in (old, new, (*old, "run.dir=fresh")))
    for part in ("policy", "critic"):
        assert tiny.flat(getattr(after, part)).tobytes() == tiny.flat(getattr(before, part)).tobytes()
    np.testing.assert_array_equal(tiny.flat(after.reference), tiny.flat(fresh.reference))
    assert (after.step, after.progress.value_moments) == (0, before.progress.value_moments)

    other = tiny.make_trainer("run={init_from: run/checkpoints/3, dir: next}", "optimizer.name=lion").state
    np.testing.assert_array_equal(tiny.flat(other.policy.params), tiny.flat(before.policy.params))
    assert (other.critic, other.policy.average, tiny.flat(other.policy.optimizer).any()) == (None, None, False)

    assert main(*new, "run={dir: unbroken, steps: 4}") == main(*new, "run.steps=2") == 0
    shutil.rmtree("run")
    assert main(*new, "run.steps=4") == 0
    assert_same_runs("next", "unbroken")


@pytest.mark.parametrize(
    ("override", "message"),
    [("lora.rank=2", "give it as model.path instead"), ("run.init_from=run/hf", "neither a checkpoint nor a run")],
)
def test_init_from_refuses_what_it_cannot_take(job, capsys, override, message):
    assert main() == 0
    assert main("run={init_from: run, dir: next}", override) == 1
    assert re.search(f"run.init_from: .*{message}", capsys.readouterr().err)
    assert not (job / "next").exists()


def test_init_from_does_not_put_adapters_on_another_base(job, capsys):
    assert main("run.dir=other") == main("lora.rank=2") == 0
    assert main("lora.rank=2", "run={init_from: run, dir: next}", "model.path=other/hf") == 1
    assert "was trained with a different model, lora or model.freeze" in capsys.readouterr().err
    assert main("lora.rank=2", "run={init_from: run, dir: next, steps: 1}") == 0


def test_a_run_of_format_1_resumes(job, monkeypatch):
    """`expected.json` has what the jaxrl that wrote this run went on to log, but for `loss`, which is only rounding."""
    monkeypatch.chdir(shutil.copytree(STORED, job / "stored", symlinks=True))
    assert weights("run/checkpoints/best") == weights("run/checkpoints/2")
    assert main("run.steps=3") == 0
    expected, logged = json.loads(Path("expected.json").read_text()), tiny.read_metrics()
    assert [line["step"] for line in logged] == [0, 1, 2, 3]
    assert {key: logged[3][key] for key in expected["metrics"]} == pytest.approx(expected["metrics"], rel=1e-4)
    assert np.abs(tiny.flat(jaxrl.load("run")[1])).sum() == pytest.approx(expected["weights"], rel=1e-5)


def test_a_run_keeps_the_cap_and_the_lack_of_mask_replay_that_it_began_with(job, monkeypatch, capsys):
    """`expected.json` has what the jaxrl that wrote this run went on to log."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("defaults"), job / "stored"))
    assert main("run.steps=2", "algorithm.clip_high=4", "rollout.mask_replay=true") == 1
    message = "rollout.mask_replay was False and is now True; algorithm.clip_high was 0.2 and is now 4.0"
    assert message in capsys.readouterr().err
    assert main("run.steps=2") == 0
    expected, logged = json.loads(Path("expected.json").read_text()), tiny.read_metrics()[-1]
    assert {key: logged[key] for key in expected} == pytest.approx(expected, rel=1e-4)

    # Now that this release has stored it, and as a new run that only starts from it.
    for settings, want in (([], (0.2, False)), (["run={dir: new, init_from: run}"], (4, True))):
        config = with_fixed_start(jaxrl.load_config("job.yaml", settings))
        assert (config.algorithm.clip_high, config.rollout.mask_replay) == want


@pytest.mark.parametrize("folder", ["run", "run/checkpoints/2"])
def test_a_newer_format_is_refused_and_left_alone(job, monkeypatch, capsys, folder):
    monkeypatch.chdir(shutil.copytree(STORED, job / "stored", symlinks=True))
    tiny.edit_json(Path(folder, "jaxrl.json"), format=2)
    before = files("run")
    assert main("run.steps=3") == convert.main(["run", "out", "--to", "hf"]) == 1
    assert capsys.readouterr().err.count("gives format 2, and this jaxrl reads format 1. Upgrade jaxrl.") == 2
    assert files("run") == before
