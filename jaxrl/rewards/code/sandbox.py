"""Starts a Python process that sees its own installation and a scratch folder, and nothing else.

Sandlock confines it with Landlock and seccomp, and bubblewrap with namespaces. This runs in a grading worker, since
both fork, which is slow and unsafe in the trainer.
"""

import contextlib
import functools
import io
import os
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

from jaxrl.rewards.code.seccomp import no_new_processes

Tool = Literal["sandlock", "bubblewrap", "none"]
Role = Literal["script", "library", "checker"]
_GUEST = str(Path(__file__).with_name("guest"))
_PYTHON = os.path.realpath(sys.executable)
_USER_PACKAGES = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
_PACKAGES = [*site.getsitepackages(), *_USER_PACKAGES]
_DEVICES = ["/dev/null", "/dev/urandom"]
# The guest clears these once Python has read them. With a fixed seed, sets keep their order and scores repeat.
_ENVIRONMENT = {"PYTHONHOME": f"{sys.base_prefix}:{sys.base_exec_prefix}", "PYTHONHASHSEED": "0"}
# Landlock guards what files hold, but not their modes, owners and times, nor how other processes are scheduled.
_DENIED_CALLS = """
    chmod fchmodat fchmodat2 chown lchown fchownat utime utimes utimensat futimesat setxattr lsetxattr removexattr
    lremovexattr setpriority ioprio_set sched_setaffinity sched_setscheduler sched_setparam sched_setattr
    settimeofday clock_settime clock_adjtime adjtimex
"""


class Sandbox(NamedTuple):
    tool: Tool
    seconds: float
    """The time limit of one test."""
    memory_bytes: int


class Process(NamedTuple):
    stdin: int
    stdout: io.BufferedReader
    succeeds_within: Callable[[float], bool]


@contextlib.contextmanager
def started(sandbox: Sandbox, role: Role, files: Mapping[str, str], tests: int = 1) -> Iterator[Process]:
    """Starts a sandboxed process with `files` in its folder. Afterwards the process is ended and the folder removed."""
    limits = str(sandbox.seconds * tests), str(sandbox.memory_bytes)
    command = [_PYTHON, "-S", "-B", "-X", "utf8", f"{_GUEST}/start.py", role, *limits, *_PACKAGES]
    start = {"sandlock": _in_sandlock, "bubblewrap": _in_bubblewrap, "none": _as_subprocess}[sandbox.tool]
    with _scratch_folder() as folder:
        for name, text in files.items():
            Path(folder, name).write_bytes(text.encode(errors="replace"))
        with start(command, folder) as process:
            yield process


@functools.cache
def _readable_paths() -> list[str]:
    """Returns what a program may read: not all of /usr or of Python's prefix, where projects and data often lie."""
    libraries = [f"{root}/{name}" for root in ("", "/usr", sys.base_prefix, sys.prefix) for name in ("lib", "lib64")]
    paths = dict.fromkeys([*libraries, *_PACKAGES, "/etc/ld.so.cache", _PYTHON, _GUEST])
    return [path for path in paths if Path(path).exists()]


@contextlib.contextmanager
def _in_sandlock(command: list[str], folder: str) -> Iterator[Process]:
    import sandlock

    policy = sandlock.Sandbox(
        fs_readable=_readable_paths(),
        fs_writable=[folder, *_DEVICES],
        cwd=folder,
        clean_env=True,
        env=_ENVIRONMENT,
        max_processes=1,
        extra_deny_syscalls=_DENIED_CALLS.split(),
    )
    piped = sandlock.StdioMode.PIPED
    with policy.popen(command, stdin=piped, stdout=piped, stderr=sandlock.StdioMode.NULL) as process:
        stdout = io.BufferedReader(process.stdout)
        yield Process(process.stdin.fileno(), stdout, lambda seconds: process.wait(seconds).success)


@contextlib.contextmanager
def _in_bubblewrap(command: list[str], folder: str) -> Iterator[Process]:
    if (program := shutil.which("bwrap")) is None:
        raise FileNotFoundError("bwrap")
    options = ["--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    for option, paths in (("--ro-bind", _readable_paths()), ("--dev-bind", _DEVICES), ("--bind", [folder])):
        options += [word for path in paths for word in (option, path, path)]
    options += ["--remount-ro", "/", "--chdir", folder]
    with tempfile.TemporaryFile() as rules:
        rules.write(no_new_processes())
        rules.seek(0)
        command = [program, *options, "--seccomp", str(rules.fileno()), *command]
        with _as_subprocess(command, folder, pass_fds=[rules.fileno()]) as process:
            yield process


@contextlib.contextmanager
def _as_subprocess(command: list[str], folder: str, **options: Any) -> Iterator[Process]:
    def succeeds_within(seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            return process.wait(seconds) == 0
        return False

    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=folder, env=_ENVIRONMENT, start_new_session=True, **pipes, **options) as process:
        assert process.stdin and isinstance(process.stdout, io.BufferedReader)
        try:
            yield Process(process.stdin.fileno(), process.stdout, succeeds_within)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[str]:
    folder = tempfile.mkdtemp(prefix="jaxrl-")
    try:
        yield folder
    finally:
        try:
            shutil.rmtree(folder)
        except (OSError, RecursionError):  # The program has made folders that are locked, or nested very deeply.
            subprocess.run(["chmod", "-R", "u+rwx", folder], check=False)
            subprocess.run(["rm", "-rf", folder], check=False)
