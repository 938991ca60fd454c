"""The tokens a second of `jaxrl serve` against `generate` on the same prompts, and its memory over many requests."""

import argparse
import asyncio
import contextlib
import os
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import openai
import psutil

from jaxrl import RolloutModel

WORDS = ["river", "number", "window", "garden", "letter", "engine", "market", "winter", "bridge", "story"]
WARM_UP_ROUNDS = 1
SETTINGS = {"temperature": 1.0, "ignore_eos": True}


def make_prompts(count: int, seed: int) -> list[str]:
    """Returns prompts that part at their first word, so that no round finds those of the last in the cache."""
    rng = random.Random(seed)
    return [f"{rng.randrange(10**9)} {' '.join(rng.choices(WORDS, k=rng.randint(8, 32)))}" for _ in range(count)]


@contextlib.contextmanager
def started_server(model: str, dtype: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "jaxrl.serve", model, "--port", "0", "--dtype", dtype]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            urls = (match[0] for line in server.stdout if (match := re.search(r"http://\S+/v1", line)))
            yield next(urls, None) or sys.exit("The server did not start."), psutil.Process(server.pid)
        finally:
            server.terminate()


async def ask_all(url: str, model: str, prompts: list[str], clients: int, tokens: int, stream: bool) -> float:
    """Has `clients` clients work through the prompts. Returns the tokens that they got in a second."""
    waiting = iter(prompts)
    counts = []

    async def work(client: openai.AsyncOpenAI) -> None:
        for prompt in waiting:
            request = {"model": model, "messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
            if stream:
                request |= {"stream": True, "stream_options": {"include_usage": True}}
            reply = await client.chat.completions.create(**request, extra_body=SETTINGS)
            last = [chunk async for chunk in reply][-1] if stream else reply
            counts.append(last.usage.completion_tokens)

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        start = time.perf_counter()
        await asyncio.gather(*(work(client) for _ in range(clients)))
        return sum(counts) / (time.perf_counter() - start)


def generate_all(model: RolloutModel, prompts: list[str], tokens: int) -> float:
    start = time.perf_counter()
    completions = model.generate(prompts, max_new_tokens=tokens, **SETTINGS)
    return sum(len(completion.token_ids) for completion in completions) / (time.perf_counter() - start)


def wait_until_idle(server: psutil.Process) -> None:
    """Waits for the programs that the server compiles in the background, to suit the load that it has seen."""
    while server.cpu_percent(interval=0.5) > 5:
        pass


def compare_speed(arguments: argparse.Namespace, url: str, server: psutil.Process) -> None:
    model = RolloutModel(arguments.model, dtype=arguments.dtype)
    model.load_weights()

    def serve_all(prompts: list[str], stream: bool) -> float:
        speed = asyncio.run(ask_all(url, arguments.model, prompts, arguments.clients, arguments.tokens, stream))
        wait_until_idle(server)
        return speed

    speeds: dict[str, list[float]] = {"generate": [], "serve": [], "serve, streamed": []}
    # The ways take turns, so that a busy moment slows all alike. The first round compiles, and does not count.
    for round_ in range(WARM_UP_ROUNDS + arguments.rounds):
        prompts = make_prompts(arguments.clients, round_)
        speeds["generate"].append(generate_all(model, prompts, arguments.tokens))
        speeds["serve"].append(serve_all(prompts, stream=False))
        speeds["serve, streamed"].append(serve_all(["A " + prompt for prompt in prompts], stream=True))
    medians = {name: statistics.median(rounds[WARM_UP_ROUNDS:]) for name, rounds in speeds.items()}
    for name, speed in medians.items():
        print(f"{name}: {speed:,.0f} tokens/s, {speed / medians['generate']:.2f} times generate", flush=True)


def watch_memory(arguments: argparse.Namespace, url: str, server: psutil.Process) -> None:
    part = arguments.requests // 4
    for index in range(5):
        prompts = make_prompts(part, seed=1000 + index)
        asyncio.run(ask_all(url, arguments.model, prompts, arguments.clients, tokens=4, stream=index % 2 == 1))
        wait_until_idle(server)
        when = f"{index * part:,} more requests" if index else f"{part:,} requests to warm up"
        print(f"server's memory after {when}: {server.memory_info().rss / 2**20:,.0f} MiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--clients", type=int, default=64, help="at once, each with one prompt a round (default: 64)")
    parser.add_argument("--tokens", type=int, default=128, help="in each completion (default: 128)")
    parser.add_argument("--rounds", type=int, default=3, help="timed rounds; 0 skips them (default: 3)")
    parser.add_argument("--requests", type=int, default=2000, help="for the memory; 0 skips it (default: 2000)")
    arguments = parser.parse_args()
    # Both processes hold the model, so on a GPU neither may take most of its memory at the start.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.45")
    with started_server(arguments.model, arguments.dtype) as (url, server):
        if arguments.rounds:
            compare_speed(arguments, url, server)
        if arguments.requests:
            watch_memory(arguments, url, server)


if __name__ == "__main__":
    main()
