"""Groups metrics into charts and builds their Plotly traces, for the report and for notebooks."""

import html
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxrl.display import printable
from jaxrl.errors import DataError, suggest
from jaxrl.reporting.history import Curve, MetricHistory

if TYPE_CHECKING:
    import plotly.graph_objects

COLOURS = ("#2f6fde", "#e8710a", "#1a9e77", "#c2418f", "#7c5cd6", "#a8860b", "#12a0c0", "#d8433b", "#6b7785")
_DASHES = ("solid", "dot", "dash", "dashdot", "longdash", "longdashdot")
# A title, and a pattern for the keys of that chart.
_CHARTS = {
    "Reward": r"reward/mean",
    "Reward parts": r"reward/(?!(mean|std|unscored|tied_groups)$).+",
    "Evaluation": r"eval/(accuracy|(mean|pass)@\d+)",
    "Evaluation by reward": r"eval/reward/.+",
    "Evaluation by set": r"eval/(?!reward/).+/accuracy",
    "Validation": r"validation/(loss|reward)",
    "Evaluation loss": r"eval/((?!reward/).+/)?loss",
    "Pairs ranked right": r"pairs/accuracy",
    "Cross-entropy": r"(pretrain/)?cross_entropy",
    "KL": r"kl|teacher_(kl|divergence)",
    "Entropy": r"entropy",
    "Length in tokens": r"completion/length|eval/length",
    "Tied groups and cut-off completions": r"reward/tied_groups|completion/truncated",
    "Loss": r"(critic/)?loss",
    "Gradient norm": r"(critic/)?grad_norm",
    "Seconds per phase": r"time/.+",
}


def main_charts(keys: Collection[str]) -> dict[str, list[str]]:
    """Returns the keys of each chart that has any, by its title."""
    charts = {title: [key for key in keys if re.fullmatch(pattern, key)] for title, pattern in _CHARTS.items()}
    if charts["Evaluation"]:
        del charts["Evaluation by reward"]  # It stands in where there is no accuracy.
    return {title: chart_keys for title, chart_keys in charts.items() if chart_keys}


def traces(keys: Sequence[str], runs: Mapping[str, MetricHistory]) -> Iterator[dict[str, Any]]:
    """Yields the Plotly traces of one chart.

    One run's keys differ by colour. Several runs have a colour each, and their keys differ by dashes.
    """
    for (run_index, (name, history)), (key_index, key) in itertools.product(enumerate(runs.items()), enumerate(keys)):
        if key not in history.columns:
            continue
        if len(runs) == 1:
            label = key
            colour = key_index
            dash = key_index // len(COLOURS)
        else:
            label = f"{name}: {key}" if len(keys) > 1 else name
            colour = run_index
            dash = key_index
        line = {"color": COLOURS[colour % len(COLOURS)], "dash": _DASHES[dash % len(_DASHES)], "width": 1.8}
        common = {"type": "scatter", "name": plain(label), "legendgroup": f"{run_index} {key_index}", "meta": run_index}
        yield from (common | trace for trace in _curve_traces(history.curve(key), line))


def plain(text: str) -> str:
    """Escapes a label, since Plotly reads HTML tags in labels, links among them."""
    return html.escape(printable(text), quote=False)


def _curve_traces(curve: Curve, line: dict[str, Any]) -> Iterator[dict[str, Any]]:
    steps = curve.steps.astype(int).tolist()
    if curve.band is not None:
        outline = {"x": steps + steps[::-1], "y": _rounded(curve.band[0]) + _rounded(curve.band[1])[::-1]}
        style = {"mode": "none", "fill": "toself", "fillcolor": line["color"], "opacity": 0.15}
        yield outline | style | {"hoverinfo": "skip", "showlegend": False}
    mode = "lines+markers" if len(steps) <= 20 else "lines"
    yield {"x": steps, "y": _rounded(curve.values), "mode": mode, "line": line, "marker": {"size": 5}}


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.6g}") for value in values.tolist()]


def plot_history(
    history: Sequence[Mapping[str, float]], keys: Sequence[str] | None = None
) -> "plotly.graph_objects.Figure":
    """Returns a Plotly figure with a chart for each of `keys`, or by default with the report's main charts."""
    from plotly.subplots import make_subplots

    metrics = MetricHistory(history)
    if not metrics.columns:
        raise DataError("There is nothing to plot, since the history is empty. Train for a step first.")
    keys = [keys] if isinstance(keys, str) else keys
    for key in keys or ():
        if key not in metrics.columns:
            raise DataError(f"The history has no metric {key!r}. {suggest(str(key), metrics.columns)}")
    default_charts = {} if keys else main_charts(metrics.columns)
    charts = default_charts or {key: [key] for key in keys or metrics.columns}
    columns = min(len(charts), 2)
    rows = -(-len(charts) // columns)
    figure = make_subplots(rows, columns, subplot_titles=list(map(plain, charts)), vertical_spacing=0.34 / rows)
    for index, chart_keys in enumerate(charts.values()):
        row = index // columns + 1
        column = index % columns + 1
        legend = f"legend{index + 2}"
        axes = figure.get_subplot(row, column)
        position = {"x": axes.xaxis.domain[0], "y": axes.yaxis.domain[0] - 0.07 / rows, "yanchor": "top"}
        figure.layout[legend] = position | {"orientation": "h", "font": {"size": 10}, "visible": len(chart_keys) > 1}
        for trace in traces(chart_keys, {"": metrics}):
            figure.add_trace(trace | {"legend": legend}, row, column)
    figure.update_annotations(font_size=13)
    margin = {"l": 50, "r": 20, "t": 40, "b": 50}
    return figure.update_layout(template="plotly_white", height=60 + 260 * rows, hovermode="x unified", margin=margin)
