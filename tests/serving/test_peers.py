"""SmolLM2 through the endpoint, judged by transformers and by OpenEnv."""

import concurrent.futures

import numpy as np
import pytest

from tests.parity.test_transformers import SMOLLM2, logits_of
from tests.serving.servers import NAME, serving_model

pytestmark = pytest.mark.parity


@pytest.fixture(scope="module")
def served():
    with serving_model(SMOLLM2, max_model_len=1024, slots=16) as served:
        yield served


def test_sixteen_clients_at_once_get_the_log_probs_of_transformers(served):
    from scipy.special import log_softmax
    from transformers import AutoModelForCausalLM, AutoTokenizer

    conversations = [[{"role": "user", "content": f"Count from {n} to {n * n}{', please' * n}."}] for n in range(16)]
    temperatures = [0.5 + n / 16 for n in range(16)]

    def ask(messages, temperature):
        options = {"temperature": temperature, "max_tokens": 24, "logprobs": True}
        create = served.client.chat.completions.create
        return create(model=NAME, messages=messages, extra_body={"return_token_ids": True}, **options)

    with concurrent.futures.ThreadPoolExecutor(16) as threads:
        replies = list(threads.map(ask, conversations, temperatures))
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    for messages, temperature, reply in zip(conversations, temperatures, replies, strict=True):
        (choice,) = reply.choices
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert reply.prompt_token_ids == prompt
        assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
        logits = logits_of(model, [prompt + choice.token_ids])[0, len(prompt) - 1 : -1]
        expected = log_softmax(logits / temperature, axis=-1)[range(len(logits)), choice.token_ids]
        np.testing.assert_allclose([entry.logprob for entry in choice.logprobs.content], expected, atol=1e-3, rtol=0)


def test_openenv_grades_it_trainable(served):
    validate_llm = pytest.importorskip("openenv.core.harness.capture.validate_llm", exc_type=ImportError).validate_llm
    report = validate_llm(served.url, NAME)
    assert (report.trainable, report.logprobs_mode, report.param_fixes) == (True, "processed", [])
    assert report.tool_support in ("ok", "no-tool-call")
    assert not [finding for finding in report.findings if "no_tool_call_emitted" not in finding]
