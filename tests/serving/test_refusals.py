"""A bad request gets an error in OpenAI's form, and never reaches the backend."""

import base64
import http.server
import io
import json
import threading

import hypothesis
import openai
import pytest
from hypothesis import strategies
from PIL import Image

from jaxrl.data.encoder import PromptEncoder
from jaxrl.serving.backend import GenerationChunk
from jaxrl.serving.bodies import ChatBody, CompletionBody, GenerateOptions, TokenizeBody
from jaxrl.weights.saved_model import SavedModel
from tests import image_data
from tests.envs import chat
from tests.serving.servers import HELLO, NAME, client_of, data_url, scripted, with_image

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/inference/v1/generate"
VALID = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "hello"},
    GENERATE: {"token_ids": [1]},
    "/tokenize": {"prompt": "hello"},
}
JSON = {"content-type": "application/json"}
TEMPLATE = "{% if divisor is defined %}{{ 1 // divisor }}{% endif %}" + chat.HERMES


@pytest.fixture(scope="module")
def served():
    with scripted(chat.encoder_of(TEMPLATE)) as served:
        yield served


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    image_data.write_recorded(folder := tmp_path_factory.mktemp("model"), "qwen2_5_vl")
    with scripted(PromptEncoder(SavedModel.open(folder), None)) as served:
        yield served


def refusal(served, path=CHAT, method="POST", **request):
    """Returns the status and the error."""
    before = len(served.backend.requests)
    reply = served.http.request(method, path, **request)
    assert len(served.backend.requests) == before
    error = reply.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return reply.status_code, error


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b'{"messages": [',
        b"[]",
        b"\xff\xfe",
        b"[" * 10_000,
        b'{"metadata": ' + b'{"a":' * 5000 + b"1" + b"}" * 5000 + b"}",
        b'{"messages": [{"role": "user", "content": "\\ud800"}]}',
        *(
            b'{"messages": [{"role": "user", "content": "a"}], "temperature": %s}' % number
            for number in (b"NaN", b"Infinity", b"1e999", b"9" * 400, b"9" * 10_000)
        ),
    ],
    ids=lambda content: repr(content[-12:]),
)
def test_bad_json(served, content):
    assert refusal(served, content=content, headers=JSON)[0] == 400


def user(content, **more):
    return {"messages": [{"role": "user", "content": content, **more}]}


@pytest.mark.parametrize(
    ("path", "changes", "param"),
    [
        (CHAT, {"presence_penalty": 0.5}, "presence_penalty"),
        (CHAT, {"logit_bias": {"1": 2}}, "logit_bias"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template"),
        (CHAT, {"stream_options": {"other": True}}, "stream_options.other"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools.0"),
        (CHAT, {"temperature": -1}, "temperature"),
        (CHAT, {"temperature": 1e-40}, "temperature"),
        (CHAT, {"temperature": "1"}, "temperature"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        (CHAT, {"max_tokens": 1, "min_tokens": 2}, "min_tokens"),
        (CHAT, {"n": 10**6}, "n"),
        (CHAT, {"seed": 10**30}, "seed"),
        (CHAT, {"stop": [""]}, "stop.0"),
        (CHAT, {"stop_token_ids": [512]}, "stop_token_ids"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["hello"]}, "messages.0"),
        (CHAT, user("a", role="robot"), "messages.0.role"),
        (CHAT, user(None), "messages.0.content"),
        (CHAT, user([{"type": "text"}]), "messages.0.content.0"),
        (CHAT, user([{"type": "image", "path": "a.png"}]), "messages.0.content.0.path"),
        (CHAT, {"messages": with_image(data_url(Image.new("RGB", (8, 8))))}, "messages"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs"),
        (CHAT, {"chat_template_kwargs": {"divisor": 0}}, "messages"),
        (COMPLETIONS, {"prompt": [1, 512]}, "prompt"),
        (COMPLETIONS, {"prompt": [[-1]]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": []}, "prompt"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 128}, "n"),
        (COMPLETIONS, {"echo": True}, "echo"),
        (GENERATE, {"token_ids": [2**70]}, "token_ids"),
        (GENERATE, {"sampling_params": {"prompt_logprobs": 1}}, "sampling_params.prompt_logprobs"),
        ("/tokenize", {"messages": HELLO}, "messages"),
        ("/tokenize", {"prompt": None}, "prompt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_named(served, path, changes, param):
    status, error = refusal(served, path, json=VALID[path] | changes)
    assert (status, error["param"]) == (400, param)
    assert param in error["message"]


def test_neutral_options_and_metadata_are_accepted(served):
    options = {"top_k": -1, "presence_penalty": 0.0, "logit_bias": {}, "reasoning_effort": None, "user": "me"}
    assert served.http.post(CHAT, json=VALID[CHAT] | options).status_code == 200
    assert served.backend.requests[-1].sampling == {"top_k": 0}


VALUES = strategies.recursive(
    strategies.sampled_from([None, True, False, 0, 1, -1, 2, 0.5, 1e308, 2**64, "", "a", "user", "function"]),
    lambda inner: (
        strategies.lists(inner, max_size=2)
        | strategies.dictionaries(strategies.sampled_from(["type", "role", "content", "function", "name"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("path", "kind"),
    [(CHAT, ChatBody), (COMPLETIONS, CompletionBody), ("/tokenize", TokenizeBody), (GENERATE, GenerateOptions)],
)
@hypothesis.given(strategies.data())
def test_no_value_of_any_option_is_a_server_error(served, path, kind, data):
    keys = strategies.sampled_from(sorted({*kind.model_fields, *kind.neutral} - {"model"}))
    options = data.draw(strategies.dictionaries(keys, VALUES, min_size=1, max_size=2))
    reply = served.http.post(path, json=VALID[path] | ({"sampling_params": options} if path == GENERATE else options))
    assert reply.status_code in (200, 400)
    assert "server_error" not in reply.text


@pytest.mark.parametrize(
    ("path", "changes"),
    [
        (CHAT, user("a" * 2048)),
        (CHAT, user("a" * 4_000_000) | {"stream": True}),
        (CHAT, {"max_tokens": 2048}),
        (COMPLETIONS, {"prompt": [1] * 2048}),
        (GENERATE, {"token_ids": [1] * 2048}),
    ],
)
def test_a_prompt_that_is_too_long(served, path, changes):
    status, error = refusal(served, path, json=VALID[path] | changes)
    assert (status, error["code"]) == (400, "context_length_exceeded")
    assert "maximum context length is 2048 tokens" in error["message"]


def test_the_default_max_tokens_gives_way_to_the_end_of_the_context(served):
    reply = served.client.completions.create(model=NAME, prompt=[1] * 2047)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (2048, "length")


def test_an_oversized_body_whether_or_not_it_says_its_length(served):
    content = json.dumps(VALID[CHAT] | {"user": "a" * 9 * 2**20}).encode()
    assert refusal(served, content=content, headers=JSON)[0] == 413
    assert refusal(served, content=iter([content]), headers=JSON)[0] == 413


def test_a_body_of_countless_objects(served):
    assert refusal(served, json=VALID[CHAT] | {"metadata": [[]] * 100_000})[0] == 400


def test_an_unknown_model_route_or_method(served):
    assert refusal(served, json=VALID[CHAT] | {"model": "other"})[1]["code"] == "model_not_found"
    assert refusal(served, "/v1/embeddings", json={})[0] == 404
    assert refusal(served, method="GET")[0] == 405


def test_without_a_key_a_web_page_is_refused(served):
    assert refusal(served, json=VALID[CHAT], headers={"host": "localhost.example:8000"})[0] == 403
    assert refusal(served, "/v1/models", "GET", headers={"host": "page.example"})[0] == 403
    assert refusal(served, json=VALID[CHAT], headers={"origin": "https://page.example"})[0] == 403
    assert refusal(served, content=json.dumps(VALID[CHAT]), headers={"content-type": "text/plain"})[0] == 415
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):
        assert served.http.post(CHAT, json=VALID[CHAT], headers={"host": host}).status_code == 200


def test_with_a_key_every_route_but_health_needs_it():
    with scripted(chat.encoder_of(), api_key="sesame") as served:
        for header in (b"", b"Bearer sesam", b"Basic sesame", b"Bearer s\xe9same"):
            for path, body in VALID.items():
                assert refusal(served, path, json=body, headers={"authorization": header})[0] == 401
        assert refusal(served, "/v1/models", "GET")[0] == 401
        assert served.http.get("/health").status_code == 200
        assert client_of(served.url, "sesame").models.list(extra_headers={"host": "any.example"}).data[0].id == NAME


def test_an_image_is_never_read_from_a_file_or_a_url(seeing, tmp_path):
    image = Image.new("RGB", (16, 16))
    image.save(file := tmp_path / "a.png")
    assert seeing.http.post(CHAT, json={"messages": with_image(data_url(image))}).status_code == 200
    visits = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def handle(self):
            visits.append(self.client_address)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        address = f"http://127.0.0.1:{site.server_port}/a.png"
        for url in (str(file), file.as_uri(), address, f"{address}#data:;base64,", f"data:,{file}"):
            status, error = refusal(seeing, json={"messages": with_image(url)})
            assert (status, error["param"]) == (400, "messages.0.content.0.image_url.url")
        site.shutdown()
    assert not visits


def test_a_damaged_or_huge_image(seeing):
    image_data.noise_image(64, 64).save(file := io.BytesIO(), "PNG")
    for content, problem in ((b"hello", "not the base64 of an image"), (file.getvalue()[:2000], "truncated")):
        url = "data:image/png;base64," + base64.b64encode(content).decode()
        assert problem in refusal(seeing, json={"messages": with_image(url)})[1]["message"]
    messages = with_image(data_url(Image.new("1", (6000, 6000)))) * 2
    assert "64,000,000 pixels in all" in refusal(seeing, json={"messages": messages})[1]["message"]


def test_a_backend_that_fails_is_a_server_error_even_within_a_stream(served, monkeypatch, caplog):
    async def generate(request):
        yield GenerationChunk([1], [float("-inf")], [], None)
        raise RuntimeError("for the log alone")

    monkeypatch.setattr(served.backend, "generate", generate)
    with pytest.raises(openai.InternalServerError, match="Its log has the cause"):
        served.client.chat.completions.create(model=NAME, messages=HELLO)
    stream = served.client.chat.completions.create(model=NAME, messages=HELLO, stream=True, logprobs=True)
    assert next(stream).choices[0].logprobs.content[0].logprob == -9999
    with pytest.raises(openai.APIError, match="Its log has the cause"):
        next(stream)
    assert "for the log alone" in caplog.text
