"""Text that would act if it were taken for markup or for a terminal's commands, and ways to read a report."""

import json
import logging
import re
import string

from jaxrl.config.loading import load_config

ATTACKS = (
    "</script><script>window.attacked=1</script>",
    "<img/src='x'/onerror='window.attacked=1'>",
    "\x1b]0;title\x07\x1b[2J\x9b1m\u202e",
    "<!--<script>{{7*7}}[red]&amp;",
)
SPELLED = (*ATTACKS[:2], r"\x1b]0;title\x07\x1b[2J\x9b1m\u202e", ATTACKS[3])
WORDS = {letter: ATTACKS[at % 4] + letter for at, letter in enumerate(string.ascii_lowercase)}
SECRET = "hunter2"


def worded(letters):
    return " ".join(WORDS[letter] for letter in letters.split())


def spelled(text):
    return text.replace(ATTACKS[2], SPELLED[2])


def even_ids(completion_ids, log_metric):
    log_metric(ATTACKS[1], 1.0)
    logging.getLogger("jaxrl.rewards").warning("https://me:%s@example.com said %s", SECRET, " ".join(ATTACKS))
    return [sum(1 - id_ % 2 for id_ in ids) / 8 for ids in completion_ids]


def config_with(**monitoring):
    return load_config(model="any", monitoring=monitoring)


def data_of(folder):
    """What a report's script draws from."""
    text = (folder / "report.html").read_text(encoding="utf-8")
    data = json.loads(re.search(r'<script id="data" type="application/json">(.*?)</script>', text)[1])
    return data | {"groups": [json.loads(group) for step in data["groups"][0] for group in step]}


def line_of(folder, title):
    (chart,) = (chart for chart in data_of(folder)["charts"] if chart["title"] == title)
    return dict(zip(chart["traces"][-1]["x"], chart["traces"][-1]["y"], strict=True))
