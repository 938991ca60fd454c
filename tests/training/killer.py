"""Trains `job.yaml` again and again, in processes that die of SIGKILL at seeded moments, and then once to its end.

Usage: killer.py SEED KILLS OVERRIDE... It prints how many of the kills left a half-written folder behind.
"""

import itertools
import os
import random
import signal
import sys
from pathlib import Path

# Imported once, for all the processes. No device is touched before they are forked.
import orbax.checkpoint  # noqa: F401
from transformers import AutoTokenizer  # noqa: F401

from jaxrl.config.loading import load_config
from jaxrl.training.loop import train_model

STEPS_PER_KILL = 5


def die_at(number):
    counter = itertools.count()
    return lambda *_: next(counter) == number and os.kill(os.getpid(), signal.SIGKILL)


def at_a_call(rng):
    """Somewhere in the sampling, scoring, update or logging that follows one of this process's first steps."""
    steps, tick = itertools.count(-rng.randrange(3)), die_at(int(10 ** rng.uniform(2, 4.3)))
    return [lambda _: next(steps) or sys.setprofile(tick)]


def at_a_file(rng, within, most):
    """Before one of the operations on files of a save, or of the clearing away after it."""
    tick = die_at(rng.randrange(most))

    def watch(event, arguments):
        if event.startswith(("open", "os.", "shutil.")) and within in str(arguments[:1]):
            tick()

    return [lambda _, armed=[]: armed or armed.append(sys.addaudithook(watch))]


def live(config, arm):
    if not (child := os.fork()):
        train_model(config, arm())
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    seed, kills, config, half_written = int(sys.argv[1]), int(sys.argv[2]), load_config("job.yaml", sys.argv[3:]), 0
    for kill in range(kills):
        rng = random.Random(f"{seed} {kill}")
        moment = (at_a_call, (rng,)) if kill % 2 else (at_a_file, (rng, "checkpoints/.unfinished", 90))
        moment = (at_a_file, (rng, "run/.unfinished", 8)) if kill == kills - 1 else moment
        assert live(config, lambda: moment[0](*moment[1])) == -signal.SIGKILL, kill  # noqa: B023
        half_written += any(Path("run/checkpoints").glob(".unfinished-*"))
    assert live(config, list) == 0
    print(half_written)
