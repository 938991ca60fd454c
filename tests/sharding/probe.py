"""Trains for three steps, and prints as JSON the metrics and the share of each array that one device holds."""

import json
import math
import re
import sys

import jax

from benchmarks.memory import trace_policy_gradient
from jaxrl.rollout.loop import trace_programs
from jaxrl.sharding.programs import compile_all
from jaxrl.sharding.rules import path_name
from jaxrl.training.passes import Passes
from jaxrl.training.run_folder import RunFolder
from tests.tiny import make_trainer


def shares(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {path_name(path): math.prod(leaf.sharding.shard_shape(leaf.shape)) / leaf.size for path, leaf in leaves}


if __name__ == "__main__":
    trainer = make_trainer(*sys.argv[1:])
    job, plan, folder = trainer.job, trainer.plan, RunFolder(trainer.job.config)
    metrics = [trainer.step().metrics for _ in range(3)]
    folder.check_inputs(job, trainer.networks)
    with folder.begun(trainer.resolved_config, 0):
        folder.save(trainer.networks, trainer.state)
    loop = trace_programs(trainer.networks.policy.decode_step, plan.sampler, job.mesh)[plan.sampler.stages[0]]
    add = trace_policy_gradient(job.config, Passes(trainer.networks.policy, plan.update, job.mesh))
    loop, add = compile_all({"loop": loop, "add": add}).values()
    (_, _, packs, _, _), _ = add.input_shardings
    report = {
        "metrics": metrics,
        "params": shares(trainer.state.policy.params),
        "optimizer": shares(trainer.state.policy.optimizer),
        "reference": shares(trainer.state.reference),
        "cache": shares(loop.out_info.caches),
        "packs": math.prod(packs.ids.shard_shape((8, 8))) / 64,
        "gathered": re.findall(r"= (\w+\[[\d,]*\])\S* all-gather", loop.as_text()),
    }
    print(json.dumps(report))
