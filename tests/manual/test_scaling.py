"""The figures in docs/scaling.md are those that `--dry-run` gives today."""

import re
import shutil
from pathlib import Path

import pytest

from jaxrl import train
from tests import tiny

PAGE = (tiny.ROOT / "docs/scaling.md").read_text()
ROWS = re.findall(r"^\| `(\S+)` \| (\d+) \S (\d+) \|[ `]*(.*?)[ `]*\| (.*) \|$", PAGE, re.M)


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    def printed(model, devices, gib, settings):
        monkeypatch.chdir(tmp_path)
        Path(model).mkdir(parents=True)
        shutil.copy(tiny.published_config(Path(model).name), Path(model, "config.json"))
        job = f"model.path={model} rollout.prompts=64 rollout.max_new_tokens=4096 {settings}"
        status = train.main([*job.split(), "--dry-run", "--devices", devices, "--device-gib", gib])
        printed = "".join(capsys.readouterr())
        assert status == ("It fits." not in printed)
        return printed

    return printed


def test_the_sample_output_is_real(plan):
    assert len({model for model, *_ in ROWS}) == 3
    assert re.search(r"```text\n(Plan for.*?)```", PAGE, re.S)[1] in plan(*ROWS[0][:4])


@pytest.mark.long
def test_the_sample_advice_is_real(plan):
    assert re.search(r"```text\n(error: .*?)```", PAGE, re.S)[1] in plan(
        "Qwen/Qwen3-30B-A3B", "8", "80", "mesh.expert=8"
    )


@pytest.mark.parametrize("row", ROWS, ids=lambda row: " ".join(row[:4]))
def test_a_row_of_the_table_is_current(plan, row):
    printed = plan(*row[:4])
    totals = [f"{float(total):.1f}" for total in re.findall(r"\.\d\d +(\d+\.\d\d)$", printed, re.M)]
    assert " | ".join([*totals, "yes" if "It fits." in printed else "no"]) == row[4]
    assert ("`mesh.expert=8`" in printed) == (float(totals[1]) > 200)
