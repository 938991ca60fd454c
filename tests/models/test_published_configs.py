"""The published configs, which are not part of the repository. These tests skip without them."""

import shutil

import pytest

from jaxrl import train
from tests import tiny

# As the publishers, or transformers, count them: without a draft head.
PARAMETERS = {
    "SmolLM2-135M-Instruct": 134_515_008,
    "Qwen2.5-0.5B-Instruct": 494_032_768,
    "Qwen2.5-1.5B-Instruct": 1_543_714_304,
    "Qwen3-0.6B": 596_049_920,
    "Qwen3-1.7B": 1_720_574_976,
    "Qwen3-8B": 8_190_735_360,
    "ERNIE-4.5-0.3B-PT": 360_748_032,
    "Qwen3-30B-A3B": 30_532_122_624,
    "Qwen3-30B-A3B-FP8": 30_532_122_624,
    "GLM-4.5-Air": 106_852_245_504,
    "SmolLM3-3B": 3_075_098_624,
    "Ministral-3-3B-Instruct-2512": 3_849_090_048,
    "phi-4": 14_659_507_200,
    "OLMo-2-1124-7B-Instruct": 7_298_617_344,
    "Olmo-3.1-32B-Instruct": 32_233_522_176,
    "Qwen3.5-9B": 9_409_813_744,
    "Qwen3.5-35B-A3B": 35_107_181_936,
    "Qwen3-Next-80B-A3B-Instruct": 79_674_391_296,
    "gemma-4-E2B-it": 5_104_297_504,
    "gemma-4-26B-A4B-it": 25_805_933_872,
    "gpt-oss-20b": 20_914_757_184,
    "Qwen2.5-VL-3B-Instruct": 3_754_622_976,
    "Qwen3-VL-2B-Instruct": 2_127_532_032,
    "Qwen3-VL-30B-A3B-Instruct": 31_070_754_032,
    "ERNIE-4.5-VL-28B-A3B-Base-PT": 29_399_290_880,
}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("name", "count"), PARAMETERS.items())
def test_a_dry_run_plans_each_with_its_parameter_count(capsys, name, count):
    shutil.copy(tiny.published_config(name), "config.json")
    assert train.main(["model.path=.", "--dry-run", "mesh={fsdp: 16, tensor: 8}", "--device-gib=80"]) == 0
    printed = capsys.readouterr().out
    assert f"{count:,} parameters" in printed
    assert "It fits" in printed


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ("gsm8k-qwen3.5-9b-lora", "Qwen3.5-9B"),
        ("gsm8k-gemma-4-e2b-lora", "gemma-4-E2B-it"),
        ("gsm8k-gpt-oss-20b-lora", "gpt-oss-20b"),
    ],
)
def test_a_shipped_config_fits_its_one_card(capsys, config, name):
    shutil.copy(tiny.published_config(name), "config.json")
    without_the_hub = ["model.path=.", "data.train=null", "data.eval=null", "run.eval_every=0", "run.steps=1"]
    assert train.main(["--config", config, *without_the_hub, "--dry-run", "--device-gib=80"]) == 0
    assert "It fits" in capsys.readouterr().out
