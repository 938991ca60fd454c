"""What JAX is told under each launcher. Any metadata comes from a server of the test's own."""

import http.server
import json
import os
import socket
import subprocess
import sys
import threading

import pytest

from tests import tiny

JOINING = """
import json, jax
from jax._src import distributed
from jaxrl.sharding.distributed import HostsConfig, joined

with joined(HostsConfig()):
    print(json.dumps([distributed.global_state.num_processes, jax.config.values["jax_cuda_visible_devices"]]))
"""
EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}


@pytest.fixture
def metadata():
    """The attributes that a server on this machine gives, and the variable that names that server."""
    attributes = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            text = attributes.get(self.path.removeprefix("/computeMetadata/v1/instance/attributes/"))
            self.send_response(404 if text is None or self.headers["Metadata-Flavor"] != "Google" else 200)
            self.end_headers()
            self.wfile.write((text or "not, found").encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}).start()
        yield attributes, {"GCE_METADATA_IP": f"127.0.0.1:{server.server_port}"}
        server.shutdown()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def joining(*each):
    """Returns what each process was left with: the job's count of processes, and its own GPUs."""
    port = free_port()
    env = os.environ | {"PYTHONPATH": str(tiny.ROOT), "JAX_COORDINATOR_PORT": str(port)}
    env["JAX_COORDINATOR_BIND_ADDRESS"] = f"127.0.0.1:{port}"
    processes = [subprocess.Popen([sys.executable, "-c", JOINING], env=env | it, stdout=subprocess.PIPE) for it in each]
    try:
        return [json.loads(process.communicate(timeout=300)[0].splitlines()[-1]) for process in processes]
    finally:
        for process in processes:
            process.kill()


def srun(tasks, per_node, task=0, node=0, local=0):
    step = {"NTASKS": tasks, "STEP_NUM_TASKS": tasks, "STEP_TASKS_PER_NODE": per_node, "STEP_NODELIST": "127.0.0.1"}
    own = {"JOB_ID": 1, "PROCID": task, "NODEID": node, "LOCALID": local}
    return {f"SLURM_{name}": str(value) for name, value in (step | own).items()}


def test_under_srun_a_nodes_only_task_has_all_its_gpus_and_two_have_half_each():
    assert joining(*(EIGHT | srun(2, "1(x2)", task, node=task) for task in (0, 1))) == [[2, "all"]] * 2
    halves = joining(*(EIGHT | srun(2, "2", task, local=task) for task in (0, 1)))
    assert halves == [[2, "0,1,2,3"], [2, "4,5,6,7"]]


def test_a_machine_with_the_tpu_driver_and_no_pod_runs_alone(tmp_path, metadata):
    (tmp_path / "libtpu.py").write_text("def get_library_path():\n    return None\n")
    driver = {"PYTHONPATH": f"{tiny.ROOT}:{tmp_path}", "JAX_PLATFORMS": "", "JAX_CUDA_VISIBLE_DEVICES": "all"}
    alone = driver | metadata[1]
    assert joining(alone, alone | EIGHT | srun(1, "1")) == [[1, "all"]] * 2


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        (EIGHT | srun(16, "8(x2)", local=5), [5]),
        (EIGHT | srun(7, "2(x3),1", node=2, local=1), [4, 5, 6, 7]),
        (EIGHT | srun(7, "2(x3),1", node=3), []),
        (srun(8, "8", local=5) | {"CUDA_VISIBLE_DEVICES": "0"}, []),
        (srun(2, "2", local=1) | {"CUDA_VISIBLE_DEVICES": "0,1,2,3", "SLURM_GPUS_PER_TASK": "h100:4"}, []),
        (EIGHT | srun(1, "1") | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}, [2, 3]),
        (EIGHT | srun(2, "1(x2)") | {"JAX_LOCAL_DEVICE_IDS": "3"}, None),
    ],
)
def test_a_process_takes_its_share_of_the_gpus_that_it_sees(variables, gpus):
    from jaxrl.sharding.launchers import local_gpus

    assert local_gpus(variables) == gpus


@pytest.mark.parametrize(
    ("variables", "attributes", "is_pod"),
    [
        ({}, {}, False),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, {}, False),
        ({"TPU_WORKER_HOSTNAMES": "tpu-0,tpu-1"}, {}, True),
        ({"TPU_WORKER_HOSTNAMES": "tpu-0", "MEGASCALE_NUM_SLICES": "2"}, {}, True),
        ({}, {"worker-network-endpoints": "a:1:127.0.0.1", "tpu-env": "WORKER_ID: '0'"}, False),
        ({}, {"worker-network-endpoints": "a:1:127.0.0.1", "tpu-env": "MEGASCALE_NUM_SLICES: '2'"}, True),
        ({}, {"worker-network-endpoints": "a:1:127.0.0.1,b:2:127.0.0.2"}, True),
        ({"TPU_PROCESS_BOUNDS": "1,1,1"}, {"worker-network-endpoints": "a,b"}, False),
        ({"TPU_SKIP_MDS_QUERY": "1"}, {"worker-network-endpoints": "a,b"}, False),
    ],
)
def test_a_pod_is_several_workers_or_slices(metadata, variables, attributes, is_pod):
    from jaxrl.sharding.launchers import is_tpu_pod

    metadata[0].update(attributes)
    assert is_tpu_pod(variables | metadata[1]) == is_pod


def test_a_tpu_without_a_metadata_server_is_no_pod():
    from jaxrl.sharding.launchers import is_tpu_pod

    assert not is_tpu_pod({"GCE_METADATA_IP": f"127.0.0.1:{free_port()}"})


def test_an_mpirun_that_does_not_name_its_first_host_is_asked_for_it(monkeypatch):
    for name, value in {"SIZE": 2, "RANK": 0, "LOCAL_SIZE": 1, "LOCAL_RANK": 0}.items():
        monkeypatch.setenv(f"OMPI_COMM_WORLD_{name}", str(value))
    result = tiny.python("-c", JOINING)
    assert "HostError" in result.stderr
    assert "JAX_COORDINATOR_ADDRESS" in result.stderr.splitlines()[-1]
