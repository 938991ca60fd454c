"""Prints the memory that a CPU's compiled update works in for one long row, beside the plan. Nothing is run."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmarks.planned import PlannedJob
from benchmarks.workloads import WORKLOADS
from jaxrl.config.loading import load_config
from jaxrl.sharding.compilation import Program
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import MeshConfig, make_mesh


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_rows", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS, help="whose model to take")
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 8192, 16384])
    arguments = parser.parse_args()
    workload = WORKLOADS[arguments.workload]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(workload.shape))
        for tokens in arguments.tokens:
            config = load_config(
                None,
                model={"path": folder, "dtype": "float32"},
                rollout={"prompts": 1, "group_size": 2, "max_new_tokens": tokens - workload.prompt_tokens + 1},
                update={"pack_tokens": tokens, "remat": False},
            )
            device = Device(1024 * GIB, is_cpu=True)
            job = PlannedJob.of(config, workload.prompt_tokens, make_mesh(MeshConfig()), device)
            memory = Program("the update", job.updates[0]).compiled().memory_analysis()
            assert memory
            compiled = memory.temp_size_in_bytes / GIB
            print(
                f"{tokens:6,} tokens: {compiled:5.2f} GiB, planned {job.plan.update.work_bytes / GIB:5.2f}", flush=True
            )


if __name__ == "__main__":
    main()
