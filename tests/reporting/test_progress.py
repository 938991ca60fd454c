"""Slow tasks and steps show their progress in a terminal and in a log, and quick ones stay quiet."""

import io
import json
import re
import time

import pytest
import rich
from rich.console import Console

from jaxrl import evaluate, progress
from jaxrl.progress import BYTES, SlowTask
from jaxrl.reporting import console
from tests import tiny

STEP = {"step": 1, "time/step": 2.0, "speed/tokens_per_second": 1234.0, "reward/mean": 0.5}
STEP |= {"completion/length": 17.25, "completion/truncated": 0.25, "kl": 0.0123}


@pytest.fixture
def slow(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_TO_LINE", 0)
    monkeypatch.setattr(progress, "SECONDS_TO_BAR", 0)


@pytest.fixture
def terminal(monkeypatch):
    screen = io.StringIO()
    options = {"force_terminal": True, "force_interactive": True, "color_system": None, "_environ": {"TERM": "xterm"}}
    monkeypatch.setattr(rich, "_console", Console(file=screen, width=80, **options))
    return screen


def count_to(total, unit="rows"):
    with SlowTask("Reading [a]", total, unit) as task:
        for _ in range(total):
            task.advance()


def test_a_quick_task_shows_nothing(capsys):
    count_to(3)
    assert capsys.readouterr() == ("", "")


def test_a_log_gets_a_plain_line_and_not_one_for_each_item(slow, capsys):
    count_to(2000)
    count_to(2000, BYTES)
    assert capsys.readouterr() == ("", "Reading [a]: 1 of 2,000 rows\nReading [a]: 1 byte of 2.0 kB\n")


def test_a_quiet_host_shows_nothing(slow, capsys, monkeypatch):
    monkeypatch.setattr(rich.get_console(), "quiet", True)
    count_to(3)
    assert capsys.readouterr() == ("", "")


def test_a_narrow_terminal_shows_a_task_under_all_of_the_steps_figures(slow, terminal):
    with console.progress(0, 31) as show_step, SlowTask("Reading [a]", 3, "rows") as task:
        show_step([STEP], 31, True)
        task.advance()
        deadline = time.monotonic() + 30
        while "Reading" not in terminal.getvalue() and time.monotonic() < deadline:  # A thread draws the bars.
            time.sleep(0.05)
    assert all(text in terminal.getvalue() for text in ("Reading [a]", "1 of 3 rows", "1/31", "KL 0.0123", "0:01:00"))


def test_loading_tokenising_and_evaluating_each_say_how_far_they_are(slow, tiny_model, tmp_path, capsys):
    rows = [{"prompt": " ".join("abcde"[: index % 5 + 1]), "answer": "a"} for index in range(12)]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = [f"model.path={tiny_model}", f"data.eval={tmp_path}/rows.jsonl", f"run.dir={tmp_path}/run"]
    assert evaluate.main([*settings, "rollout.max_new_tokens=4"]) == 0
    lines = r"Tokenising: 1 of 12 rows\nLoading weights: 1 of \d+ tensors\nEvaluating: \d+ of 12 prompts\n"
    assert re.fullmatch(lines, capsys.readouterr().err)


def test_a_validation_loss_says_how_far_it_is(slow, job, capsys):
    trainer = tiny.make_trainer("algorithm.name=sft", "data.eval=train.jsonl")
    trainer.validate(trainer.job)
    assert "Measuring the loss: 4 of 22 rows\n" in capsys.readouterr().err


@pytest.mark.parity
def test_a_download_says_how_far_it_is(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    script = "from jaxrl import progress; from jaxrl.weights import hub; progress.SECONDS_TO_LINE = 0\n"
    result = tiny.python("-c", script + "hub.download('HuggingFaceTB/SmolLM2-135M-Instruct', ('model.safetensors',))")
    assert re.search(r"^Downloading HuggingFaceTB/SmolLM2-135M-Instruct: .+ of .+$", result.stderr, re.MULTILINE)


def test_a_steps_line_has_its_figures(capsys):
    with console.progress(0, 31) as show_step:
        show_step([STEP], 31, True)
    figures = "reward 0.500  length 17.2  cut off 25%  KL 0.0123  2.0 s/step  1,234 tokens/s  0:01:00 left"
    assert capsys.readouterr().out.strip() == f"step 1/31  {figures}"
