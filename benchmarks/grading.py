"""How many answers a second the maths and code rewards grade."""

import argparse
import json
import time
from pathlib import Path

from jaxrl.data.rows import Row
from jaxrl.rewards.config import RewardConfig
from jaxrl.rewards.manager import RewardManager
from jaxrl.rewards.reward import TrainerState


def measure(title: str, reward_manager: RewardManager, texts: list[str], answers: list, column: str = "answer") -> None:
    rows = [Row("-", {column: answer}, "-") for answer in answers]
    start = time.perf_counter()
    right = reward_manager(rows, texts, [[0]] * len(rows), TrainerState()).total.sum()
    rate = len(rows) / (time.perf_counter() - start)
    print(f"{title}: {right:,.0f} of {len(rows):,} score 1, at {rate:,.0f} a second", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's test.jsonl")
    solutions = [json.loads(line)["answer"] for line in parser.parse_args().gsm8k.read_text().splitlines()]
    workings, finals = zip(*(solution.split("#### ") for solution in solutions), strict=True)
    numbers = [int(final.replace(",", "")) for final in finals]
    strict, lenient = (RewardManager([RewardConfig(name="math", lenient=it)], "answer") for it in (False, True))

    def boxed(answers: list) -> list[str]:
        return [rf"{working}\boxed{{{answer}}}" for working, answer in zip(workings, answers, strict=True)]

    measure("worked solutions, lenient", lenient, solutions, solutions)
    measure("boxed answers, strict", strict, boxed(list(finals)), solutions)
    measure("changed answers, strict", strict, boxed([number + 1 for number in numbers]), solutions)
    roots = [rf"\sqrt{{{number**2 + place % 2}}}" for place, number in enumerate(numbers)]
    measure("square roots, half of them wrong, workers' start included", strict, boxed(roots), solutions)
    squares = [rf"\boxed{{(x + {number})^2}}" for number in range(200)]
    expanded = [f"x^2 + {2 * number}x + {number**2 + number % 2}" for number in range(200)]
    measure("polynomials, half of them wrong", strict, squares, expanded)
    code = RewardManager([RewardConfig(name="code")], "answer")
    programs = [f"```python\nprint(int(input()) + {number})\n```" for number in range(200)]
    measure(
        "sandboxed programs of one test", code, programs, [{"inputs": [1], "outputs": [1 + it]} for it in range(200)]
    )
    functions = [f"```python\ndef add(x):\n    return x + {number}\n```" for number in range(200)]
    calls = [
        {"inputs": [[x] for x in range(20)], "outputs": list(range(it, it + 20)), "fn_name": "add"} for it in range(200)
    ]
    measure("sandboxed functions of 20 tests", code, functions, calls)
    asserts = [[f"assert add({x}) == {x + number}" for x in range(3)] for number in range(200)]
    measure("sandboxed functions of 3 asserts", code, functions, asserts, "test_list")


if __name__ == "__main__":
    main()
