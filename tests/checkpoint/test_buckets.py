"""A run in a bucket, through the real drivers and a server on loopback."""

import json
import shutil

import pytest

from jaxrl import train
from tests import tiny
from tests.checkpoint import bucket
from tests.sharding.test_multihost import COMMANDS, command

pytestmark = pytest.mark.usefixtures("job")


@pytest.mark.long
def test_a_run_in_a_bucket_resumes_on_another_machine_past_a_damaged_and_a_half_written_checkpoint(job, monkeypatch):
    def run(*commands):
        shutil.rmtree(job / "cache", ignore_errors=True)
        result = tiny.python("-c", COMMANDS, json.dumps(commands))
        assert result.returncode == 0, result.stderr
        return result.stdout + result.stderr

    settings = "run={dir: 'gs://bucket/run', save_every: 1, keep_checkpoints: 2}", "data.eval=eval.jsonl"
    assert train.main(command(*settings, "run={dir: unbroken, steps: 4}")[1:]) == 0
    with bucket.inference_model() as (objects, variables):
        for name, value in (variables | {"XDG_CACHE_HOME": str(job / "cache")}).items():
            monkeypatch.setenv(name, value)
        run(command(*settings))
        objects[max((key for key in objects if "/3/params/" in key), key=lambda key: len(objects[key][1]))] = 0, b"cut"
        objects["run/checkpoints/4/params/left-over"] = 0, b""
        printed = run(command(*settings, "run.steps=4"), ["convert", "gs://bucket/run", "converted", "--to", "hf"])
    assert "is damaged" in printed and "Resuming from step 2" in printed
    assert {name.split("/")[2] for name in objects if name.startswith("run/checkpoints/")} - {""} == {
        "3",
        "3.damaged",
        "4",
    }
    for name in ("metrics.jsonl", "hf/model.safetensors"):
        (job / "fetched" / name).parent.mkdir(exist_ok=True)
        (job / "fetched" / name).write_bytes(objects[f"run/{name}"][1])
    # The first run's last step had an evaluation, but that step is redone.
    assert tiny.read_metrics("fetched", timings=False) == tiny.read_metrics("unbroken", timings=False)
    first, *others = (tiny.bits(tiny.read_tensors(folder)) for folder in ("unbroken/hf", "fetched/hf", "converted"))
    assert others == [first, first]


def test_a_kind_of_store_that_orbax_cannot_write_to_is_refused(capsys):
    assert train.main(command("run.dir=s3://bucket/run")[1:]) == 1
    assert "not a folder or a gs:// bucket" in capsys.readouterr().err
