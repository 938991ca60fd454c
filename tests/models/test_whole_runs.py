"""Each family through the command and the endpoint, against a plain forward pass."""

import jax
import numpy as np
import pytest

import jaxrl
from jaxrl import train
from tests import tiny
from tests.recorded.record import HYBRID, TRAINED
from tests.serving.servers import NAME, serving_model
from tests.weights.test_published import with_tokenizer

pytestmark = pytest.mark.long
# LongRoPE's tiny context is shorter than these completions.
CASES = [case for case in TRAINED if case != "phi3_longrope"]


@pytest.mark.parametrize("case", CASES)
def test_a_family_trains_with_carry_over_and_its_export_is_served(job, case):
    settings = [f"model.path={with_tokenizer(job / 'model', case)}", "optimizer.learning_rate=1e-6"]
    settings += ["rollout.max_staleness=1", "rollout.max_new_tokens=80", "rollout.slots=12"]
    assert train.main(["--config", "job.yaml", *settings]) == 0
    metrics = tiny.read_metrics()
    assert max(step["rollout/staleness"] for step in metrics) > 0
    # The weights hardly move, so a carried token's log-prob is nearly that of a fresh one.
    assert max(step["sampler_gap"] for step in metrics) < 2e-3
    assert min(step["grad_norm"] for step in metrics) > 0

    prompt = tiny.prompt_ids("a b c d e f g h i j")
    with serving_model("run/hf", max_model_len=100, slots=2) as served:
        options = {"max_tokens": 70, "logprobs": 0, "extra_body": {"ignore_eos": True, "return_token_ids": True}}
        (choice,) = served.client.completions.create(model=NAME, prompt=prompt, **options).choices
    log_softmax = jax.nn.log_softmax(jaxrl.forward(*jaxrl.load("run/hf"), [prompt + choice.token_ids])[0])
    want = log_softmax[len(prompt) - 1 + np.arange(70), np.array(choice.token_ids)]
    np.testing.assert_allclose(choice.logprobs.token_logprobs, want, atol=1e-4)


@pytest.mark.parametrize("setting", ["draft={tokens: 2, loss_coef: 1}", "lora.rank=8", "rollout.quantization=wint8"])
def test_a_hybrid_model_learns_in_bfloat16(job, setting):
    model = tiny.write_model(job / "model", **HYBRID, model_type="qwen3_5_text", architectures=None)
    history = tiny.metrics_of(40, f"model.path={model}", "model.dtype=bfloat16", setting)
    rewards = [step["reward/mean"] for step in history]
    assert np.mean(rewards[:3]) < 0.4 < 0.7 < np.mean(rewards[-5:])
