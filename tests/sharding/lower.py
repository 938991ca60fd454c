"""Lowers the sampler and the update of a config on the devices at hand, and prints their sizes as JSON."""

import json
import sys

from benchmarks.planned import PlannedJob
from jaxrl.config.loading import load_config
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import make_mesh

if __name__ == "__main__":
    import jax

    config = load_config(None, [*sys.argv[1:], "model.attention=plain", "model.expert_kernel=plain"])
    job = PlannedJob.of(config, 512, make_mesh(config.mesh), Device(72 * GIB, is_cpu=False))
    loop, update = job.sampler.decode[job.plan.engine.buckets[0]], job.updates[0]
    partitions = ["mhlo.num_partitions = 64" in program.lower().as_text() for program in (loop, update)]
    print(json.dumps({"partitioned": partitions, "allocated": sum(array.nbytes for array in jax.live_arrays())}))
