"""The models that a config calls for, described but not yet read."""

import contextlib
import dataclasses
import logging
from collections.abc import Iterator

import jax

from jaxrl.config.sections import Config
from jaxrl.errors import ConfigError, ModelError
from jaxrl.kernels.attention import Kernel
from jaxrl.models.decoder import Decoder
from jaxrl.rollout.sampling import Sampling
from jaxrl.sharding.devices import Device
from jaxrl.training.policy import Critic, Policy
from jaxrl.weights.peft import Adapter
from jaxrl.weights.saved_model import SavedModel
from jaxrl.weights.tuned import choose_tuning, tuning_of

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Networks:
    """The reference needs no entry: it is the policy with other trained weights."""

    policy: Policy
    critic: Critic | None = None
    teacher: Policy | None = None
    saved: dict[str, SavedModel] = dataclasses.field(default_factory=dict, compare=False)
    """By config section: `model`, and `critic` and `teacher` if they have a path."""
    adapter: Adapter | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def open(cls, config: Config, device: Device, *, weights: bool = True) -> "Networks":
        dtype, lora, freeze = device.compute_type(config.model.dtype), config.lora, config.model.freeze
        sections = [section for section in ("model", "critic", "teacher") if getattr(config, section).path]
        saved = {section: open_model(config, section, weights=weights) for section in sections}
        kernel = choose_kernel(config, dtype, *saved.values()) if weights else "plain"
        with naming_key("lora.adapter"):
            adapter = Adapter.open(lora.adapter, saved["model"]) if lora.adapter else None
        tuning = tuning_of(adapter, lora) if adapter else choose_tuning(saved["model"], lora, freeze)
        sampling = Sampling() if config.algorithm.is_supervised else Sampling.of(config.rollout)
        policy, critic, teacher = Policy(Decoder(saved["model"].spec, dtype, tuning), sampling, kernel), None, None
        if "critic" in saved:
            own_lora = lora.model_copy(update={"rank": tuning.rank, "alpha": tuning.alpha})
            tuning = choose_tuning(saved["critic"], own_lora, freeze)
        if config.algorithm.has_critic:
            spec = dataclasses.replace(saved.get("critic", saved["model"]).spec, scalar_head=True)
            critic = Critic(Decoder(spec, dtype, tuning), kernel)
        if "teacher" in saved:
            teacher = Policy(Decoder(saved["teacher"].spec, dtype), Sampling(), kernel)
        return cls(policy, critic, teacher, saved, adapter)


def open_model(config: Config, section: str = "model", *, weights: bool = True) -> SavedModel:
    path, head_name = getattr(config, section).path, config.critic.head_name if section == "critic" else None
    with naming_key(f"{section}.path"):
        model = SavedModel.open(path, weights=weights, head_name=head_name)
    if config.mesh.expert != 1:
        raise ConfigError(f"mesh.expert is {config.mesh.expert}, but {path} has no experts. Set it to 1.")
    return model


def choose_kernel(config: Config, dtype: str, *models: SavedModel) -> Kernel:
    layers = [layer for model in models for layer in model.spec.layers]
    needs = {
        "an NVIDIA GPU": jax.default_backend() == "gpu",
        "model.dtype bfloat16": dtype == "bfloat16",
        "a head size that is a multiple of 8": all(layer.head_size % 8 == 0 for layer in layers),
    }
    lacking = [need for need, met in needs.items() if not met]
    if config.model.attention == "cudnn" and lacking:
        logger.warning("model.attention cudnn needs %s; falling back to plain attention.", " and ".join(lacking))
        return "plain"
    return config.model.attention


@contextlib.contextmanager
def naming_key(key: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"{key}: {error}") from error
