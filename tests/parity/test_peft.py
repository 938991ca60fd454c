"""Adapters, merged models and critics, in PEFT and transformers."""

import numpy as np
import pytest

import jaxrl
from jaxrl import convert, train
from jaxrl.models.decoder import causal_logits
from tests import tiny
from tests.parity.test_transformers import load_whole, logits_of
from tests.training.test_lora import logits_with_adapter, write_noisy_adapter
from tests.weights.test_exports import SHORT, in_bfloat16
from tests.weights.test_published import with_tokenizer

pytestmark = [pytest.mark.parity, pytest.mark.usefixtures("job")]
IDS = [[1, 4, 7, 20, 9, 3, 5, 11]]


def our_logits(*settings):
    trainer = tiny.make_trainer(*settings)
    return causal_logits(trainer.models.policy.model, trainer.state.policy.weights.whole, np.array(IDS))


@pytest.mark.parametrize("targets", ["'*'", "[v_proj, layer_1/mlp]"])
def test_peft_loads_our_adapter_and_transformers_our_merged_model(job, tiny_model, targets):
    from peft import AutoPeftModelForCausalLM

    settings = f"lora={{rank: 4, alpha: 6, dropout: 0.1, targets: {targets}}}"
    assert train.main(["--config", "job.yaml", settings]) == 0
    ours, adapted = our_logits(settings), AutoPeftModelForCausalLM.from_pretrained(job / "run/adapter")
    assert (adapted.peft_config["default"].r, adapted.peft_config["default"].lora_alpha) == (4, 6)
    assert np.abs(ours - logits_of(load_whole(tiny_model), IDS)).max() > 0.05
    np.testing.assert_allclose(logits_of(adapted, IDS), ours, atol=1e-4)
    np.testing.assert_allclose(logits_of(load_whole("run/hf"), IDS), ours, atol=1e-4)


@pytest.mark.parametrize("case", ["phi3_longrope", "mistral3"])
def test_peft_loads_adapters_on_fused_projections_and_beside_a_tower(job, case):
    from peft import PeftModel

    settings = f"model.path={with_tokenizer(job / 'base', case)}", "lora.rank=4", *SHORT
    assert train.main(["--config", "job.yaml", *settings]) == 0
    merged = logits_of(load_whole("run/hf"), IDS)
    assert np.abs(merged - logits_of(load_whole("base"), IDS)).max() > 0.05
    adapted = PeftModel.from_pretrained(load_whole("base"), "run/adapter")
    assert sum("lora_" in name for name in adapted.state_dict()) == len(tiny.read_tensors("run/adapter"))
    np.testing.assert_allclose(logits_of(adapted, IDS), merged, atol=1e-4)


@pytest.mark.parametrize(
    ("case", "targets"),
    [
        *((case, "*") for case in ("qwen3_moe", "qwen3_5_moe_text", "gpt_oss", "gemma4_experts")),
        *((case, "*") for case in ("qwen3_5_text", "qwen3_next", "gemma3_text", "gemma4_shared_keys")),
        ("gpt_oss", ["layer_0/mlp/experts/up", "layer_1/mlp/experts/down"]),
    ],
)
def test_peft_loads_adapters_on_routed_experts_delta_nets_and_gemma(job, case, targets):
    from peft import PeftModel

    tiny.write_recorded(job / "base", case)
    ours = write_noisy_adapter("base", "adapter", targets=targets, dropout=0.1 * (targets == "*"))
    base = load_whole("base")
    assert np.abs(ours - logits_of(base, IDS)).max() > 0.05
    adapted = PeftModel.from_pretrained(base, "adapter")
    assert sum("lora_" in name for name in adapted.state_dict()) == len(tiny.read_tensors("adapter"))
    np.testing.assert_allclose(logits_of(adapted, IDS), ours, atol=1e-4)


@pytest.mark.parametrize("case", ["qwen3_moe", "gpt_oss"])
def test_we_start_from_pefts_adapter_on_routed_experts(job, case):
    from peft import LoraConfig, get_peft_model

    tiny.write_recorded(job / "base", case)
    stacks = ["mlp.experts.down_proj", "0.mlp.experts.gate_up_proj"]
    config = LoraConfig(r=3, lora_alpha=6, target_modules=["v_proj"], target_parameters=stacks, init_lora_weights=False)
    adapted = get_peft_model(load_whole("base"), config)
    adapted.save_pretrained("theirs")
    np.testing.assert_allclose(logits_with_adapter("base", "theirs"), logits_of(adapted, IDS), atol=1e-4)


@pytest.mark.parametrize("use_rslora", [False, True])
def test_we_start_from_pefts_adapter(tiny_model, use_rslora):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=4, lora_alpha=3, target_modules=["k_proj", "down_proj"], init_lora_weights=False, use_rslora=use_rslora
    )
    adapted = get_peft_model(load_whole(tiny_model), config)
    adapted.save_pretrained("theirs")
    np.testing.assert_allclose(our_logits("lora.adapter=theirs"), logits_of(adapted, IDS), atol=1e-4)


def test_transformers_loads_the_critic_as_a_classifier():
    from transformers import AutoModelForSequenceClassification

    assert train.main(["--config", "job.yaml", "algorithm.name=ppo"]) == 0
    critic, report = AutoModelForSequenceClassification.from_pretrained("run/critic", output_loading_info=True)
    assert not any(report.values()), report
    assert logits_of(critic, IDS).item() == pytest.approx(tiny.critic_values("run/critic", IDS[0])[-1], abs=1e-5) != 0


def test_a_default_load_keeps_all_that_a_converted_checkpoint_learnt(job):
    from transformers import AutoModelForCausalLM

    settings = f"model.path={in_bfloat16(job / 'base')}", "lora.rank=4", "optimizer.learning_rate=1e-4"
    assert train.main(["--config", "job.yaml", *settings]) == 0
    assert convert.main(["run/checkpoints/3", "converted", "--to", "hf"]) == 0
    theirs = AutoModelForCausalLM.from_pretrained("converted")
    np.testing.assert_allclose(logits_of(theirs, IDS), our_logits(*settings), atol=1e-4)


@pytest.mark.parametrize("settings", ["model.path=first", "lora.four_bit=true"])
def test_peft_finds_the_base_of_an_adapter_trained_from_a_run_or_in_four_bits(settings):
    from peft import AutoPeftModelForCausalLM

    assert train.main(["--config", "job.yaml", "run={dir: first, steps: 1}"]) == 0
    assert train.main(["--config", "job.yaml", "lora.rank=4", settings]) == 0
    theirs = AutoPeftModelForCausalLM.from_pretrained("run/adapter")
    np.testing.assert_allclose(logits_of(theirs, IDS), jaxrl.forward(*jaxrl.load("run/hf"), IDS), atol=1e-4)
