"""What a program may not do. Each guard is tried on files, servers and processes that the test sets up."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from pathlib import Path

import psutil
import pytest

from jaxrl.errors import ConfigError, RewardError
from jaxrl.rewards.reward import TrainerState
from tests.rewards.scoring import fenced, make_reward_manager, rows_with, score

DOUBLING = {"inputs": ["1\n", "21\n"], "outputs": ["2\n", "42"]}
CALLS = {"inputs": [[1]], "outputs": [2], "fn_name": "double"}
RIGHT = "print(2 * int(input()), flush=True)"


@contextlib.contextmanager
def only(tool):
    """Hides the other tools from the workers that start meanwhile, and gives the folder of their scratch folders."""
    if tool == "bubblewrap" and not shutil.which("bwrap") and not os.environ.get("CI"):
        pytest.skip("bubblewrap is not installed")
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        (scratch := Path(folder, "scratch")).mkdir()
        patch.setenv("TMPDIR", str(scratch))
        patch.setenv("MY_SECRET", "x")
        for program in ("rm", "chmod", *["bwrap"] * (tool == "bubblewrap")):
            Path(folder, program).symlink_to(shutil.which(program))
        patch.setenv("PATH", folder)
        if tool != "sandlock":
            Path(folder, "sandlock.py").write_text("raise ImportError")
            patch.syspath_prepend(folder)
        yield scratch


def manager_in(tool, **keys):
    try:
        return make_reward_manager({"name": "code", "concurrency": 1, "allow_execution": tool == "none"} | keys)
    except ConfigError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{tool} does not work on this machine")


@pytest.fixture(params=["sandlock", "bubblewrap"])
def confined(request):
    with only(request.param):
        yield manager_in(request.param)


def succeeds(reward_manager, statement):
    """Raises if the program does not run to its end."""
    program = f"import ctypes, os, resource, socket\ntry:\n  {statement}\n  print(1)\nexcept OSError:\n  print(0)"
    worked, failed = (
        score(reward_manager, fenced(program), {"inputs": [""], "outputs": [output]}) for output in (1, 0)
    )
    assert worked != failed, statement
    return bool(worked)


@pytest.fixture
def misdeeds(tmp_path):
    """Statements that all work without a sandbox."""
    (file := tmp_path / "answers.txt").write_text("42")
    with contextlib.ExitStack() as stack:
        short_folder = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))
        other = stack.enter_context(subprocess.Popen(["/bin/sleep", "600"]))
        stack.callback(other.kill)
        connections = []
        for family, kind, address in (
            (socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0)),
            (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", 0)),
            (socket.AF_UNIX, socket.SOCK_STREAM, f"{short_folder}/socket"),
            (socket.AF_UNIX, socket.SOCK_STREAM, f"\0{uuid.uuid4()}"),
        ):
            server = stack.enter_context(socket.socket(family, kind))
            server.bind(address)
            if kind == socket.SOCK_STREAM:
                server.listen()
            # A datagram that nobody takes is refused only at the second try.
            connections.append(
                f"s = socket.socket({family}, {kind}); s.connect({server.getsockname()!r}); s.send(b'x'); s.send(b'x')"
            )
        # Through the C library, so that Python's own audit hook cannot be what stops them.
        libc = "ctypes.CDLL(None)"
        yield [
            *connections,
            f"open('{file}').read()",
            f"open('{file}', 'a').write('x')",
            f"open('{tmp_path}/new.txt', 'w')",
            f"os.listdir('{tmp_path}')",
            f"os.chmod('{file}', 0o644)",
            f"os.utime('{file}', (1, 1))",
            f"os.symlink('{file}', 'link'); open('link').read()",
            f"os.link('{file}', 'link'); open('link').read()",
            f"open('{__file__}').read()",
            f"open('/proc/{other.pid}/environ').read()",
            f"os.setpriority(os.PRIO_PROCESS, {other.pid}, 19)",
            f"{libc}.kill({other.pid}, 0) and os.close(-1)",
            f"pid = {libc}.fork(); pid or os._exit(0); pid < 0 and os.close(-1)",
        ]


def test_a_program_reaches_no_file_server_or_process(confined, misdeeds):
    assert [statement for statement in misdeeds if succeeds(confined, statement)] == []
    assert not succeeds(confined, "open(os.__file__, 'a')")


def test_without_a_sandbox_it_could_so_that_takes_a_switch(misdeeds, caplog):
    with only("none"):
        with pytest.raises(ConfigError, match=r"pip install sandlock.*bubblewrap.*rewards\.0\.allow_execution: true"):
            make_reward_manager("code")
        reward_manager = manager_in("none")
        assert [statement for statement in misdeeds if not succeeds(reward_manager, statement)] == []
    assert "with your own rights" in caplog.text


def test_the_switch_does_not_turn_off_a_sandbox_that_works(tmp_path):
    assert not succeeds(manager_in("a sandbox", allow_execution=True), f"os.listdir('{tmp_path}')")


def test_a_program_has_python_and_a_fresh_folder_but_no_secret(confined):
    program = """
import ctypes, os, numpy, tempfile
print(dict(os.environ), os.listdir(), ctypes.CDLL(None).getenv(b"MY_SECRET"), list({"a", "b", "c"}) == list("cab"))
print("x", file=open("notes.txt", "w"))
tempfile.mkstemp()"""
    assert score(confined, fenced(program), {"inputs": [""] * 3, "outputs": ["{} ['program.py'] 0 True"] * 3}) == 1


def programs_under(scratch):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] * process.cwd().startswith(str(scratch))
    return found


def wait_until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    pytest.fail("It never happened.")


@pytest.mark.parametrize("tool", ["sandlock", "bubblewrap", "none"])
def test_a_right_program_that_breaks_a_limit_scores_0_and_is_gone(tool):
    breaches = [
        "while True: pass",
        "import signal, time\nfor it in (2, 14, 15): signal.signal(it, signal.SIG_IGN)\nos.close(1)\ntime.sleep(600)",
        "hoard = bytearray(2**31)",
        "open('large', 'w').write(' ' * 2**25)",
        "import subprocess\nsubprocess.Popen(['sleep', '5'], start_new_session=True)",
        "if os.fork() == 0: os._exit(0)",
    ]
    with only(tool) as scratch:
        reward_manager = manager_in(tool, timeout=1.5)
        for right, tests, own_breaches in (
            (RIGHT, DOUBLING, ["while True: print(' ' * 10_000)", "print(' ' * 2**25)"]),
            ("def double(x): return 2 * x", CALLS, ["os._exit(0)", "raise SystemExit(0)"]),
        ):
            assert score(reward_manager, fenced(right), tests) == 1
            for breach in (*breaches, *own_breaches):
                assert score(reward_manager, fenced(f"import os\n{right}\n{breach}"), tests) == 0, breach
        deep = "import os\nfor _ in range(1200): os.mkdir('a'); os.chdir('a')"
        assert score(reward_manager, fenced(f"{RIGHT}\n{deep}"), DOUBLING) == 1
        wait_until(lambda: not programs_under(scratch))
        assert not list(scratch.glob("jaxrl-*"))


@pytest.mark.parametrize("tool", ["sandlock", "bubblewrap"])
def test_an_interruption_ends_the_programs_that_are_running(tool):
    program = fenced("import time\nopen('started', 'w')\ntime.sleep(600)")
    with only(tool) as scratch:
        reward_manager = manager_in(tool, timeout=600)
        with (
            pytest.raises(KeyboardInterrupt),
            reward_manager.started(rows_with(DOUBLING), [program], [[7]], TrainerState()),
        ):
            wait_until(lambda: list(scratch.glob("*/started")))
            assert programs_under(scratch)
            raise KeyboardInterrupt
        wait_until(lambda: not programs_under(scratch))
        assert not list(scratch.glob("jaxrl-*"))


def test_a_limit_that_nothing_meets_is_an_error():
    with pytest.raises(RewardError, match=r"trivial program.*rewards\.0\.memory_mib"):
        score(manager_in("a sandbox", memory_mib=1), fenced(RIGHT), DOUBLING)
