"""Generates completions with a trained memory."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxrl.config.loading import load_config
from jaxrl.config.memory import Mode
from jaxrl.data.encoder import PromptEncoder
from jaxrl.data.rows import Messages
from jaxrl.display import ReprMixin
from jaxrl.errors import ModelError
from jaxrl.memgen.model_set import MemoryModelSet
from jaxrl.memgen.saved import SavedMemory
from jaxrl.rollout.generation import Completion, TextGenerator
from jaxrl.sharding.devices import Device, prepare_runtime
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.workers.model_set import open_model


class Memory(ReprMixin):
    """A reasoner with its trained weaver and trigger.

    Args:
        path: A memory's folder, the run that saved it, or one of that run's checkpoints.
        dtype: "float32", "bfloat16" or "auto".
        mode: "always", "never", "random" or "learned"; by default the one that it was saved with.
    """

    def __init__(self, path: str | os.PathLike[str], *, dtype: str = "auto", mode: Mode | None = None):
        prepare_runtime()
        saved = SavedMemory.find(path)
        if saved is None:
            raise ModelError(f"{path} holds no trained memory: it is neither a memory's folder nor a run that has one.")
        config = saved.applied_to(load_config(model={"path": os.fspath(path), "dtype": dtype}, memory={"mode": mode}))
        reasoner = open_model(config)
        mesh = make_mesh(MeshConfig())
        models = MemoryModelSet.of(config, Device.local(), PromptEncoder(reasoner, None), saved)
        self._policy = models.policy
        self._generator = TextGenerator(reasoner, mesh)
        self._about = {"path": saved.origin, "reasoner": reasoner.origin, "mode": models.model.memory.mode}
        self._params = models.read_policy(mesh, np.random.default_rng(0)).whole

    def generate(
        self,
        prompts: Sequence[str | Messages | Sequence[int] | dict[str, Any]],
        *,
        seed: int = 0,
        chat_template: bool | None = None,
        **sampling: Any,
    ) -> list[Completion]:
        """Generates as `RolloutModel.generate` does. Each completion also says where its `insertions` were made."""
        return self._generator.generate(
            lambda sampling_params: dataclasses.replace(self._policy, sampling=sampling_params).decode_step,
            self._params,
            prompts,
            seed,
            chat_template,
            sampling,
        )

    def _facts(self) -> dict[str, Any]:
        return self._about | {"dtype": self._policy.model.dtype}
