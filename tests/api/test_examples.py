"""The notebooks and docs/python.md, as they are, in a folder where their model's Hub id names a tiny one."""

import re
import shutil
from pathlib import Path

import nbclient
import nbformat
import pytest

from tests import tiny


@pytest.fixture(autouse=True)
def _folder(tiny_model, tmp_path, monkeypatch):
    shutil.copytree(tiny_model, tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tiny.ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))


@pytest.mark.long
@pytest.mark.parametrize("file", sorted(tiny.ROOT.glob("examples/*.ipynb")), ids=lambda file: file.stem)
def test_a_notebook_is_stored_bare_and_runs_to_a_shorter_answer(file):
    notebook = nbformat.read(file, as_version=4)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    nbclient.execute(notebook, timeout=600, startup_timeout=300)
    shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", ())]
    assert any("application/vnd.plotly.v1+json" in it for it in shown)
    assert any("<th" in it.get("text/html", "") and "brief" in it["text/html"] for it in shown)
    histories = [[it for it in tiny.read_metrics(run) if it["step"]] for run in Path("runs").iterdir()]
    assert histories and all(it[-1]["reward/brief"] > it[0]["reward/brief"] for it in histories)


def test_the_samples_of_the_page_run():
    namespace = {"__name__": "__main__"}
    for sample in re.findall(r"```python\n(.*?)```", (tiny.ROOT / "docs/python.md").read_text(), re.S):
        exec(sample, namespace)
    assert [line["step"] for line in namespace["trainer"].history] == list(range(1, 26))
