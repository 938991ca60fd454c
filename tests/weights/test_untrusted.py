"""A model or a run from a stranger is data. Each trap here would leave the file `sprung` if it were run."""

import pickle
import shutil
from pathlib import Path

import pytest

from jaxrl import generate, train
from tests import tiny

pytestmark = pytest.mark.usefixtures("job")


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


def pickled_weights(model):
    (model / "model.safetensors").unlink()
    (model / "pytorch_model.bin").write_bytes(pickle.dumps(Trap()))
    return "reads only safetensors"


def tokenizer_code(model):
    (model / "mine.py").write_text("open('sprung', 'w')\nclass Mine: pass")
    tiny.edit_json(
        model / "tokenizer_config.json", tokenizer_class="Mine", auto_map={"AutoTokenizer": ["mine.Mine"] * 2}
    )
    return ""


def template_code(model):
    (model / "chat_template.jinja").write_text("{{ cycler.__init__.__globals__.__builtins__.open('sprung', 'w') }}")
    return "template"


def index_that_leaves(model):
    (model / "model.safetensors").rename("outside.safetensors")
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../outside.safetensors"}}')
    return "only files beside it"


@pytest.mark.parametrize("lay", [pickled_weights, tokenizer_code, template_code, index_that_leaves])
def test_nothing_in_a_model_is_run(job, tiny_model, capsys, lay):
    refusal = lay(shutil.copytree(tiny_model, job / "model"))
    status = generate.main(["model", "a b", "--max-new-tokens", "1"])
    assert not (job / "sprung").exists()
    assert not refusal or (status == 1 and refusal in capsys.readouterr().err)


def test_nothing_in_a_checkpoint_is_run(job, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(tiny.ROOT / "tests/stored/format_1", job / "stored", symlinks=True))
    config, command = Path("run/checkpoints/2/config.yaml"), ["--config", "job.yaml", "run={dir: next, init_from: run}"]
    config.write_text("model: !!python/object/apply:builtins.open [sprung, w]")
    assert train.main(command) == 1
    assert ("not valid YAML" in capsys.readouterr().err, Path("sprung").exists()) == (True, False)
