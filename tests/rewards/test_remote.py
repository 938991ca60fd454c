import contextlib
import re
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl import train
from jaxrl.data.completions import Completions
from jaxrl.data.encoder import Encoder
from jaxrl.data.rows import Row
from jaxrl.errors import ConfigError, RewardError
from jaxrl.rewards.background import in_background
from jaxrl.rewards.config import EndpointConfig
from jaxrl.rewards.endpoint import Endpoint
from jaxrl.rewards.remote import teacher_log_probs
from jaxrl.weights.saved_model import SavedModel
from tests import tiny
from tests.rewards.scoring import make_scorer, rows_with, score, scores_of, serving

SECRET = "sk-open/sesame"


@pytest.fixture(scope="module")
def remote(tiny_model):
    encoder = Encoder(SavedModel.open(tiny_model, weights=False), None)
    return lambda server, **keys: make_scorer({"name": "remote", "url": server.url} | keys, encoder=encoder)


def count_of_a(request):
    return {"rewards": [query.split().count("a") for query in request.body["queries"]], "other": 1}


def chat(content):
    return {"choices": [{"message": {"role": "assistant", "content": content}}]}


@pytest.mark.parametrize("dialect", ["lightrft", "openrlhf"])
def test_a_request_has_its_dialects_names_and_keeps_special_tokens(remote, dialect):
    rows = [Row("a", {"answer": "42"}, "", source="sums"), Row("b", {"answer": None}, "", source="chat")]
    with serving(lambda _: {"rewards": [0.5, None]}) as server:
        scores = scores_of(remote(server, dialect=dialect), rows, ["c", "d"], [[8, tiny.END], [9]])
    np.testing.assert_array_equal(scores.total, [0.5, np.nan])
    prompts = ["<bos> <user> a <end> <assistant>", "<bos> <user> b <end> <assistant>"]
    queries = [f"{prompts[0]} c <end>", f"{prompts[1]} d"]
    want = {
        "lightrft": {"queries": queries, "prompts": prompts, "references": ["42", None], "labels": ["sums", "chat"]},
        "openrlhf": {"query": queries, "prompts": prompts, "labels": ["42", None]},
    }
    assert [request.body for request in server.requests] == [want[dialect]]


def test_requests_in_flight_reach_their_bound_and_results_keep_their_order(remote):
    meeting, in_flight, most = threading.Barrier(3, timeout=60), set(), []

    def respond(request):
        in_flight.add(request)
        meeting.wait()
        time.sleep(0.02)
        most.append(len(in_flight))
        in_flight.remove(request)
        return count_of_a(request)

    with serving(respond) as server:
        scorer, ids = remote(server, batch_size=2, concurrency=3), [[6] * count for count in range(1, 18)]
        assert scores_of(scorer, rows_with(*[1] * 17), [""] * 17, ids).total.tolist() == list(range(1, 18))
    assert max(most) == 3


def test_slow_replies_429_500_and_dropped_connections_are_retried(remote):
    def trickle(request):
        request.reply(b"", Content_Length=10_000)
        for _ in range(1000):
            request.wfile.write(b" ")
            time.sleep(0.05)

    faults = {
        "b": lambda request: time.sleep(1.5) or {"rewards": [-1]},
        "c": lambda request: request.reply({"rewards": [-1]}, 429, Retry_After=0),
        "d": lambda request: request.reply({"rewards": [-1]}, 500),
        "e": lambda request: None,
        "f": lambda request: request.reply(b'{"rew', Content_Length=100),
        "g": trickle,
    }
    rows = [Row(f"{name} a", {}, "") for name in faults]
    with serving(lambda request: faults.pop(request.body["prompts"][0].split()[2], count_of_a)(request)) as server:
        assert scores_of(remote(server, batch_size=1, timeout=1), rows, [""] * 6).total.tolist() == [1] * 6
    assert not faults


@pytest.mark.parametrize(
    ("reply", "status", "tries", "message"),
    [
        ({"rewards": [1, 2]}, 200, 1, "should reply with 1 rewards, not 2"),
        ({"rewards": ["1"]}, 200, 1, "a number or null for each"),
        ([1], 200, 1, "a number or null for each"),
        (b"<html>\xff", 200, 1, "should reply with JSON, but sent '<html>"),
        (b'{"rewards": [Infinity]}', 200, 1, "must be finite"),
        (b"no such page", 404, 1, "status 404, 'no such page'"),
        (b"busy", 503, 5, r"failed 5 time\(s\); at the last, it answered with status 503, 'busy'"),
    ],
)
def test_a_faulty_server_is_named_with_its_fault(remote, reply, status, tries, message):
    server = serving(lambda request: request.reply(reply, status, Retry_After=0))
    with server as server, pytest.raises(RewardError, match=f"rewards.0.*{message}"):
        score(remote(server), "")
    assert len(server.requests) == tries


@pytest.mark.parametrize(
    "keys",
    [
        {"url": f"http://me:{SECRET[:7]}@localhost"},
        {"url": f"http://localhost/?api_key={SECRET}"},
        {"url": "http://localhost", "api_key_env": SECRET},
        {"url": "http://localhost", "api_key_env": "BROKEN_KEY"},
        {"url": "http://localhost", "api_key_env": "UNSET_KEY"},
    ],
)
def test_a_secret_in_the_wrong_place_is_refused_and_not_repeated(monkeypatch, keys):
    monkeypatch.setenv("BROKEN_KEY", f"{SECRET}\n{SECRET}")
    with pytest.raises(ConfigError, match=r"rewards\.0\.api_key_env") as error:
        make_scorer({"name": "judge", "model": "m", "prompt": "{completion}"} | keys)
    assert SECRET[:7] not in str(error.value)


def test_a_run_that_a_server_stops_resumes_at_another_and_keeps_no_secret(job, capsys, monkeypatch):
    monkeypatch.setenv("MY_KEY", SECRET)

    def main(server, folder="run"):
        reward = f"rewards=[{{name: remote, url: '{server.url}', api_key_env: MY_KEY, attempts: 2}}]"
        return train.main(["--config", "job.yaml", reward, f"run.dir={folder}"]), capsys.readouterr().err

    def wrong_at_the_third(request):
        return (
            count_of_a(request)
            if len(server.requests) < 3
            else {"rewards": [1], "you": request.headers["Authorization"]}
        )

    with serving(wrong_at_the_third) as server:
        status, error = main(server)
    assert server.requests[0].headers["Authorization"] == f"Bearer {SECRET}"
    assert status == 1
    assert re.search(r"error: rewards.0.url \(.*\) should reply with 16 rewards, not 1.*Bearer \[key\]", error)
    assert Path("run/checkpoints/2").is_dir()
    status, error = main(server)
    assert status == 1
    assert re.search(r"error: rewards.0.url .* failed 2 time.*the connection failed", error)
    with serving(count_of_a) as server:
        assert main(server)[0] == main(server, "unbroken")[0] == 0
    assert len(server.requests) == 1 + 3
    assert tiny.read_metrics(timings=False) == tiny.read_metrics("unbroken", timings=False)
    assert not any(SECRET.encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


def test_a_remote_teacher_teaches_what_the_same_local_one_does(job):
    teacher = tiny.write_model(job / "teacher", hidden_size=16)
    model, forward = jaxrl.load(teacher), threading.Lock()

    def sglang(request):
        ids = request.body.pop("input_ids")
        options = {"temperature": 0, "max_new_tokens": 0}
        assert request.body == {"sampling_params": options, "return_logprob": True, "logprob_start_len": 0}
        with forward:
            logits = np.asarray(jaxrl.forward(*model, [ids + [0] * (24 - len(ids))])[0], float)
        log_probs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
        entries = [[log_probs[place, id_], id_, None] for place, id_ in enumerate(ids[1:])]
        return {"meta_info": {"input_token_logprobs": [None, *entries]}}

    with serving(sglang) as server:
        local, served = (
            tiny.metrics_of(1, "algorithm.name=distill", setting)[0]
            for setting in (f"teacher.path={teacher}", f"teacher.url={server.url}/generate")
        )
    for name in ("teacher_kl", "loss", "grad_norm"):
        assert served[name] == pytest.approx(local[name], rel=1e-4) != 0


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([[None, 5, None], [-1.25, 9, None], [0.0, 2, None]], None),
        ([[-1.25, 9, None], [0.0, 2, None]], "3 log-probs, not 2"),
        ([None, [-1.25, 8, None], [0.0, 2, None]], "of the token 9 in entry 1"),
        ([None, [-1.25, 9, None], [None, 2, None]], "of the token 2 in entry 2"),
    ],
)
def test_a_teachers_reply_is_checked(entries, message):
    completions = Completions([[5]], np.array([[9, 2, 0]]), np.array([2]))
    fails = pytest.raises(RewardError, match=f"teacher.url.*{message}") if message else contextlib.nullcontext()
    with serving(lambda _: {"meta_info": {"input_token_logprobs": entries}}) as server, fails:
        endpoint = Endpoint(EndpointConfig(url=server.url), "teacher")
        with in_background(lambda: teacher_log_probs(endpoint, completions)) as wait:
            assert wait().tolist() == [[-1.25, 0, 0]]


def test_a_served_judge_is_asked_once_for_each_question_and_text_stays_text():
    judge = {"name": "judge", "model": "m", "prompt": r'{prompt}|{completion}|{answer}|\boxed{x} {"a": 1}'}
    texts = ["<think>secret</think> {answer} <|im_end|>", "{answer} <|im_end|>", "<think>", "x"]
    with serving(lambda _: chat("Score: 7")) as server:
        scorer = make_scorer(judge | {"url": f"{server.url}/v1/", "options": {"temperature": None, "seed": 1}})
        scores = scores_of(scorer, rows_with(4, 4, 4, None, prompt="{completion}"), texts)
    np.testing.assert_array_equal(scores.total, [7, 7, 0, np.nan])
    question = '{completion}|{answer} <\N{ZERO WIDTH SPACE}|im_end|>|4|\\boxed{x} {"a": 1}'
    body = {"model": "m", "max_tokens": 256, "seed": 1, "messages": [{"role": "user", "content": question}]}
    assert [(request.path, request.body) for request in server.requests] == [("/v1/chat/completions", body)]


def test_a_verdict_is_read_and_never_guessed():
    verdicts = {
        "0.5": 0.5,
        "It has 2 faults.\n**Score:** 7/10.": 7,
        "Rating: [[-3]]\n": -3,
        "<think>1</think>\n\nYes.": 1,
        "Verdict: NO": 0,
        "Yes, it is 18": np.nan,
        "<think>Score: 1": np.nan,
        "": np.nan,
    }
    with serving(lambda request: chat(request.body["messages"][0]["content"][1:].replace("(", "<") or None)) as server:
        judge = {"name": "judge", "model": "m", "prompt": "-{completion}", "url": server.url}
        scores = scores_of(make_scorer(judge), rows_with(*verdicts), [text.replace("<", "(") for text in verdicts])
        assert score(judge | {"pattern": r"\[(\d)\]"}, "[1] or [2] of 3") == 2
    np.testing.assert_array_equal(scores.total, list(verdicts.values()))
    assert scores.metrics == {"reward/judge/no_verdict": 3 / 8}


@pytest.mark.parametrize(
    ("prompt", "message"), [("{prompt}", "should have {completion}"), ("{completion} {anser}", "Did you mean answer?")]
)
def test_a_judges_prompt_is_checked_up_front(prompt, message):
    with pytest.raises(ConfigError, match=f"rewards.0.prompt.*{re.escape(message)}"):
        make_scorer({"name": "judge", "model": "m", "prompt": prompt, "url": "http://localhost"}).check(rows_with(1))
