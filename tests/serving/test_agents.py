"""Agents that drive the model with the official client, through the endpoint that a run hosts."""

import asyncio
import dataclasses
import itertools
import json
import random
import socket
import threading
import time
from pathlib import Path

import httpx2
import jax
import numpy as np
import openai
import pytest

import jaxrl
from jaxrl import train
from jaxrl.errors import ConfigError, EpisodeError
from tests import tiny
from tests.envs import chat
from tests.envs.chat import ROW, WAIT
from tests.serving.agents import extends, make, play, turn_of

ADD = {
    "type": "function",
    "function": {"name": "add", "strict": True, "parameters": {"type": "object", "properties": {}}},
}
ECHO = (
    f"environment={{agent: {__name__}:echo, max_context_tokens: 32}}",
    "rewards=[environment]",
    "rollout={prompts: 4, group_size: 8, max_new_tokens: 1, temperature: 1}",
)
SEEN = []
"""What the clients of `record` were told, in a list for each episode."""


def user(text):
    return {"role": "user", "content": text}


async def ask(client, *messages, **options):
    completion = await client.chat.completions.create(model="any", messages=messages, **options)
    return completion.choices[0].message


async def converse(client, turns=2):
    messages = [user("Begin.")]
    for turn in range(turns):
        messages += [await ask(client, *messages), user(f"Go on {turn}.")]
    return 1


async def echo(client, seed):
    """Whatever is said first, it shows one of four letters, and wants that back."""
    first = await ask(client, user("g o"))
    shown = random.Random(seed).choice("abcd")
    second = await ask(client, user("g o"), first, user(shown))
    return second.content.strip() == shown


async def record(client, seed):
    """Opens differently in each episode, goes on from its reply, and then starts afresh."""
    seen = []
    SEEN.append(seen)

    async def call(*messages, **options):
        extra = {"return_token_ids": True}
        completion = await client.chat.completions.create(
            model="any", messages=messages, logprobs=True, extra_body=extra, **options
        )
        seen.append(completion)
        return completion.choices[0].message

    opening = user(f"Episode {'x' * len(SEEN)}")
    first = await call(opening, max_tokens=5, temperature=0.1)
    await call(opening, first, user("More."), stop=list("abcdefghijklmnopqrstuvwxyz"))
    await call(user("Anew."))
    return len(first.content)


def test_training_uses_the_ids_and_log_probs_that_the_client_saw(job, caplog):
    folder = chat.folder_of(chat.PLAIN)
    encoder = chat.encoder_of(chat.PLAIN)
    tiny.edit_json(folder / "config.json", vocab_size=len(encoder.vocabulary))
    SEEN.clear()
    trainer = tiny.make_trainer(
        f"model.path={tiny.with_random_weights(folder)}",
        f"environment={{agent: {__name__}:record, max_context_tokens: 128}}",
        "rewards=[environment]",
        "rollout={prompts: 2, group_size: 6, max_new_tokens: 12, temperature: 1.5}",
        "algorithm.minibatches=2",
    )
    batch = tiny.rollout_of(trainer)
    by_opening = {tuple(seen[0].prompt_token_ids): seen for seen in SEEN}
    assert len(by_opening) == 12
    for turns, ids, length, old in zip(batch.turns, batch.token_ids, batch.lengths, batch.old_log_probs, strict=True):
        seen = by_opening[tuple(turns[0].context)]
        choices = [completion.choices[0] for completion in seen]
        assert [completion.prompt_token_ids for completion in seen] == [turn.context for turn in turns]
        assert [completion.usage.prompt_tokens for completion in seen] == [len(turn.context) for turn in turns]
        assert [id_ for choice in choices for id_ in choice.token_ids] == ids[:length].tolist()
        log_probs = [entry.logprob for choice in choices for entry in choice.logprobs.content]
        np.testing.assert_allclose(old[:length], log_probs, atol=1e-4)
        assert not any(character.islower() and character.isascii() for character in choices[1].message.content)

    first, second, third = zip(*batch.turns, strict=True)
    assert [max(len(turn.ids) for turn in turns) for turns in (first, third)] == [5, 12]
    assert any(not turn.is_cut and turn.ids[-1] not in encoder.stop_ids for turn in second), "no stop string came"
    joined = [turn for turn, following in zip(first, second, strict=True) if extends(following, turn)]
    assert any(chat.ids_of(encoder.decode_raw(turn.ids), encoder) != turn.ids for turn in joined)
    assert sum(map(len, batch.segments)) == 3 * 12 - len(joined)

    # The first turns asked for another temperature than the run's.
    rows = [turn.context + turn.ids for turn in first]
    logits = jaxrl.forward(*jaxrl.load(folder), [row + [0] * (64 - len(row)) for row in rows])
    for turn, log_softmax in zip(first, np.asarray(jax.nn.log_softmax(logits / 1.5)), strict=True):
        want = log_softmax[len(turn.context) - 1 + np.arange(len(turn.ids)), turn.ids]
        np.testing.assert_allclose(turn.log_probs, want, atol=1e-4)
    assert caplog.text.count("temperature=0.1, but the run samples with rollout.temperature=1.5") == 1


@pytest.mark.long
def test_an_agents_reward_rises(job):
    history = tiny.metrics_of(20, *ECHO, f"environment.agent={__name__}:vowels", "rollout.max_new_tokens=2")
    rewards = [step["reward/mean"] for step in history]
    assert np.mean(rewards[:3]) < 0.35 < 0.8 < np.mean(rewards[-3:])


async def vowels(client):
    first = await ask(client, user("g o"))
    second = await ask(client, user("g o"), first, user("a"))
    return sum(map(f"{first.content} {second.content}".split().count, "aeiou")) / 4


@pytest.mark.long
def test_an_agent_learns_a_task_that_needs_its_second_call(job):
    settings = "rollout.prompts=8", "optimizer.learning_rate=0.003", "algorithm.entropy_coef=0.05"
    rewards = [step["reward/mean"] for step in tiny.metrics_of(90, *ECHO, *settings)]
    # A policy that does not read the letter is right a quarter of the time, at best.
    assert np.mean(rewards[:3]) < 0.25 < 0.8 < np.mean(rewards[-5:])


def dawdle(base_url, api_key, model):
    """A plain function with a client of its own, which takes a different time in each run."""
    messages = [user("g o")]
    with httpx2.Client(base_url=base_url, headers={"Authorization": f"Bearer {api_key}"}, verify=False) as client:
        while len(messages) < 6 and "a" not in messages[-2:][0]["content"].split():
            time.sleep(random.SystemRandom().choice([0, 0, 0.05]))
            reply = client.post("/chat/completions", json={"model": model, "messages": messages}, timeout=None)
            messages += [reply.json()["choices"][0]["message"], user("b")]
    return {"reward": sum(ord(character) for message in messages for character in message["content"]) % 7, "one": 1}


@pytest.mark.parametrize("staleness", [0, pytest.param(2, marks=pytest.mark.long)])
def test_a_run_evaluates_and_resumes_to_the_same_bits_however_long_its_agent_takes(job, staleness, caplog):
    command = ["--config", "job.yaml", *ECHO, f"environment.agent={__name__}:dawdle", "data.eval=eval.jsonl"]
    command += [f"rollout={{prompts: 3, group_size: 4, max_new_tokens: 3, max_staleness: {staleness}}}"]
    assert train.main([*command, "run.dir=unbroken"]) == 0
    jaxrl.run_training(jaxrl.load_config("job.yaml", command[2:]), callbacks=lambda metrics: metrics["step"] == 1)
    assert train.main(command) == 0
    unbroken, resumed = (tiny.read_metrics(run, timings=False) for run in ("unbroken", "run"))
    assert unbroken[-2:] == resumed[-2:]
    assert tiny.bits(tiny.read_tensors("run/hf")) == tiny.bits(tiny.read_tensors("unbroken/hf"))
    assert resumed[-1]["eval/episode/one"] == 1 and resumed[-1]["grad_norm"] > 0
    assert any(step.get("rollout/staleness") for step in resumed) == bool(staleness)
    assert "sampled anew" not in caplog.text
    answer = json.loads(Path("run/answers.jsonl").read_text().splitlines()[0])
    assert answer["messages"][0]["role"] == "assistant"


async def unreliable(client, id):
    """Row 0 makes no call, 1 loses a connection, 2 runs out of turns, 3 leaves a call, and 4 makes two at once."""
    if id == 0:
        return 9
    calls = [asyncio.create_task(ask(client, user(letter))) for letter in "ab"[: 1 + (id in (3, 4))]]
    await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED if id == 3 else asyncio.ALL_COMPLETED)
    for call in calls:
        call.cancel()
    if id == 1:
        raise ConnectionResetError
    while id == 2:
        await ask(client, user("c"))
    return id


def test_episodes_that_fail_cannot_raise_an_evaluation(job):
    environment = {"agent": unreliable, "max_turns": 3}
    config = jaxrl.load_config("job.yaml", [*ECHO, "data.eval=eval.jsonl"], environment=environment)
    trainer = jaxrl.Trainer(config)
    assert len(trainer.log_probs(["a b"], ["c d"])[0]) == 3, "plain prompts need no agent"
    metrics = trainer.evaluate()
    assert metrics["eval/accuracy"] == pytest.approx((3 + 4 + 5) / 6)
    for name in ("no_turn", "failed_connections", "refused_calls"):
        assert metrics[f"eval/episode/{name}"] == pytest.approx(1 / 6)


def test_a_group_trains_beside_members_that_make_no_call(job):
    numbers = itertools.count()

    async def sometimes(client):
        return await vowels(client) if next(numbers) % 4 else 1

    config = jaxrl.load_config("job.yaml", ECHO, environment={"agent": sometimes})
    metrics = jaxrl.Trainer(config).step()
    assert metrics["reward/unscored"] == 32 * metrics["episode/no_turn"] == 8
    assert metrics["grad_norm"] > 0


@pytest.mark.parametrize("template", [chat.PLAIN, chat.HERMES], ids=["plain", "hermes"])
@pytest.mark.parametrize(
    ("reply", "end", "kept"),
    [("hello", chat.END, "hello"), (" hello \n", chat.END, " hello \n"), ("hello ", "", "hello "), ("", chat.END, "")],
)
def test_a_call_that_extends_a_reply_keeps_its_sampled_ids(template, reply, end, kept):
    episode, (first, second) = play(make(converse, template), (reply, end), "bye")
    assert extends(second, first)
    assert chat.encoder_of().decode_raw(second.context) == (
        f"<|im_start|>user\nBegin.<|im_end|>\n<|im_start|>assistant\n{kept}<|im_end|>\n"
        "<|im_start|>user\nGo on 0.<|im_end|>\n<|im_start|>assistant\n"
    )
    assert [message["content"] for message in episode.messages] == [reply, "Go on 0.", "bye"]
    assert (episode.score, episode.last_reply, episode.truncated) == (1, "bye", False)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_keeps_its_own_json(stream):
    async def calculate(client):
        messages = [user("Add.")]
        if stream:
            async with client.chat.completions.stream(model="any", messages=messages, tools=[ADD]) as events:
                message = (await events.get_final_completion()).choices[0].message
        else:
            message = await ask(client, *messages, tools=[ADD])
        (call,) = message.tool_calls
        total = sum(json.loads(call.function.arguments).values())
        await ask(
            client, *messages, message, {"role": "tool", "tool_call_id": call.id, "content": str(total)}, tools=[ADD]
        )

    call = '<tool_call>{"name":"add","arguments":{"a":1,"b":2}}</tool_call>'
    episode, (first, second) = play(make(calculate), call, "3")
    assert extends(second, first)
    assert episode.parsed_messages[0]["tool_calls"][0]["function"] == {"name": "add", "arguments": {"a": 1, "b": 2}}
    assert (episode.messages[1], episode.score) == ({"role": "tool", "content": "3"}, None)


@pytest.mark.parametrize(("reply", "history"), [("hello", "hell"), ("hello", "hello you"), ("<think>a</think>b", None)])
def test_a_history_that_the_agent_or_the_template_changed_is_read_as_it_was_sent(reply, history):
    async def edit(client):
        message = await ask(client, user("Begin."))
        await ask(client, user("Begin."), {"role": "assistant", "content": history or message.content}, user("On."))

    _, (_, second) = play(make(edit), reply, "bye")
    assert second.context == chat.ids_of(
        f"<|im_start|>user\nBegin.<|im_end|>\n<|im_start|>assistant\n{history or 'b'}<|im_end|>\n"
        "<|im_start|>user\nOn.<|im_end|>\n<|im_start|>assistant\n"
    )


def test_a_plain_function_gets_a_plain_client_the_row_and_the_options():
    def agent(client, model, prompt, answer, seed, bonus):
        completion = client.completions.create(model=model, prompt=prompt)
        return {"reward": int(completion.choices[0].text == answer) + bonus, "seed": seed}

    episode, (turn,) = play(make(agent, options={"bonus": 2}), "42")
    assert (episode.score, episode.metrics["seed"], turn.context) == (3, 5, chat.ids_of("Begin."))


def test_calls_made_at_once_each_get_the_turn_that_was_sampled_for_them():
    async def fan_out(client):
        replies = await asyncio.gather(*(ask(client, user(letter)) for letter in "xyz"))
        return [reply.content for reply in replies] == ["X", "Y", "Z"]

    with make(fan_out).started([ROW], [0]) as (episode,):
        context = episode.opening
        while context:
            letter = chat.encoder_of().decode_raw(context).removeprefix("<|im_start|>user\n")[0]
            context = episode.reply(turn_of(context, letter.upper())).result(WAIT)
    assert (episode.score, episode.metrics["turns"]) == (1, 3)


@pytest.fixture
def warm_client():
    """The client imports much of itself in its first call, which would count against a short timeout."""
    play(make(converse), "hello", "bye")


def test_the_wait_for_the_model_has_no_time_limit_and_a_retry_gets_the_first_attempts_turn(warm_client):
    has_turn, has_given_up = threading.Event(), threading.Event()

    async def impatient(client):
        attempt = asyncio.create_task(ask(client, user("Begin.")))
        await asyncio.to_thread(has_turn.wait)
        attempt.cancel()
        has_given_up.set()
        return (await ask(client, user("Begin."))).content == "hello"

    with make(impatient, timeout=3).started([ROW], [0]) as (episode,):
        has_turn.set()
        assert has_given_up.wait(WAIT)
        time.sleep(3.5)
        assert episode.reply(turn_of(episode.opening, "hello")).result(WAIT) is None
    assert (episode.score, episode.metrics["turns"], episode.metrics["abandoned_calls"]) == (1, 1, 1)


@pytest.mark.parametrize(
    ("limit", "length", "code"),
    [
        ({"max_turns": 1}, 1, "max_turns_exceeded"),
        ({"max_context_tokens": 64}, 35, "context_length_exceeded"),
        ({"max_context_tokens": 64}, 500, "context_length_exceeded"),
    ],
)
@pytest.mark.parametrize("catches", [True, False])
def test_a_call_beyond_a_limit_is_refused_and_truncates_the_episode(limit, length, code, catches):
    codes = []

    async def agent(client):
        await ask(client, user("Begin."))
        with pytest.raises(openai.BadRequestError) as refusal:
            await ask(client, user("x" * length))
        codes.append(refusal.value.code)
        if not catches:
            raise RuntimeError("A framework's own error") from refusal.value
        return 0.5

    episode, _ = play(make(agent, **limit), "hello")
    assert codes == [code]
    assert (episode.truncated, episode.is_lost, episode.score) == (True, not catches, 0.5 if catches else None)


@pytest.mark.parametrize("pause", [3600, 0.2], ids=["hangs", "retries a refused call"])
def test_an_agent_that_gets_nowhere_times_out_and_is_cancelled(pause, warm_client):
    is_cancelled = threading.Event()

    async def stubborn(client):
        try:
            while True:
                await asyncio.gather(ask(client, user("Begin.")), asyncio.sleep(pause), return_exceptions=True)
        finally:
            is_cancelled.set()

    episode, _ = play(make(stubborn, max_turns=1, timeout=3), "hello")
    assert episode.is_lost and episode.metrics["timeouts"] == 1 and is_cancelled.wait(WAIT)
    assert bool(episode.metrics["refused_calls"]) == (pause < 1)


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (lambda: {}["door"], r"train.jsonl, line 7: it raised KeyError: 'door' \(.*test_agents.py, line"),
        (lambda: exit(3), "it raised SystemExit: 3"),
        (lambda: "good", "it returned 'good'; it should return a finite number"),
        (lambda: float("inf"), "it returned inf"),
        (lambda: {"score": 1}, "with the key reward"),
        (lambda: {"reward": 1, "note": "fine"}, "a dict of numbers"),
    ],
)
def test_a_fault_in_the_agent_stops_the_run(ending, message):
    async def agent(client):
        await ask(client, user("Begin."))
        return ending()

    with pytest.raises(EpisodeError, match=message):
        play(make(agent), "hello")


def test_a_failed_connection_loses_the_episode():
    async def agent(client):
        await ask(client, user("Begin."))
        raise ConnectionResetError

    episode, _ = play(make(agent), "hello")
    assert episode.is_lost and episode.metrics["failed_connections"] == 1


def test_an_agent_that_never_calls_the_model_stops_the_run():
    with (
        pytest.raises(EpisodeError, match=r"before any call to base_url .* 16 failed episodes"),
        make(lambda: 1).started([ROW] * 16, range(16)),
    ):
        pass


def test_a_request_for_alternatives_is_refused():
    async def agent(client):
        await ask(client, user("Begin."), logprobs=True, top_logprobs=2)

    with pytest.raises(EpisodeError, match="Set top_logprobs to 0"):
        play(make(agent))


def test_each_episode_has_a_url_on_loopback_that_ends_with_it_and_an_early_end_frees_the_agent():
    urls = []
    ended = threading.Semaphore(0)

    def agent(client, base_url):
        urls.append(base_url)
        try:
            client.chat.completions.create(model="any", messages=[user("Begin.")])
        finally:
            ended.release()

    factory = make(agent)
    with factory.started([ROW], [0]), factory.started([ROW], [0]):
        assert len(set(urls)) == 2 and all(url.startswith("http://127.0.0.1:") for url in urls)
        assert httpx2.get(f"{urls[0]}/models").json()["data"][0]["id"] == "tiny"
    assert httpx2.get(f"{urls[0]}/models").status_code == 404
    assert ended.acquire(timeout=WAIT) and ended.acquire(timeout=WAIT)


def test_an_agents_own_client_does_not_go_through_a_proxy(monkeypatch):
    async def agent(base_url, api_key):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
            return await converse(client, turns=1)

    with socket.socket() as deaf_proxy:
        deaf_proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{deaf_proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", "example.org")
        monkeypatch.setenv("NO_PROXY", "example.org")
        assert play(make(agent), "hello")[0].score == 1


@pytest.mark.parametrize(
    ("config", "columns", "message"),
    [
        ({"tools": ["calculator"]}, {}, "environment.tools cannot apply"),
        ({"concurrency": 2}, {}, "environment.concurrency cannot apply"),
        ({"options": {"turn": 1}}, {}, "options do not suit .* 'turn'"),
        ({"options": {"client": 1}}, {}, "environment.options.client cannot apply"),
        ({"options": {"turns": 1}}, {"turns": 2}, "has a column turns"),
        ({"agent": lambda client, question: 1}, {}, "cannot be called on train.jsonl, line 7: .* 'question'"),
    ],
)
def test_what_cannot_work_is_named_before_the_agent_runs(config, columns, message):
    with pytest.raises((ConfigError, EpisodeError), match=message):
        make(**{"agent": converse} | config).encode(dataclasses.replace(ROW, columns=columns))


def test_a_system_prompt_reaches_the_agent_or_is_refused():
    async def agent(client, messages):
        await ask(client, *messages)

    row = dataclasses.replace(ROW, system_prompt="Be brief.")
    assert play(make(agent), "hello", row=row)[1][0].context == chat.encoder_of(chat.HERMES).encode(row)
    with pytest.raises(EpisodeError, match="has a system prompt, which the agent would not see"):
        make(converse).encode(row)


def test_the_agents_result_is_the_reward_unless_another_is_named():
    config = jaxrl.load_config(None, ["model.path=any", "environment.agent=my.py:agent"])
    assert [reward.name for reward in config.rewards] == ["environment"]
