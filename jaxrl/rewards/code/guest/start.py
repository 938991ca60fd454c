"""Sets a sandboxed process's limits, and then plays one role. It imports little, since it starts for every test."""

import __future__

import _signal  # `signal` is a wrapper around it, whose imports would take a quarter of the time.
import os
import resource
import site
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

FILE_BYTES = 2**24
# Contests' solutions recurse over lists of this length. Through a cache, each level takes some of the C stack too.
_RECURSION_LIMIT = 200_000
_STACK_BYTES = 2**27
# The sandbox enforces most of this too. Without one, it stops accidents.
_REFUSED = frozenset(
    (
        *("os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "subprocess.Popen"),
        *("os.kill", "os.killpg", "resource.prlimit"),
    )
)


def main(role: str, seconds: str, memory_bytes: str, *package_folders: str) -> None:
    _set_limits(float(seconds), int(memory_bytes))
    sys.addaudithook(_refuse_other_processes)
    # Python was started without `site`, whose hooks are slow and lead to folders outside the sandbox.
    sys.path += package_folders
    site.setquit()
    sys.set_int_max_str_digits(0)
    sys.argv = ["program.py"]
    for name in list(os.environ):
        del os.environ[name]
    # NumPy would set aside memory for a thread on every core, and on a large machine pass the limit as it is imported.
    os.putenv("OPENBLAS_NUM_THREADS", "1")
    if role == "script":
        _run_script()
    elif role == "library":
        __import__("library").serve(_executor("program"))
    else:
        __import__("checker").check(_executor("tests"))


def _set_limits(seconds: float, memory_bytes: int) -> None:
    # The grader keeps the time. The alarm and the processor's limit are for when it has died.
    _signal.alarm(int(seconds) + 2)
    limits = {
        resource.RLIMIT_CPU: int(seconds) + 2,
        resource.RLIMIT_AS: memory_bytes,
        resource.RLIMIT_FSIZE: FILE_BYTES,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        resource.setrlimit(kind, (limit, limit))
    _signal.signal(_signal.SIGXFSZ, _signal.SIG_DFL)
    _, most_stack = resource.getrlimit(resource.RLIMIT_STACK)
    stack = _STACK_BYTES if most_stack == resource.RLIM_INFINITY else min(_STACK_BYTES, most_stack)
    resource.setrlimit(resource.RLIMIT_STACK, (stack, most_stack))
    sys.setrecursionlimit(_RECURSION_LIMIT)


def _run_script() -> None:
    # A file, unlike a pipe, cannot block while the program prints, and has the size that fast readers ask for.
    os.dup2(os.open("input.txt", os.O_RDONLY), 0)
    os.unlink("input.txt")
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # type: ignore[misc]  # noqa: SIM115
    with open("program.py", "rb") as file:
        source = file.read()
    _executor("__main__")(source)


def _executor(module_name: str) -> "Callable[[str | bytes], dict]":
    """Returns a function that runs source text in a new module of that name, and gives the module's names."""
    module = sys.modules[module_name] = type(sys)(module_name)
    module.__file__ = "program.py"

    def execute(source: str | bytes) -> dict[str, object]:
        # Annotations are not evaluated: starter code has List[int] without importing it.
        exec(compile(source, "program.py", "exec", __future__.annotations.compiler_flag), vars(module))
        return vars(module)

    return execute


def _refuse_other_processes(event: str, _: tuple) -> None:
    if event in _REFUSED:
        raise PermissionError(f"{event} is not allowed")


if __name__ == "__main__":
    main(*sys.argv[1:])
