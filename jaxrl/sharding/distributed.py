"""Joins this process to the other hosts of its job, and leaves when one of them fails."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator
from typing import Self

import jax
import pydantic
import rich
from pydantic import NonNegativeInt, PositiveInt

from jaxrl.errors import ConfigError, HostError
from jaxrl.settings import BaseConfig
from jaxrl.sharding import multihost
from jaxrl.sharding.devices import is_out_of_memory, prepare_runtime
from jaxrl.sharding.launchers import launcher, local_gpus

_JOINING_SECONDS = 300
_NETWORK_ERROR_WORDS = ("gloo", "nccl", "coordination service", "barrier")


class HostsConfig(BaseConfig):
    """For a job of several processes. Under Slurm or Open MPI and on a TPU pod, the first three are detected."""

    coordinator: str | None = pydantic.Field(default=None, pattern=r"^.+:\d+$")
    """The address of host 0 and a free port there, such as `10.0.0.1:1234`."""
    count: PositiveInt | None = None
    """How many processes the job has. 1 keeps a process to itself, whatever started it."""
    index: NonNegativeInt | None = None
    """This process's number, from 0."""
    timeout: PositiveInt = 100
    """Seconds without a sign of life, after which a host counts as lost and the job ends."""

    @pydantic.model_validator(mode="after")
    def _check_whole(self) -> Self:
        if self.count != 1 and len({self.coordinator is None, self.count is None, self.index is None}) > 1:
            raise ConfigError("hosts.coordinator, hosts.count and hosts.index go together. Give all three, or none.")
        if self.count and (self.index or 0) >= self.count:
            raise ConfigError(f"hosts.index is {self.index}; it should be below hosts.count ({self.count}).")
        return self


@contextlib.contextmanager
def joined(config: HostsConfig, *, deterministic: bool = False) -> Iterator[None]:
    """Joins the other hosts. Within the block, only the first host prints.

    It has to come before the first use of a device.
    """
    prepare_runtime(deterministic=deterministic)
    if not jax.distributed.is_initialized():
        method = _detection_method(config)
        if method:
            _join(config, None if method == "tpu" else method)
    console = rich.get_console()
    was_quiet = console.quiet
    console.quiet = console.quiet or not multihost.is_first()
    try:
        yield
    except BaseException as error:
        if multihost.raised_on_all_hosts(error):
            raise
        # JAX would wait at exit for the other hosts, which are waiting for this one.
        atexit.register(_leave_at_once)
        if any(word in str(error).lower() for word in _NETWORK_ERROR_WORDS) and _is_from_jax(error):
            raise HostError(
                f"Host {multihost.index()} has lost another host of the job ({str(error).splitlines()[0][:300]}). "
                "Start all of them again, and the run goes on from its last checkpoint."
            ) from error
        raise
    finally:
        console.quiet = was_quiet


def _detection_method(config: HostsConfig) -> str | None:
    """Returns how JAX should find the other hosts, or None if there are none."""
    if config.count:
        return "deactivate" if config.count > 1 else None
    return launcher(os.environ)


def _join(config: HostsConfig, method: str | None) -> None:
    # The preemption service would take SIGTERM for itself.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            config.coordinator,
            config.count,
            config.index,
            local_device_ids=local_gpus(os.environ),
            cluster_detection_method=method,
            initialization_timeout=max(_JOINING_SECONDS, config.timeout),
            heartbeat_timeout_seconds=config.timeout,
        )
    except KeyError as error:
        raise HostError(
            f"Cannot find host 0: the launcher did not set {error.args[0]}. "
            "Set JAX_COORDINATOR_ADDRESS to its address and a free port there, such as 10.0.0.1:1234."
        ) from error
    except (OSError, RuntimeError, ValueError) as error:
        raise HostError(
            f"Cannot join the job's other hosts: {str(error).splitlines()[0]} Set hosts.coordinator, hosts.count and "
            "hosts.index, or hosts.count=1 to run alone."
        ) from error


def _is_from_jax(error: BaseException) -> bool:
    return isinstance(error, jax.errors.JaxRuntimeError | ValueError | TimeoutError) and not is_out_of_memory(error)


def _leave_at_once() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
