"""Detects what launched this process, whether the job has others, and which of the machine's GPUs it may use."""

import importlib.util
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import jax

Variables = Mapping[str, str]
Launcher = Literal["ompi", "slurm", "tpu"]
_METADATA_SECONDS = 10


def launcher(variables: Variables) -> Launcher | None:
    """Returns what started several processes for this job, or None if this one is alone."""
    # Within an allocation, `mpirun` starts its own helpers with `srun`, whose count is not the job's.
    if "OMPI_COMM_WORLD_SIZE" in variables:
        return "ompi" if int(variables["OMPI_COMM_WORLD_SIZE"]) > 1 else None
    # A batch script's own process has the allocation's count of tasks, but only those of `srun` have a step's.
    if int(variables.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        return "slurm"
    return "tpu" if _may_use_tpus() and is_tpu_pod(variables) else None


def local_gpus(variables: Variables) -> list[int] | None:
    """Returns this process's share of the visible GPUs; an empty list for all of them, or None to leave it to JAX.

    JAX's own choice is a single GPU, by the process's number on its machine, even if no other process is there.
    """
    local_rank, count = _local_rank_and_size(variables)
    visible = _visible_gpus(variables)
    if "JAX_LOCAL_DEVICE_IDS" in variables or (count > 1 and not visible):
        return None
    if count == 1 or visible < count or _is_bound(variables, visible):
        return []
    share = visible // count
    return list(range(local_rank * share, (local_rank + 1) * share))


def is_tpu_pod(variables: Variables) -> bool:
    """Whether this host is one of several in a TPU pod.

    It reads the same variables and metadata as JAX, which takes it for an error to find none.
    """
    if int(variables.get("MEGASCALE_NUM_SLICES") or 1) > 1:
        return True
    if variables.get("TPU_PROCESS_BOUNDS") == "1,1,1":  # One host of a pod, kept to itself.
        return False
    if workers := variables.get("TPU_PROCESS_ADDRESSES") or variables.get("TPU_WORKER_HOSTNAMES"):
        return "," in workers
    # JAX sets this where it finds no TPU.
    if "TPU_SKIP_MDS_QUERY" in variables:
        return False
    if "," in _metadata(variables, "worker-network-endpoints"):
        return True
    slices = re.search(r"MEGASCALE_NUM_SLICES: *'?(\d+)", _metadata(variables, "tpu-env"))
    return bool(slices and int(slices[1]) > 1)


def _may_use_tpus() -> bool:
    has_driver = importlib.util.find_spec("libtpu") or "TPU_LIBRARY_PATH" in os.environ
    return bool(has_driver) and "tpu" in (jax.config.values["jax_platforms"] or "tpu")


def _metadata(variables: Variables, key: str) -> str:
    """Returns an attribute of a Google Cloud VM. Colab and other places have none."""
    import httpx2

    server = variables.get("GCE_METADATA_IP", "metadata.google.internal")
    url = f"http://{server}/computeMetadata/v1/instance/attributes/{key}"
    try:
        reply = httpx2.get(url, headers={"Metadata-Flavor": "Google"}, timeout=_METADATA_SECONDS, trust_env=False)
    except httpx2.TransportError:
        return ""
    return reply.text if reply.status_code == 200 else ""


def _local_rank_and_size(variables: Variables) -> tuple[int, int]:
    """Returns this process's number among the job's on its machine, and how many those are."""
    if "OMPI_COMM_WORLD_LOCAL_SIZE" in variables:
        return int(variables["OMPI_COMM_WORLD_LOCAL_RANK"]), int(variables["OMPI_COMM_WORLD_LOCAL_SIZE"])
    if "SLURM_STEP_TASKS_PER_NODE" not in variables:
        return 0, 1
    # Such as "2(x3),1": two tasks on each of three nodes, and one on the fourth.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", variables["SLURM_STEP_TASKS_PER_NODE"])
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    return int(variables.get("SLURM_LOCALID", 0)), by_node[int(variables.get("SLURM_NODEID", 0))]


def _visible_gpus(variables: Variables) -> int:
    listed = variables.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return len(list(Path("/dev").glob("nvidia[0-9]*")))
    return len(re.findall(r"[^,\s]+", listed))


def _is_bound(variables: Variables, visible: int) -> bool:
    """Whether Slurm shows each task only its own GPUs, as with `--gpus-per-task`."""
    per_task = variables.get("SLURM_GPUS_PER_TASK", "").rpartition(":")[2]
    return per_task == str(visible) or visible < int(variables.get("SLURM_GPUS_ON_NODE", 0))
