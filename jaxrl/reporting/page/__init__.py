"""Writes `report.html`: one file with its data, its style and Plotly inside, for one run or several."""

import datetime
import functools
import importlib.resources
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from jaxrl.display import printable
from jaxrl.reporting.change_log import labels_by_step
from jaxrl.reporting.curves import COLOURS, main_charts, plain, traces
from jaxrl.reporting.page.tables import config_sections, headlines, summary
from jaxrl.reporting.record import RunRecord

_PLOTLY = "<!-- plotly -->"
# A reward can log a metric for each of thousands of sources.
_MAX_OTHER_CHARTS = 120


def write_report(runs: Sequence[RunRecord], file: Path) -> None:
    """Replaces `file` atomically, so that a reader gets a whole report. The runs' names have to differ."""
    before, _, after = _render(runs).partition(_PLOTLY)
    unfinished = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        with unfinished.open("wb") as stream:
            stream.writelines([before.encode(), b"<script>", _plotly(), b"</script>", after.encode()])
        unfinished.replace(file)
    finally:
        unfinished.unlink(missing_ok=True)


def _render(runs: Sequence[RunRecord]) -> str:
    keys = list(dict.fromkeys(key for run in runs for key in run.history.columns))
    main = main_charts(keys)
    parts = main.get("Reward parts", [])
    columns = [run.history.columns for run in runs]
    if len(parts) == 1 and all(metrics.get(parts[0]) == metrics.get("reward/mean") for metrics in columns):
        del main["Reward parts"]  # It would be the same chart twice.
    shown = {key for chart_keys in main.values() for key in chart_keys}
    others = sorted(key for key in keys if key not in shown and not key.endswith("_stderr"))
    data = {
        "charts": _charts(main, runs),
        "otherCharts": _charts({key: [key] for key in others[:_MAX_OTHER_CHARTS]}, runs),
        "groups": [[run.groups[step] for step in sorted(run.groups)] for run in runs],
    }
    return _template().render(
        runs=runs,
        colours=[COLOURS[index % len(COLOURS)] for index in range(len(runs))],
        summaries=list(map(summary, runs)),
        headlines=headlines(runs),
        warnings=[(index, step, text) for index, run in enumerate(runs) for text, step in dict(run.warnings).items()],
        sections=config_sections(runs),
        other_count=len(others),
        data=data,
        # With no `<` in it, no text can end the element that holds it.
        data_json=json.dumps(data, separators=(",", ":")).replace("<", r"\u003c"),
        written=datetime.datetime.now().astimezone().strftime("%Y-%m-%d %H:%M:%S %Z"),
    )


def _charts(keys_by_title: Mapping[str, Sequence[str]], runs: Sequence[RunRecord]) -> list[dict[str, Any]]:
    histories = {run.name: run.history for run in runs}
    stages = [[plain(name), step] for name, step in runs[0].history.stages.items()] if len(runs) == 1 else []
    changes = [
        [plain(label if len(runs) == 1 else f"{run.name}: {label}"), step]
        for run in runs
        for step, label in labels_by_step(run.changes).items()
    ]
    return [
        {
            "title": printable(title),
            "traces": list(traces(keys, histories)),
            "hasLegend": len(keys) > 1,
            # The first step, which compiles, would flatten the rest.
            "isLogarithmic": keys[0].startswith("time/"),
            "stages": stages,
            "changes": changes,
        }
        for title, keys in keys_by_title.items()
    ]


@functools.cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader(__name__, "")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["printable"] = printable
    return environment.get_template("report.html")


@functools.cache
def _plotly() -> bytes:
    return (importlib.resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()
