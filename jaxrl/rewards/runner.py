"""Runs `program.py` of the current folder under limits. It is a script of its own, and imports nothing of jaxrl.

Given the name of a function, it reads that function's arguments and writes its result, both as JSON.
"""

import __future__

import json
import math
import os
import resource
import signal
import sys
import types

OUTPUT_BYTES = 2**24
_REFUSED = frozenset(
    ("os.exec", "os.fork", "os.forkpty", "os.kill", "os.killpg", "os.posix_spawn", "os.system", "subprocess.Popen")
)


def main(seconds: float, memory_bytes: int, function_name: str) -> None:
    # The parent keeps the time. These two are for when it has died.
    signal.alarm(math.ceil(seconds) + 1)
    limits = {
        resource.RLIMIT_CPU: math.ceil(seconds) + 1,
        resource.RLIMIT_AS: memory_bytes,
        resource.RLIMIT_FSIZE: OUTPUT_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    # NumPy would set aside memory for a thread on every core, and on a large machine pass the limit as it is imported.
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    sys.addaudithook(_refuse_processes)
    sys.argv = ["program.py"]
    if not function_name:
        _run("__main__")
        return
    arguments, results = json.load(sys.stdin), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    program = _run("program")
    # LeetCode's problems ask for a method of `Solution`.
    function = getattr(program, function_name, None) or getattr(program.Solution(), function_name)
    with results:
        json.dump(function(*arguments), results)


def _run(name: str) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name)
    with open("program.py", "rb") as file:  # noqa: PTH123  pathlib takes longer to import than most tests to run.
        # Annotations are not evaluated: LeetCode's starter code has List[int] without importing it.
        exec(compile(file.read(), "program.py", "exec", __future__.annotations.compiler_flag), vars(module))
    return module


def _refuse_processes(event: str, _: tuple) -> None:
    if event in _REFUSED:
        raise PermissionError(f"{event} is not allowed")


if __name__ == "__main__":
    main(float(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
