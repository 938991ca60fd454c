"""The official client, a real server and the engine, against the plain forward pass."""

import concurrent.futures
import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import openai
import pytest
from tokenizers import Tokenizer

import jaxrl
from jaxrl import serve
from tests import image_data, tiny
from tests.envs import chat
from tests.serving.servers import HELLO, NAME, client_of, data_url, serving_model

CONTEXT, SLOTS, QUEUE = 4096, 4, 4
ENDLESS = {"model": NAME, "messages": HELLO, "ignore_eos": True}
IDS = {"return_token_ids": True}


@pytest.fixture(scope="module")
def folder():
    return tiny.with_random_weights(chat.folder_of(chat.HERMES))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def served(folder):
    with serving_model(folder, max_model_len=CONTEXT, slots=SLOTS, max_queue=QUEUE) as served:
        yield served


@pytest.fixture(scope="module")
def forward(folder):
    """Returns the log-probs of the whole vocabulary at each token of a completion."""
    model = jaxrl.load(folder)

    def log_probs(prompt, completion, temperature):
        ids = prompt + completion
        logits = np.asarray(jaxrl.forward(*model, [ids + [0] * (96 - len(ids))]))[0]
        return np.asarray(jax.nn.log_softmax(logits / temperature))[len(prompt) - 1 : len(ids) - 1]

    return log_probs


def ask(served, messages=HELLO, **options):
    return served.client.chat.completions.create(model=NAME, messages=messages, extra_body=IDS, **options)


def wait_until(condition):
    deadline = time.monotonic() + chat.WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_models_and_tokenize(served, tokenizer):
    (model,) = served.client.models.list().data
    assert (model.id, model.max_model_len) == (NAME, CONTEXT)
    ids = tokenizer.encode("<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n").ids
    reply = served.http.post("/tokenize", json={"messages": HELLO}).json()
    assert reply == {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids}
    assert served.http.post("/tokenize", json={"prompt": "hello é"}).json()["tokens"] == tokenizer.encode("hello é").ids


def test_clients_at_once_each_get_log_probs_at_their_own_temperature(served, forward):
    def ask_at(number):
        messages = [{"role": "user", "content": "hello " * number}]
        return ask(served, messages, temperature=number / 4, max_tokens=4 + number, logprobs=True, top_logprobs=3)

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(ask_at, range(8)))
    for number, reply in enumerate(replies):
        (choice,) = reply.choices
        expected = forward(reply.prompt_token_ids, choice.token_ids, number / 4 or 1)
        for id_, entry, row in zip(choice.token_ids, choice.logprobs.content, expected, strict=True):
            assert (entry.token, entry.logprob) == (f"token_id:{id_}", pytest.approx(row[id_], abs=1e-3))
            top = [(f"token_id:{other}", pytest.approx(row[other], abs=1e-3)) for other in np.argsort(-row)[:3]]
            assert [(other.token, other.logprob) for other in entry.top_logprobs] == top
            assert number or id_ == row.argmax()
        assert reply.usage.total_tokens == len(reply.prompt_token_ids) + len(choice.token_ids)


def test_seeded_choices_differ_repeat_and_are_the_same_streamed(served, tokenizer):
    options = {"n": 3, "seed": 7, "max_tokens": 40}
    whole = ask(served, **options)
    *events, last = ask(served, **options, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert len({tuple(choice.token_ids) for choice in whole.choices}) == 3
    for choice in whole.choices:
        parts = [event.choices[0] for event in events if event.choices[0].index == choice.index]
        assert [id_ for part in parts for id_ in part.token_ids] == choice.token_ids
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]


def test_completions_take_texts_or_ids_and_end_at_a_stop_string(served, tokenizer):
    def complete(prompt, **options):
        settings = {"ignore_eos": True, "skip_special_tokens": False} | IDS
        create = served.client.completions.create
        return create(model=NAME, prompt=prompt, seed=1, max_tokens=60, extra_body=settings, **options).choices

    first, second = complete(["hello", "other"])
    assert second.prompt_token_ids == tokenizer.encode("other").ids
    assert (first.text, first.finish_reason) == (tokenizer.decode(first.token_ids, False), "length")
    stop = re.findall(r"[!-~]{2}", first.text[8:])[0]
    (cut,) = complete(tokenizer.encode("hello").ids, stop=stop)
    assert (cut.text, cut.finish_reason) == (first.text.partition(stop)[0], "stop")
    assert len(cut.token_ids) < 60


def test_the_token_route_takes_what_verifiers_sends(served, forward):
    def generate(stop_ids):
        options = {"temperature": 0.7, "max_tokens": 8, "seed": 3, "ignore_eos": True, "stop_token_ids": stop_ids}
        options |= {"logprobs": 1, "skip_special_tokens": False, "routed_experts_prompt_start": 2}
        body = {"model": NAME, "token_ids": [5, 6, 7], "sampling_params": options, "cache_salt": "1"}
        return served.http.post("/inference/v1/generate", json=body).json()["choices"][0]

    ids = generate([])["token_ids"][:4]
    choice = generate(ids[-1:])
    assert (choice["token_ids"], choice["finish_reason"]) == (ids, "stop")
    entries = choice["logprobs"]["content"]
    assert [entry["token"] for entry in entries] == [f"token_id:{id_}" for id_ in ids]
    expected = forward([5, 6, 7], ids, 0.7)[range(4), ids]
    np.testing.assert_allclose([entry["logprob"] for entry in entries], expected, atol=1e-3)


@pytest.mark.parametrize(
    "options", [{"temperature": 1e-12}, {"top_p": 1e-12}, {"top_k": 1, "seed": -(2**63)}, {"min_p": 1 - 1e-12}]
)
def test_the_most_extreme_settings_are_greedy(served, options):
    reply = served.http.post("/v1/chat/completions", json=ENDLESS | IDS | {"max_tokens": 4} | options)
    assert reply.json()["choices"][0]["token_ids"] == ask(served, max_tokens=4, temperature=0).choices[0].token_ids


@contextlib.contextmanager
def connected(url, body):
    """Sends a request, and hangs up on leaving."""
    content = json.dumps(body)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
        connection.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n{content}".encode())
        yield


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_is_refused_until_its_client_hangs_up(served, monkeypatch, stream):
    engine = served.backend
    generate = engine.generate
    finished = []

    async def watched(request):
        async with contextlib.aclosing(generate(request)) as chunks:
            async for chunk in chunks:
                finished.append(chunk.finish_reason)
                yield chunk

    monkeypatch.setattr(engine, "generate", watched)
    with connected(served.url, ENDLESS | {"n": SLOTS + QUEUE, "stream": stream}):
        wait_until(lambda: finished)
        with pytest.raises(openai.RateLimitError):
            ask(served, stream=stream)
    wait_until(lambda: not engine.open_requests)
    assert not any(finished), "they were given up, and did not just run to their end"
    assert len(ask(served, n=SLOTS + QUEUE, max_tokens=2).choices) == SLOTS + QUEUE


def test_more_choices_than_the_queue_holds_leave_none_running(served):
    assert served.http.post("/v1/chat/completions", json=ENDLESS | {"n": 9, "stream": True}).status_code == 429
    assert not served.backend.open_requests


def test_images_give_the_reply_that_transformers_gave(tmp_path):
    recorded = image_data.write_recorded(tmp_path, "qwen2_5_vl")
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(part["image"])}} if part["type"] == "image" else part
        for part in image_data.conversations()["images"][0]["content"]
    ]
    body = ENDLESS | IDS | {"messages": [{"role": "user", "content": parts}], "temperature": 0, "max_tokens": 12}
    with serving_model(tmp_path, max_model_len=128, slots=1) as served:
        reply = served.http.post("/v1/chat/completions", json=body | {"logprobs": True}).json()
    (choice,) = reply["choices"]
    assert reply["prompt_token_ids"] == recorded["images/input_ids"][0].tolist()
    assert choice["token_ids"] == recorded["images/greedy"].tolist()
    log_probs = [entry["logprob"] for entry in choice["logprobs"]["content"]]
    np.testing.assert_allclose(log_probs, recorded["images/log_probs"], atol=1e-4, rtol=0)


def test_the_command_serves_with_a_key_and_ends_at_ctrl_c(folder):
    flags = ["--port", 0, "--served-model-name", NAME, "--max-model-len", CONTEXT, "--max-num-seqs", SLOTS]
    # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
    without_torch = (
        "import runpy, signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "sys.modules['torch'] = None; runpy.run_module('jaxrl', run_name='__main__')"
    )
    command = list(map(str, [sys.executable, "-c", without_torch, "serve", folder, *flags]))
    env = os.environ | {"PYTHONPATH": str(tiny.ROOT), "JAXRL_API_KEY": "sesame"}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stdout if line.startswith("Serving"))
            url = re.search(r"(http://127.0.0.1:\d+)/v1", line)[1]
            with pytest.raises(openai.AuthenticationError):
                client_of(url).models.list()
            create = client_of(url, "sesame").chat.completions.create
            stream = create(model=NAME, messages=HELLO, stream=True, extra_body=ENDLESS)
            next(stream)
            server.send_signal(signal.SIGINT)
            assert server.communicate(timeout=chat.WAIT) == ("", "Interrupted.\n")
        finally:
            server.kill()
    assert server.returncode == 128 + signal.SIGINT


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host 0.0.0.0", "needs an API key"),
        ("--host= ", "needs an API key"),
        ("--api-key=", "not empty"),
        ("--port 70000", "from 0 to 65535"),
        ("--max-num-seqs 0", "at least 1"),
        ("", "is in use. Choose another with --port."),
    ],
)
def test_a_mistake_is_a_sentence_before_the_model_is_looked_for(capsys, monkeypatch, flags, message):
    monkeypatch.delenv("JAXRL_API_KEY", raising=False)
    with socket.create_server(("127.0.0.1", 0)) as other:
        assert serve.main(["./no-such-model", "--port", str(other.getsockname()[1]), *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_context_beyond_the_models_own_is_refused(tmp_path, capsys):
    folder = tiny.write_model(tmp_path, max_position_embeddings=64)
    assert serve.main([str(folder), "--port", "0", "--max-model-len", "65"]) == 1
    assert "more than the 64 positions" in capsys.readouterr().err


def test_without_the_extra_it_says_what_to_install(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert serve.main(["./no-such-model"]) == 1
    assert "pip install 'jaxrl[serve]'" in capsys.readouterr().err


def test_a_prompt_is_found_in_the_cache_only_under_its_own_salt(served):
    create = served.client.chat.completions.create
    bodies = [{"cache_salt": salt} for salt in ("mine", "yours", "mine")]
    usages = [create(model=NAME, messages=HELLO, max_tokens=1, extra_body=body).usage for body in bodies]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 0, usages[0].prompt_tokens - 1]
