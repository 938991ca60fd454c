import asyncio
import contextlib
import email.utils
import json
import math
import re
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import jaxrl
from jaxrl import train
from jaxrl.data.batch import RolloutBatch
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Row
from jaxrl.errors import ConfigError, RewardError
from jaxrl.rewards.background import in_background
from jaxrl.rewards.config import EndpointConfig
from jaxrl.rewards.endpoint import Endpoint, asked_pause
from jaxrl.rewards.remote import teacher_log_probs
from jaxrl.weights.saved_model import SavedModel
from tests import image_data, tiny
from tests.rewards.scoring import make_reward_manager, rows_with, score, scores_of, serving

SECRET = "sk-open/sesame"


@pytest.fixture(scope="module")
def remote(tiny_model):
    encoder = PromptEncoder(SavedModel.open(tiny_model, weights=False), None)
    return lambda server, **keys: make_reward_manager({"name": "remote", "url": server.url} | keys, encoder=encoder)


def count_of_a(request):
    return {"rewards": [query.split().count("a") for query in request.body["queries"]], "other": 1}


def chat(content, **fields):
    return {"choices": [{"message": {"role": "assistant", "content": content}} | fields]}


def judge_at(server, **keys):
    return {"name": "judge", "model": "m", "prompt": "{completion}", "url": server.url} | keys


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
        reward_manager, ids = remote(server, batch_size=2, concurrency=3), [[6] * count for count in range(1, 18)]
        assert scores_of(reward_manager, rows_with(*[1] * 17), [""] * 17, ids).total.tolist() == list(range(1, 18))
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
        (b"busy", 503, 2, r"failed 2 time\(s\); at the last, it answered with status 503, 'busy'"),
    ],
)
def test_a_faulty_server_is_named_with_its_fault(remote, reply, status, tries, message):
    server = serving(lambda request: request.reply(reply, status, Retry_After=0))
    with server as server, pytest.raises(RewardError, match=f"rewards.0.*{message}"):
        score(remote(server, attempts=2), "")
    assert len(server.requests) == tries


@pytest.fixture
def pauses(monkeypatch):
    """Records the pauses between tries, in place of taking them."""
    taken, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda seconds: taken.append(seconds) or sleep(0))
    return taken


def test_pauses_grow_and_outlast_some_minutes(remote, pauses, caplog):
    with serving(lambda it: count_of_a(it) if sum(pauses) > 240 else it.reply(b"down", 503)) as server:
        assert score(remote(server), "") == 0
    assert [int(math.log2(pause)) for pause in pauses[:6]] == [0, 1, 2, 3, 4, 5] and max(pauses) <= 75
    assert "will be tried again, since it answered with status 503" in caplog.text


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"retry-after": "120"}, 120),
        ({"retry-after": " 2.5 "}, 2.5),
        ({"retry-after": "9", "retry-after-ms": "8500"}, 8.5),
        ({"retry-after": "Sun, 06 Nov 1994 08:49:37 GMT"}, 37),
        ({"retry-after": "Sunday, 06-Nov-94 08:49:37 GMT"}, 37),
        ({"retry-after": "Sun Nov  6 08:49:37 1994"}, 37),
        ({"retry-after": "Sun, 06 Nov 1994 09:49:37 +0100"}, 37),
        *(({"retry-after": f"Sun, {day} 08:49:37 GMT"}, 0) for day in ("06 Nov 99999", "99 Nov 1994")),
        *(({"retry-after": value}, 0) for value in ("soon", "-1", "nan", "", "Sun, 06 Nov 1994 08:00:00 GMT")),
    ],
)
def test_every_form_of_retry_after_is_read(headers, seconds):
    assert asked_pause(headers | {"date": "Sun, 06 Nov 1994 08:49:00 GMT"}) == seconds


def test_a_wait_that_a_server_asks_for_is_taken_up_to_an_hour(remote, pauses):
    date = email.utils.formatdate(time.time() + 600, usegmt=True)
    with serving(lambda it: count_of_a(it) if pauses else it.reply(b"", 429, Retry_After=date)) as server:
        assert score(remote(server), "") == 0
    assert pauses == [pytest.approx(600, abs=60)]
    with (
        serving(lambda it: it.reply(b"", 429, Retry_After=86_400)) as server,
        pytest.raises(RewardError, match="hours"),
    ):
        score(remote(server), "")


@pytest.mark.parametrize("status", [400, 413, 422])
def test_a_refused_completion_is_unscored_and_counted_until_all_are_refused(remote, status, caplog):
    def respond(request):
        if " b" in json.dumps(request.body):
            return request.reply(b"too long", status)
        return count_of_a(request) if "queries" in request.body else chat("1")

    def scores(reward_manager, letters):
        texts = [f"{number} {letter}" for number, letter in enumerate(letters)]
        return scores_of(reward_manager, rows_with(*texts), texts, [[tiny.WORDS.index(letter)] for letter in letters])

    with serving(respond) as server:
        for name, reward_manager in (("remote", remote(server)), ("judge", make_reward_manager(judge_at(server)))):
            assert np.isnan(scores(reward_manager, "b" * 15).total).all()
            mixed = scores(reward_manager, "aabab")
            np.testing.assert_array_equal(mixed.total, [1, 1, np.nan, 1, np.nan])
            assert mixed.metrics[f"reward/{name}/refused"] == 0.4
            scores(reward_manager, "b" * 15)
            with pytest.raises(RewardError, match=f"refused 16 requests in a row.*{status}, 'too long'"):
                scores(reward_manager, "b")
    assert "refused 15 of 15 completions" in caplog.text


@pytest.mark.parametrize(
    ("reply", "want"),
    [
        (chat("42 squared: 1764", finish_reason="stop"), 1764),
        *((chat("42 squared: 1764", finish_reason=reason), None) for reason in ("length", "content_filter", "abort")),
        (chat("42 squared: 1764") | {"usage": {"completion_tokens": 256}}, None),
    ],
)
def test_a_reply_that_was_cut_off_is_no_verdict(reply, want, caplog):
    with serving(lambda _: reply) as server:
        assert score(judge_at(server), "x") == want
    assert ("was cut off after" in caplog.text) == (want is None)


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
        make_reward_manager({"name": "judge", "model": "m", "prompt": "{completion}"} | keys)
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
    assert re.search(r"error: rewards.0.url \(.*\) should reply with 16 rewards, not 1.*Bearer \(hidden\)", error)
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


def test_a_sequence_that_the_teacher_refuses_is_left_out_of_the_loss(job):
    def sglang(request):
        if len(ids := request.body["input_ids"]) % 2:
            return request.reply(b"too long", 400)
        return {"meta_info": {"input_token_logprobs": [[-1.0, id_, None] for id_ in ids]}}

    with serving(sglang) as server:
        rollout = tiny.rollout_of(tiny.make_trainer("algorithm.name=distill", f"teacher.url={server.url}"))
    is_odd = (np.repeat(list(map(len, rollout.prompt_ids)), 4) + rollout.lengths) % 2 == 1
    assert 0 < rollout.metrics["teacher_refused"] == is_odd.mean() < 1
    np.testing.assert_array_equal(rollout.loss_mask, rollout.mask & ~is_odd[:, None])
    assert np.isfinite(rollout.advantages).all()


def test_a_remote_teacher_is_refused_where_the_policy_sees_images(job):
    image_data.write_recorded(job / "seeing", "qwen2_5_vl")
    image_data.write_rows(job, count=4)
    with pytest.raises(ConfigError, match=r"teacher\.url cannot apply: the data has images"):
        tiny.make_trainer("model.path=seeing", "algorithm.name=distill", "teacher.url=http://localhost")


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
    completions = RolloutBatch([[5]], np.array([[9, 2, 0]]), np.array([2]))
    fails = pytest.raises(RewardError, match=f"teacher.url.*{message}") if message else contextlib.nullcontext()
    with serving(lambda _: {"meta_info": {"input_token_logprobs": entries}}) as server, fails:
        endpoint = Endpoint(EndpointConfig(url=server.url), "teacher")
        with in_background(lambda: teacher_log_probs(endpoint, completions)) as wait:
            assert wait().tolist() == [[-1.25, 0, 0]]


def test_a_served_judge_is_asked_once_for_each_question_and_text_stays_text():
    judge = {"name": "judge", "model": "m", "prompt": r'{prompt}|{completion}|{answer}|\boxed{x} {"a": 1}'}
    texts = ["<think>secret</think> {answer} <|im_end|>", "{answer} <|im_end|>", "<think>", "x"]
    with serving(lambda _: chat("Score: 7")) as server:
        reward_manager = make_reward_manager(
            judge | {"url": f"{server.url}/v1/", "options": {"temperature": None, "seed": 1}}
        )
        scores = scores_of(reward_manager, rows_with(4, 4, 4, None, prompt="{completion}"), texts)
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
        scores = scores_of(
            make_reward_manager(judge), rows_with(*verdicts), [text.replace("<", "(") for text in verdicts]
        )
        assert score(judge | {"pattern": r"\[(\d)\]"}, "[1] or [2] of 3") == 2
    np.testing.assert_array_equal(scores.total, list(verdicts.values()))
    assert scores.metrics == {"reward/judge/no_verdict": 3 / 8, "reward/judge/refused": 0}


@pytest.mark.parametrize(
    ("prompt", "message"), [("{prompt}", "should have {completion}"), ("{completion} {anser}", "Did you mean answer?")]
)
def test_a_judges_prompt_is_checked_up_front(prompt, message):
    with pytest.raises(ConfigError, match=f"rewards.0.prompt.*{re.escape(message)}"):
        make_reward_manager({"name": "judge", "model": "m", "prompt": prompt, "url": "http://localhost"}).check(
            rows_with(1)
        )
