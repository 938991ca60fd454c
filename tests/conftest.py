import gc
import os
import subprocess
import sys
import tempfile

import hypothesis
import pytest
import yaml

# Compiled programs go to a cache of the test run's own, which its subprocesses share.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory()
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _cache.name
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.2"

# Where the optimiser is off, XLA's older code generator halves the time to compile. A flag that XLA does not know ends
# the process, so another process tries it first.
if os.environ.get("JAX_DISABLE_MOST_OPTIMIZATIONS") and "XLA_FLAGS" not in os.environ:
    _flags = {"XLA_FLAGS": "--xla_cpu_use_fusion_emitters=false"}
    _probe = [sys.executable, "-c", "import jax; jax.numpy.ones(2).sum()"]
    if subprocess.run(_probe, env=os.environ | _flags, capture_output=True).returncode == 0:
        os.environ.update(_flags)

from tests import tiny

# Tracing makes many short-lived objects, and collecting them less often saves a tenth of the time.
gc.set_threshold(200_000, 50, 100)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def job(tiny_model, tmp_path, monkeypatch):
    """A folder, made the current one, with `job.yaml` and all that it names."""
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "train.jsonl", tiny.ROWS)
    tiny.write_rows(tmp_path / "eval.jsonl", tiny.ROWS[:6])
    config = {
        "model": {"path": str(tiny_model), "dtype": "float32"},
        "data": {"train": "train.jsonl"},
        "rewards": [{"name": "tests.tiny:share_of_vowels"}],
        "rollout": {"prompts": 4, "group_size": 4, "max_new_tokens": 8, "temperature": 0.7},
        "optimizer": {"learning_rate": 0.01},
        "run": {"dir": "run", "steps": 3},
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config))
    return tmp_path
