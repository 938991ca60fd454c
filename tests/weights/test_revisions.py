"""Hub models whose branches move, in a cache of the test's own that the Hub's client reads offline."""

import json
import shutil
import uuid
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import yaml

import jaxrl
from jaxrl import evaluate, train
from tests import tiny

FIRST, SECOND = "a" * 40, "b" * 40
SFT = "algorithm.name=sft", "run.steps=1"


class Repository:
    """Has two commits with different weights. Every branch starts at the first."""

    def __init__(self, cache, model):
        self.name = f"someone/{uuid.uuid4().hex}"
        self.folder = cache / f"models--{self.name.replace('/', '--')}"
        for commit in (FIRST, SECOND):
            shutil.copytree(model, self.snapshot(commit))
        doubled = {name: 2 * tensor for name, tensor in tiny.read_tensors(model).items()}
        safetensors.numpy.save_file(doubled, self.snapshot(SECOND) / "model.safetensors")
        (self.folder / "refs").mkdir()
        for branch in ("main", "dev"):
            (self.folder / "refs" / branch).write_text(FIRST)
        (self.folder / "refs/v2").write_text(SECOND)

    def snapshot(self, commit):
        return self.folder / "snapshots" / commit

    def move_branches(self):
        from jaxrl.weights import hub

        for branch in ("main", "dev"):
            (self.folder / "refs" / branch).write_text(SECOND)
        hub._snapshot.cache_clear()  # As in a new process.


@pytest.fixture
def repository(job, tiny_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(job / "cache"))
    return Repository(job / "cache", tiny_model)


def main(*arguments):
    return train.main(["--config", "job.yaml", *arguments])


def stored():
    return yaml.safe_load(Path("run/config.yaml").read_text())


def weights(path):
    return tiny.flat(jaxrl.load(path)[1])


def test_a_revision_chooses_the_weights(repository):
    want = weights(repository.snapshot(SECOND))
    np.testing.assert_array_equal(weights(f"{repository.name}@v2"), want)
    assert main(*SFT, f"model.path={repository.name}", "model.revision=v2", "optimizer.learning_rate=0") == 0
    np.testing.assert_array_equal(weights("run/hf"), want)
    assert stored()["model"]["revision"] == SECOND


@pytest.mark.parametrize("revision", ["null", "dev"])
def test_a_run_its_checkpoint_and_its_adapter_stay_on_their_commit(repository, capsys, revision):
    settings = *SFT, f"model.path={repository.name}", f"model.revision={revision}", "lora.rank=2"
    assert main(*settings) == 0
    repository.move_branches()
    assert main(*settings, "run.steps=2") == 0
    assert (stored()["model"]["path"], stored()["model"]["revision"]) == (repository.name, FIRST)
    assert train.main(["--config", "run/config.yaml", "run.steps=3"]) == 0
    assert main(*settings, "run.steps=4") == 0
    np.testing.assert_array_equal(weights("run/checkpoints/4"), weights("run/hf"))
    adapter = json.loads(Path("run/adapter/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (repository.name, FIRST)
    assert main(*settings, "run.steps=5", "model.revision=v2") == 1
    assert f"model.revision was '{FIRST}' and is now '{SECOND}'" in capsys.readouterr().err


def test_the_other_models_of_a_run_stay_on_their_commits_too(repository):
    settings = "algorithm.name=distill", f"teacher.path={repository.name}"
    assert main(*settings, "run.steps=1") == 0
    repository.move_branches()
    assert main(*settings, "run.steps=2") == 0
    assert stored()["teacher"]["path"] == f"{repository.name}@{FIRST}"


def test_a_run_that_recorded_no_commit_resumes_and_can_be_given_one(repository, capsys):
    settings = *SFT, f"model.path={repository.name}"
    assert main(*settings) == 0
    Path("run/revisions.json").unlink()
    for file in Path("run").rglob("config.yaml"):
        file.write_text(file.read_text().replace(f"  revision: {FIRST}\n", ""))
    assert main(*settings, "run.steps=2") == 0
    repository.move_branches()
    assert main(*settings, "run.steps=3") == 1
    assert "other files: model.path" in capsys.readouterr().err
    assert main(*settings, "run.steps=3", f"model.revision={FIRST}") == 0


def test_a_revision_that_cannot_apply_is_refused(repository, capsys):
    for settings, message in [
        (["model.revision=dev"], "is no Hub id"),
        ([f"model.path={repository.name}", "model.revision=absent"], "no such model at revision absent"),
        ([f"model.path={repository.name}@v2", "model.revision=dev"], "Give one of them"),
    ]:
        assert main(*settings) == 1
        assert message in capsys.readouterr().err


@pytest.mark.long
def test_a_memory_stays_on_the_commits_of_its_models(repository):
    settings = [f"model.path={repository.name}", f"memory.weaver={repository.name}@dev", "data.train=train.jsonl"]
    settings += ["run.dir=run", "rollout.max_new_tokens=4"]
    assert train.main([*settings, "memory.stages={weaver_sft: {run: {steps: 1}}}"]) == 0
    repository.move_branches()
    assert train.main([*settings, "memory.stages={weaver_sft: {run: {steps: 2}}}"]) == 0
    assert evaluate.main([*settings, "model.path=run", "data.eval=eval.jsonl"]) == 0
    described = json.loads(Path("run/memory/memory.json").read_text())
    assert described["reasoner"] == described["shape"]["weaver"] == f"{repository.name}@{FIRST}"


@pytest.mark.parametrize(
    ("overrides", "revision"),
    [([], FIRST), (["model.path=org/other"], None), (["model.revision=v2", "model.path=org/other"], "v2")],
)
def test_a_files_revision_does_not_go_with_another_model(job, overrides, revision):
    (job / "pinned.yaml").write_text(yaml.safe_dump({"model": {"path": "org/first", "revision": FIRST}}))
    assert jaxrl.load_config("pinned.yaml", overrides).model.revision == revision
