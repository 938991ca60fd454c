"""Compiles a micro-batch of the update for several meshes, and prints as JSON the sizes of what devices exchange."""

import json
import math
import re
import sys

from benchmarks.planned import PlannedJob
from jaxrl.config.loading import load_config
from jaxrl.sharding.compilation import Program
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import make_mesh

COLLECTIVE = r"= (.*?) (?:all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\(.*"


def exchanges(mesh, memory):
    config = load_config("job.yaml", [*sys.argv[1:], f"mesh={mesh}", "update.pack_tokens=64"])
    job = PlannedJob.of(config, 16, make_mesh(config.mesh), Device(memory, is_cpu=True))
    sizes = {False: [0], True: [0]}
    for found in re.finditer(COLLECTIVE, Program("the update", job.updates[0]).compiled().as_text()):
        shapes = re.findall(r"\[([\d,]*)\]", found[1])
        sizes["while/body" in found[0]] += [math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes]
    update = job.plan.update
    return {
        "local_axes": update.local_axes,
        "largest": max(sizes[False] + sizes[True]),
        "in_loops": max(sizes[True]),
        "piece": update.piece(update.shapes[0]),
    }


if __name__ == "__main__":
    cases = {"data and fsdp": ("{data: 2}", GIB), "short of memory": ("{data: 2}", 1), "tensor": ("{tensor: 4}", GIB)}
    print(json.dumps({name: exchanges(*case) for name, case in cases.items()}))
