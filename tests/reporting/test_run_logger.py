"""When the report is written, and what it keeps of a long run."""

import itertools
import logging
import signal
import types

import pytest

from jaxrl.errors import RewardError, Stopped
from jaxrl.reporting import log_file, monitor
from jaxrl.reporting.groups import MAX_STEPS
from jaxrl.training.run_logger import RunLogger
from tests.reporting.hostile import ATTACKS, SPELLED, config_with, data_of, line_of

logger = logging.getLogger("jaxrl.anywhere")
GROUP = {"prompt": [["user", "half a pair: \ud800"]], "size": 1, "completions": []}


@pytest.mark.parametrize("end", [Stopped(signal.SIGTERM), RewardError("down")])
def test_the_report_is_there_after_one_step_and_is_current_however_the_run_ends(tmp_path, monkeypatch, end):
    """By this clock a report takes a second to write, so the next can wait."""
    monkeypatch.setattr(monitor, "time", types.SimpleNamespace(monotonic=itertools.count().__next__))
    run_logger = RunLogger(tmp_path)
    with pytest.raises(type(end)), run_logger.opened(config_with(), 0):
        run_logger.log("metrics", 1, [{"kl": 0.5}])
        assert line_of(tmp_path, "KL") == {1: 0.5}
        run_logger.log("metrics", 2, [{"kl": 0.25}])
        assert line_of(tmp_path, "KL") == {1: 0.5}, "it is too soon for another"
        raise end
    assert line_of(tmp_path, "KL") == {1: 0.5, 2: 0.25}


def test_a_long_run_keeps_its_report_fresh_and_small(tmp_path, monkeypatch):
    """Steps of 0.1 s, on a clock by which nothing else takes time."""
    run_logger, config, clock, sizes = RunLogger(tmp_path), config_with(), types.SimpleNamespace(now=0.0), {}
    monkeypatch.setattr(monitor, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    with run_logger.opened(config, 0):
        for step in range(1, 10_001):
            clock.now = 100 + step / 10
            run_logger.log("groups", step, [GROUP] * config.monitoring.shows_groups_at(step))
            run_logger.log("metrics", step, [{"kl": 0.5}])
            file = (tmp_path / "report.html").stat()
            sizes.setdefault((file.st_ino, file.st_mtime_ns), (step, file.st_size))
    steps = [step for step, _ in sizes.values()]
    assert 20 < len(steps) < 40 and steps[-1] - steps[-2] == pytest.approx(600, abs=2)
    later = [size for step, size in sizes.values() if step > 2000]
    assert max(later) - min(later) < 2000
    assert len(log_file.read(tmp_path / "groups.jsonl")) == 89
    shown = [group["step"] for group in data_of(tmp_path)["groups"]]
    assert (len(shown), shown[0], shown[-1]) == (MAX_STEPS, 1, 9216)
    assert sum(step > 1000 for step in shown) > MAX_STEPS // 2


def test_a_report_that_cannot_be_written_warns_once_and_leaves_nothing_behind(tmp_path, caplog):
    (tmp_path / "report.html").mkdir()
    run_logger = RunLogger(tmp_path)
    with run_logger.opened(config_with(), 0):
        run_logger.log("metrics", 1, [{"kl": 0.5}])
    assert caplog.messages == [f"Cannot write {tmp_path / 'report.html'}: Is a directory. Training goes on."]
    assert {file.name for file in tmp_path.iterdir()} == {"report.html", "metrics.jsonl", "warnings.jsonl"}


def test_warnings_are_kept_once_through_a_resume_and_not_through_a_new_start(tmp_path):
    def run(start, *messages):
        run_logger = RunLogger(tmp_path)
        logger.warning("early")
        with run_logger.opened(config_with(), start):
            run_logger.log("metrics", start + 1, [{"kl": 0.5}])
            for message in messages:
                logger.warning(message)
        return [(line["step"], line["message"]) for line in log_file.read(tmp_path / "warnings.jsonl")]

    assert run(0, "one", "one") == [(0, "early"), (1, "one")]
    with (tmp_path / "warnings.jsonl").open("a") as file:
        file.write('{"step": 1, "mess')
    assert run(1, "two", "one") == [(0, "early"), (1, "one"), (2, "two")]
    assert run(0) == [(0, "early")]
    assert len(run(1, *map(str, range(500)))) == 100


def test_a_program_without_logging_of_its_own_still_sees_warnings_and_as_text(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(logging.root, "handlers", [])
    RunLogger(tmp_path / "one"), RunLogger(tmp_path / "two")
    logger.warning(ATTACKS[2])
    assert capsys.readouterr().err == SPELLED[2] + "\n"


def test_stages_share_one_report(tmp_path):
    for stage, first_step in (("weaver_sft", 0), ("weaver_grpo", 1)):
        run_logger = RunLogger(tmp_path, stage, first_step)
        with run_logger.opened(config_with(), 0):
            run_logger.log("groups", 1, [GROUP])
            run_logger.log("metrics", 1, [{"loss": first_step}])
    data = data_of(tmp_path)
    assert line_of(tmp_path, "Loss") == {1: 0, 2: 1}
    assert data["charts"][0]["stages"] == [["weaver_sft", 0], ["weaver_grpo", 1]]
    assert [(it["step"], it["prompt"][0][1]) for it in data["groups"]] == [
        (at, r"half a pair: \ud800") for at in (1, 2)
    ]


def test_opening_again_goes_on_from_the_step_that_is_given(tmp_path):
    run_logger, config, lines = RunLogger(tmp_path), config_with(), [{"step": step, "kl": 0.5} for step in range(1, 5)]
    for start in (0, 1, 2, 3, 1, 2):
        with run_logger.opened(config, start) as history:
            assert history == lines[:start] == log_file.read(tmp_path / "metrics.jsonl")
            run_logger.log("metrics", start + 1, [lines[start]])
        assert list(line_of(tmp_path, "KL")) == list(range(1, start + 2))
