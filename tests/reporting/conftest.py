import contextlib
import io
import json
import os
import shutil
import string
import types

import pytest
import yaml

from jaxrl import train
from tests import tiny
from tests.reporting.hostile import WORDS, worded


@pytest.fixture(scope="session", autouse=True)
def offline(tmp_path_factory):
    """Weights & Biases sends nothing, and keeps nothing outside the test's folders."""
    home = str(tmp_path_factory.mktemp("wandb"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        places = dict.fromkeys(("DATA_DIR", "CACHE_DIR", "CONFIG_DIR", "ARTIFACT_DIR"), home)
        for name, value in (places | {"MODE": "offline", "ERROR_REPORTING": "false"}).items():
            patch.setenv(f"WANDB_{name}", value)
        yield


@pytest.fixture(scope="session")
def resumed(tiny_model, tmp_path_factory, offline):
    """A run whose every word is hostile. It took three steps, lost the third, and went on to the fifth."""
    folder = tmp_path_factory.mktemp("resumed")
    tokenizer = json.loads((shutil.copytree(tiny_model, folder / "model") / "tokenizer.json").read_text())
    for letter in string.ascii_lowercase:
        tokenizer["model"]["vocab"][WORDS[letter]] = tokenizer["model"]["vocab"].pop(letter)
    (folder / "model/tokenizer.json").write_text(json.dumps(tokenizer))
    rows = [{"prompt": worded(row["prompt"]), "answer": worded("b c")} for row in tiny.ROWS]
    config = {
        "model": {"path": "model", "dtype": "float32"},
        "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
        "rewards": ["tests.reporting.hostile:even_ids", "tests.tiny:length"],
        "evaluation": {"reward": "even_ids"},
        "rollout": {"prompts": 4, "group_size": 4, "max_new_tokens": 8, "temperature": 0.7},
        "algorithm": {"clip_high": 0.3},
        "optimizer": {"learning_rate": 0.01},
        "trajectories": {"save": 16, "tokens": True},
        "monitoring": {"tensorboard": True, "wandb": True, "entity": "us", "project": "topics", "group": "rates"},
        "run": {"dir": "run", "steps": 3, "save_every": 2},
    }
    tiny.write_rows(folder / "train.jsonl", rows), tiny.write_rows(folder / "eval.jsonl", rows[:6])
    (folder / "job.yaml").write_text(yaml.safe_dump(config))
    printed = io.StringIO()
    with contextlib.chdir(folder), contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
        assert train.main(["--config", "job.yaml"]) == 0
        shutil.rmtree("run/checkpoints/3")
        assert train.main(["--config", "job.yaml", "run.steps=5", "monitoring.name=second"]) == 0
    assert "Resuming from step 2" in printed.getvalue()
    return types.SimpleNamespace(path=folder / "run", printed=printed.getvalue())
