"""What TensorBoard and Weights & Biases read back, with their own readers."""

import html
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.util.tensor_util import make_ndarray

from jaxrl import train
from jaxrl.config.loading import load_config
from jaxrl.errors import ConfigError
from jaxrl.reporting import log_file
from jaxrl.training.run_logger import RunLogger
from tests import tiny
from tests.reporting.hostile import SECRET, SPELLED, config_with, line_of, spelled


def events_of(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    tags = events.Tags()["tensors"]
    return {tag: [(it.step, make_ndarray(it.tensor_proto).item()) for it in events.Tensors(tag)] for tag in tags}


def records_of(fragment):
    """The records of one process's part of an offline run, by their type."""
    command = sys.executable, "-m", "wandb", "leet", "inspect", "--json", fragment
    records = {}
    for record in map(json.loads, subprocess.run(command, capture_output=True, check=True).stdout.splitlines()):
        records.setdefault(record["type"], []).append(record[record["type"]])
    return records


def test_tensorboard_has_each_step_once_after_a_resume_and_shows_completions_as_text(resumed):
    events, history = events_of(resumed.path), tiny.read_metrics(resumed.path)
    assert len(list(resumed.path.glob("tensorboard/*"))) == 2
    tables = events.pop("samples/text_summary")
    keys = {key for line in history for key in line} - {"step"}
    assert events == {key: [(it["step"], pytest.approx(it[key])) for it in history if key in it] for key in keys}
    assert [step for step, _ in tables] == [1, 2, 3, 4, 5]
    shown = markdown_to_safe_html(tables[0][1])
    assert shown.count("<tr>") == 9 and "<img" not in shown
    assert all(attack in html.unescape(shown) for attack in SPELLED)


def test_weights_and_biases_goes_on_with_the_same_run(resumed):
    fragments = sorted(resumed.path.glob("wandb/offline-run-*"))
    first, second = map(records_of, fragments)
    fields = "run_id", "entity", "project", "run_group", "display_name"
    run_id = json.loads((resumed.path / "wandb.jsonl").read_text())["id"]
    assert [first["run"][0][field] for field in fields] == [run_id, "us", "topics", "rates", "run"]
    assert [second["run"][0][field] for field in fields] == [run_id, "us", "topics", "rates", "second"]
    assert second["run"][0]["config"]["update"]["run"]["steps"] == 5
    assert first["exit"][0]["exit_code"] == second["exit"][0]["exit_code"] == 0

    rows = [record["item"] for record in first["history"] + second["history"]]
    assert [row["step"] for row in rows] == [row["_step"] for row in rows] == [0, 1, 2, 3, 3, 4, 5]
    for row, line in zip(rows[:3] + rows[4:], tiny.read_metrics(resumed.path), strict=True):
        assert {key: row[key] for key in line} == pytest.approx(line)
    table = json.loads((fragments[1] / "files" / rows[-1]["samples.path"]).read_text())
    episodes = [it for it in log_file.read(resumed.path / "trajectories.jsonl") if it["step"] == 5]
    sampled = {spelled(" ".join(token["text"] for token in it["tokens"])): it for it in episodes}
    assert len(table["data"]) > 2
    for row in (dict(zip(table["columns"], row, strict=True)) for row in table["data"]):
        episode = sampled[row["completion"]]
        assert row["prompt"] == f"user: {spelled(episode['prompt'])}"
        assert (row["step"], row["reward"]) == (5, pytest.approx(episode["reward"]))
        assert row["advantage"] == pytest.approx(episode["advantage"])


def take_steps(run_logger, config, start, end, value=1.0):
    with run_logger.opened(config, start):
        for step in range(start + 1, end + 1):
            run_logger.log("metrics", step, [{"loss": value * step}])


def test_loggers_that_are_switched_on_late_catch_up_and_a_notebook_does_not_restart_them(tmp_path):
    take_steps(RunLogger(tmp_path), config_with(), 0, 2)
    environment = {"name": "vault", "options": {"password": SECRET}}
    config = load_config(model="any", environment=environment, monitoring={"tensorboard": True, "wandb": True})
    run_logger = RunLogger(tmp_path)
    for step in range(2, 7):
        take_steps(run_logger, config, step, step + 1)
    assert events_of(tmp_path) == {"loss": [(step, step) for step in range(1, 8)]}
    assert len(list(tmp_path.glob("tensorboard/*"))) == 2

    take_steps(RunLogger(tmp_path), config, 7, 8)  # As when the cell that made the first is run again.
    fragments = [records_of(file) for file in sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))]
    assert [row["item"]["loss"] for it in fragments for row in it["history"]] == list(range(1, 9))
    assert len({it["run"][0]["run_id"] for it in fragments}) == 1
    assert fragments[0]["run"][0]["config"]["update"]["environment"]["options"] == {"password": "(hidden)"}
    assert not (tmp_path / "warnings.jsonl").exists()


def test_a_run_that_starts_again_replaces_its_steps_and_is_a_new_run(tmp_path):
    config = config_with(tensorboard=True, wandb=True)
    take_steps(RunLogger(tmp_path), config, 0, 3)
    take_steps(RunLogger(tmp_path), config, 0, 2, value=10.0)
    assert len({file.name for file in tmp_path.glob("wandb/offline-run-*/*.wandb")}) == 2
    assert events_of(tmp_path) == {"loss": [(1, 10), (2, 20)]}


def test_loggers_that_cannot_start_only_warn(tmp_path, caplog):
    (tmp_path / "tensorboard").touch()
    (tmp_path / "wandb.jsonl").write_text("broken\n")
    take_steps(RunLogger(tmp_path), config_with(tensorboard=True, wandb=True), 1, 3)
    assert [message.split(" failed: ")[0] for message in caplog.messages] == ["TensorBoard", "Weights & Biases"]
    assert line_of(tmp_path, "Loss") == {2: 2, 3: 3}
    assert "TensorBoard failed" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's device that is always full")
def test_a_logger_whose_disk_fills_up_warns_once_and_holds_nothing_up(tmp_path, caplog):
    run_logger = RunLogger(tmp_path)
    with run_logger.opened(config_with(tensorboard=True), 0), open("/dev/full", "wb") as full:  # noqa: PTH123
        (file,) = tmp_path.glob("tensorboard/*")
        (held,) = (it for it in Path("/proc/self/fd").iterdir() if it.resolve() == file)
        os.dup2(full.fileno(), int(held.name))
        for step in range(1, 300):
            run_logger.log("metrics", step, [{"loss": 1.0}])
    assert caplog.messages == ["TensorBoard failed: No space left on device. Training goes on without it."]
    assert len(line_of(tmp_path, "Loss")) == 299


@pytest.mark.parametrize(("key", "package"), [("wandb", "wandb"), ("tensorboard", "tensorboardX")])
def test_a_missing_package_is_an_error_before_the_model_is_looked_for(job, monkeypatch, capsys, key, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert train.main(["--config", "job.yaml", "model.path=./absent", f"monitoring.{key}=true"]) == 1
    assert f"monitoring.{key} is true, but {package} is not installed. Run: pip install" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings", [{"project": "a"}, {"wandb": True, "project": "a/b"}, {"groups": 0, "groups_every": 2}]
)
def test_settings_that_cannot_work_are_refused(settings):
    with pytest.raises(ConfigError, match=f"monitoring.{list(settings)[-1]}"):
        config_with(**settings)
