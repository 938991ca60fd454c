"""The wheel, built from the source archive, installed and used outside the checkout."""

import os
import subprocess
import sys
import tarfile

import pytest
import yaml

from tests import tiny


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, tiny.ROOT)
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-compile"
    run(*pip, "--target", folder / "site", *folder.glob("*.whl"))
    return folder


def test_the_source_archive_holds_no_junk_and_the_data_keeps_its_credit(built):
    with tarfile.open(next(built.glob("*.tar.gz"))) as archive:
        parts = {part for name in archive.getnames() for part in name.split("/")}
    assert {part for part in parts if part.startswith(".") or part in ("runs", "__pycache__")} == {".gitignore"}
    assert "CLINC150" in (built / "site/jaxrl/shipped/data/quickstart/README.md").read_text()


def test_the_installed_command_trains_the_quick_start_without_torch(built, tmp_path):
    model = tiny.write_model(tmp_path / "model", tiny.TEMPLATE.replace("'user',", "'system', 'user',"))
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    (tmp_path / "mine.py").write_text("def length(completion_ids): return list(map(len, completion_ids))")
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(built / "site"), str(tmp_path / "blocked")])}
    command = built / "site/bin/jaxrl", "train"
    assert run(*command, "--help", env=env).stdout.startswith("usage: jaxrl train ")
    settings = f"model.path={model}", "rewards=[exact_match, mine:length]", "run.steps=2", "data.max_eval_rows=8"
    result = run(*command, "--config", "quickstart", *settings, cwd=tmp_path, env=env)
    assert "step 2/2" in result.stdout
    assert "on 1,024 prompts" in result.stdout
    assert not {"\x1b", "\r"} & set(result.stdout + result.stderr), "a log file gets plain lines"
    assert "PyTorch" not in result.stderr
    assert (tmp_path / "runs/quickstart/hf/model.safetensors").exists()
    assert (tmp_path / "runs/quickstart/report.html").exists(), "the page's own files are in the wheel"
    used = yaml.safe_load((tmp_path / "runs/quickstart/config.yaml").read_text())["data"]["train"]
    assert used.startswith(str(built / "site"))


def test_the_installed_command_names_our_key_for_one_of_trls(built, tmp_path):
    command = [built / "site/bin/jaxrl", "train", "num_generations=4"]
    env = os.environ | {"PYTHONPATH": str(built / "site")}
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=env)
    assert "Did you mean rollout.group_size?" in result.stderr
