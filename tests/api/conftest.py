import signal

import pytest

import jaxrl
from tests import tiny


@pytest.fixture
def make(tiny_model, tmp_path, monkeypatch):
    """Builds a trainer from Python values alone, in an empty folder. Its shapes are those of the `job` fixture."""
    monkeypatch.chdir(tmp_path)
    usual = {
        "model": {"path": str(tiny_model), "dtype": "float32"},
        "data": tiny.ROWS,
        "rewards": tiny.share_of_vowels,
        "rollout": {"prompts": 4, "group_size": 4, "max_new_tokens": 8, "temperature": 0.7},
        "optimizer": {"learning_rate": 0.01},
        "run": {"steps": 3},
    }
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda **sections: jaxrl.Trainer(**usual | sections)
    signal.signal(signal.SIGINT, before)
