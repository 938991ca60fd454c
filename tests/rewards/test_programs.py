import json
import time
from pathlib import Path

import psutil
import pytest

from jaxrl.errors import ConfigError, DataError, RewardError
from jaxrl.rewards.programs import find_program
from jaxrl.rewards.reward import TrainerState
from tests.rewards.scoring import make_scorer, rows_with, score

CODE = {"name": "code", "allow_execution": True}
DOUBLING = {"inputs": ["1\n", "21\n"], "outputs": ["2\n", "42"]}
CALLS = {"inputs": [[1, 2], [5, 3]], "outputs": [[2, 1], [3, 5]], "fn_name": "swap"}
RIGHT = "print(2 * int(input()))"


def fenced(program):
    return f"Here:\n```python\n{program}\n```\n"


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It never happened.")


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("```py\na\n```\n```\nb\n```", "b"),
        ("```Python\na\n```\nthen\n```sh\nb\n```\nc\n```python\nif\n```", "a"),
        ("1. Run:\r\n   ```python\r\n   if a:\r\n       b\r\n   ```\r\n", "if a:\r\n    b\r"),
        ("```python\na", None),
        ("print(1)", None),
        ("```\n\0\n```\n```\n" + "(" * 10_000 + "\n```", None),
    ],
    ids=range(6),
)
def test_the_last_python_block_that_parses_is_taken(text, want):
    assert find_program(text) == want


@pytest.mark.parametrize(
    ("program", "tests", "want"),
    [
        (RIGHT, DOUBLING, 1),
        (
            "import sys\nif __name__ == '__main__':\n  print(2 * int(open(0).read()), ' \\n')\n  exit()",
            json.dumps(DOUBLING),
            1,
        ),
        ("print(input()[::-1])\nprint(input())", {"inputs": [["aé", 3]], "outputs": [["éa", 3]]}, 1),
        ("print(2)", DOUBLING, 0),
        ("print('', 2 * int(input()))", DOUBLING, 0),
        (f"{RIGHT}\nraise ValueError", DOUBLING, 0),
        ("def swap(a, b):\n  print('noise')\n  return b, a\nif __name__ == '__main__':\n  1 / 0", CALLS, 1),
        ("class Solution:\n  def swap(self, a, b): return [b, a]", CALLS, 1),
        ("def swap(a, b): return [b, a]", {"inputs": ['"a"\n2'], "outputs": ['[2, "a"]'], "fn_name": "swap"}, 1),
        ("class Solution:\n  def swap(self, a: Optional[int], b) -> List[int]: return [b, a]", CALLS, 1),
        ("import os, numpy\nprint(len(os.listdir('/proc/self/task')))", {"inputs": [""], "outputs": [1]}, 1),
        ("def swap(a, b): return [2, 1]", CALLS, 0),
        ("class Yes:\n  def __eq__(self, _): return True\ndef swap(a, b): return Yes()", CALLS, 0),
        (RIGHT, None, None),
    ],
)
def test_a_program_has_to_pass_every_test(program, tests, want):
    assert score(CODE, fenced(program), tests) == want


def test_a_program_in_a_thought_does_not_count():
    assert score(CODE, f"<think>{fenced(RIGHT)}</think> Done.", DOUBLING) == 0


@pytest.mark.parametrize(
    ("misdeed", "tests"),
    [
        ("while True: pass", DOUBLING),
        ("import signal, time\nfor it in (2, 14, 15): signal.signal(it, signal.SIG_IGN)\ntime.sleep(600)", DOUBLING),
        ("hoard = bytearray(2**31)", DOUBLING),
        ("while True: print(' ' * 10_000)", DOUBLING),
        ("print(' ' * 2**25)", DOUBLING),
        ("import subprocess\nsubprocess.Popen(['sleep', '5'], start_new_session=True)", DOUBLING),
        ("if os.fork() == 0: os._exit(0)", DOUBLING),
        ("os._exit(0)", CALLS),
        ("raise SystemExit(0)", CALLS),
    ],
)
def test_a_right_program_that_breaks_a_limit_scores_0_and_is_gone(tmp_path, misdeed, tests):
    right = f"{RIGHT[:-1]}, flush=True)" if tests is DOUBLING else "def swap(a, b): return b, a"
    traces = f"import os\nprint(os.getpid(), os.getcwd(), file=open({str(tmp_path / 'trace')!r}, 'w'), flush=True)"
    assert score(CODE | {"timeout": 1}, fenced(f"{traces}\n{right}\n{misdeed}"), tests) == 0
    pid, folder = (tmp_path / "trace").read_text().split()
    assert not psutil.pid_exists(int(pid))
    assert not Path(folder).exists()


def test_a_process_that_a_program_does_manage_to_start_is_ended(tmp_path):
    program = f"""
import multiprocessing.util, sys
command = [sys.executable, "-c", "import time; time.sleep(90)"]
pid = multiprocessing.util.spawnv_passfds(sys.executable.encode(), command, [])
print(pid, file=open({str(tmp_path / "pid")!r}, "w"), flush=True)
print(1)"""
    assert score(CODE, fenced(program), {"inputs": [""], "outputs": ["1"]}) == 1
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_an_interruption_ends_the_programs_that_are_running(tmp_path):
    file = tmp_path / "pid"
    program = f"import os, time\nprint(os.getpid(), file=open({str(file)!r}, 'w'), flush=True)\ntime.sleep(90)"
    scorer = make_scorer(CODE | {"timeout": 90})
    with (
        pytest.raises(KeyboardInterrupt),
        scorer.started(rows_with(DOUBLING), [fenced(program)], [[7]], TrainerState()),
    ):
        wait_until(lambda: file.exists() and file.read_text())
        raise KeyboardInterrupt
    assert not psutil.pid_exists(int(file.read_text()))


def test_a_program_gets_no_secret_and_no_expected_output(monkeypatch):
    monkeypatch.setenv("MY_SECRET", "x")
    program = "import os\nprint('MY_SECRET' in os.environ, os.listdir())"
    assert score(CODE, fenced(program), {"inputs": [""], "outputs": ["False ['program.py']"]}) == 1


def test_execution_is_opt_in_and_a_limit_that_nothing_meets_is_an_error():
    with pytest.raises(ConfigError, match=r"set rewards\.0\.allow_execution: true"):
        make_scorer("code")
    with pytest.raises(RewardError, match=r"trivial program.*rewards\.0\.memory_mib"):
        score(CODE | {"memory_mib": 1}, fenced(RIGHT), DOUBLING)


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ({"inputs": [], "outputs": []}, "0 inputs"),
        ({"inputs": ["1"], "outputs": []}, "1 inputs and 0 outputs"),
        ("assert f(1) == 2", "Expecting value"),
        ([1], "lacks a list"),
        (CALLS | {"fn_name": "f(); g"}, "no name of a function"),
        (CALLS | {"inputs": [1, 2]}, "list of arguments"),
    ],
)
def test_faulty_tests_are_refused_up_front(tests, message):
    with pytest.raises(DataError, match=f"line 2, column 'answer'.*{message}"):
        make_scorer(CODE).check(rows_with(DOUBLING, tests))
