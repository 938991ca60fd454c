import os
import time

import jax
import numpy as np
import pytest

from jaxrl.sharding import compilation
from jaxrl.sharding.compilation import Program, on_long_wait
from jaxrl.sharding.devices import prune_cache
from tests import tiny


def doubling(title):
    return Program(title, jax.jit(lambda values: 2 * values).trace(np.ones(3, np.float32)))


def test_a_program_that_is_called_does_not_wait_for_its_turn_and_is_named(monkeypatch):
    turns = compilation.threading.Semaphore(0)
    monkeypatch.setattr(compilation, "_BACKGROUND_TURNS", turns)
    monkeypatch.setattr(compilation, "_SILENT_SECONDS", 0)
    _, wanted, named = doubling("the first"), doubling("the second"), []
    try:
        with on_long_wait(named.append):
            results = [wanted(np.ones(3, np.float32)).tolist() for _ in range(2)]
    finally:
        turns.release()
    assert results == [[2, 2, 2]] * 2
    assert named == ["the second"]


def test_a_failed_compilation_is_raised_where_the_program_is_called():
    unknown = jax.ffi.ffi_call("no_such_function", jax.ShapeDtypeStruct((), np.float32))
    program = Program("a faulty one", jax.jit(unknown).trace())
    with pytest.raises(jax.errors.JaxRuntimeError, match="no_such_function"):
        program()


def test_python_exits_without_compiling_what_nobody_called():
    script = """
import threading, jax
from jaxrl.sharding import compilation
compilation._BACKGROUND_TURNS = turns = threading.Semaphore(0)
compilation.Program("unused", jax.jit(lambda: 1).trace())
jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: print(name))
threading.Thread(target=lambda: (threading.main_thread().join(), turns.release())).start()
"""
    result = tiny.python("-c", script)
    assert (result.returncode, result.stdout) == (0, "")


def test_the_cache_keeps_the_programs_used_last_within_its_limit(tmp_path):
    now = time.time()
    for name, (written, read) in {"old": (90, 90), "old but used": (80, 1), "newer": (20, 20), "new": (5, 5)}.items():
        (tmp_path / f"{name}-cache").write_bytes(bytes(100))
        os.utime(tmp_path / f"{name}-cache", (now - read, now - written))
    (tmp_path / "notes.txt").write_bytes(bytes(1000))
    prune_cache(tmp_path, 250)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["new-cache", "notes.txt", "old but used-cache"]
