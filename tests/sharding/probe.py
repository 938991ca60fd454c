"""Trains for three steps, and prints as JSON the metrics and the share of each array that one device holds."""

import json
import math
import re
import sys

import jax

from benchmarks.planned import PlannedJob
from jaxrl.sharding.compilation import Program
from jaxrl.sharding.rules import path_name
from jaxrl.training.resolved_config import resolve_config
from jaxrl.training.run_folder import RunFolder
from tests.tiny import make_trainer


def shares(tree):
    leaves = jax.tree.leaves_with_path(tree)
    return {path_name(path): math.prod(leaf.sharding.shard_shape(leaf.shape)) / leaf.size for path, leaf in leaves}


if __name__ == "__main__":
    trainer = make_trainer(*sys.argv[1:])
    job, plan, folder = trainer.job, trainer.plan, RunFolder(trainer.job.config)
    metrics = [trainer.step().metrics for _ in range(3)]
    folder.check_inputs(job, trainer.models)
    with folder.opened(resolve_config(job, trainer.models, plan), 0):
        folder.save(trainer.models, trainer.state)
    planned = PlannedJob(job.config, trainer.models, plan, job.mesh)
    loop = Program("the loop", planned.sampler.decode[plan.engine.buckets[0]]).compiled()
    add = Program("the update", planned.updates[0]).compiled()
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
