import math

import numpy as np
import pytest

from jaxrl.errors import DataError
from jaxrl.reporting.curves import plot_history

HISTORY = [
    {"step": 0, "eval/accuracy": 0.25, "eval/accuracy_stderr": 0.125},
    {"step": 1, "reward/mean": 0.5, "reward/brevity": 2, "reward/std": 9.0, "kl": math.nan},
    {"step": 2, "reward/mean": np.float32(0.75), "kl": 0.1, "eval/accuracy": 0.5, "eval/accuracy_stderr": 0.25},
]


def lines(figure):
    return {trace.name: list(zip(trace.x, trace.y, strict=True)) for trace in figure.data if not trace.fill}


def test_each_metric_is_drawn_at_the_steps_that_have_it():
    figure = plot_history(HISTORY)
    assert lines(figure) == {
        "reward/mean": [(1, 0.5), (2, 0.75)],
        "reward/brevity": [(1, 2)],
        "eval/accuracy": [(0, 0.25), (2, 0.5)],
        "kl": [(2, 0.1)],
    }
    assert [trace.y for trace in figure.data if trace.fill] == [(0.125, 0.25, 0.75, 0.375)]


def test_a_run_on_pairs_shows_its_evaluation_loss_and_how_many_it_ranks_right():
    history = [{"step": 1, "eval/loss": 0.5, "eval/loss_rows": 9, "pairs/accuracy": 0.75, "pairs/margin": 2}]
    assert lines(plot_history(history)) == {"eval/loss": [(1, 0.5)], "pairs/accuracy": [(1, 0.75)]}


def test_keys_choose_the_charts_and_without_a_main_chart_every_metric_has_one():
    assert lines(plot_history(HISTORY, ["reward/std"])) == {"reward/std": [(1, 9)]}
    assert lines(plot_history([{"step": 1, "mine": 3}, {"step": 2, "mine": 4}])) == {"mine": [(1, 3), (2, 4)]}


def test_an_unknown_key_and_an_empty_history_are_explained():
    with pytest.raises(DataError, match="Did you mean reward/mean"):
        plot_history(HISTORY, ["reward/maen"])
    with pytest.raises(DataError, match="history is empty"):
        plot_history([])


def test_a_long_history_is_thinned_and_keeps_its_ends_and_its_spike():
    history = [{"step": step, "loss": 1e6 if step == 7777 else step} for step in range(1, 20_001)]
    band, line = plot_history(history).data
    assert len(line.x) == 500 and max(band.y) == 1e6
    assert (line.x[0], line.y[0], line.x[-1], line.y[-1]) == (1, 1, 20_000, 20_000)
    assert sum(abs(x - y) > 1 for x, y in zip(line.x, line.y, strict=True)) == 1
