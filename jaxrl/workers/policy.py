"""Defines the forward passes of training: the policy's log-prob, and the critic's value, for each sampled token.

Both return a row for each place in `packs.episode`, flattened. Past its length, a row holds anything.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxrl.data.packing import PackedBatch, per_pack
from jaxrl.kernels.attention import Kernel
from jaxrl.kernels.log_probs import token_log_probs, top_log_probs
from jaxrl.losses.balance import balance_loss
from jaxrl.losses.distillation import Divergence, top_k_divergence
from jaxrl.losses.policy import within_support
from jaxrl.models.decoder import Decoder, DecoderOutput, Params
from jaxrl.models.trainable import PER_LAYER
from jaxrl.rollout.decode_step import DecodeStep
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.speculation import step_for

# A model's auxiliary losses and metrics, as means over one micro-batch. "loss" is added to the objective's.
AuxiliaryMetrics = dict[str, Array]


class Predictions(NamedTuple):
    log_probs: Float[Array, "episodes actions"]
    entropy: Float[Array, "episodes actions"]
    divergence: Float[Array, "episodes actions"] | None = None
    """From the teacher, in top-k distillation."""


@dataclasses.dataclass(frozen=True)
class Policy:
    """A language model without its weights: how to sample from it, and how to compute its log-probs."""

    inference_model: InferenceModel
    sampling: SamplingParams
    kernel: Kernel = "plain"
    balance_coef: float = 0.0
    draft_coef: float = 0.0
    teacher_width: int = 0
    """How many of a teacher's likeliest tokens it is compared on; the width of `packs.teacher_ids`."""
    divergence: Divergence = "forward"

    @property
    def model(self) -> Decoder:
        return self.inference_model.model

    @property
    def routing_shape(self) -> tuple[int, int] | None:
        """The shape of each token's entry in `packs.routing`, if experts are replayed."""
        return self.inference_model.routing_shape if self.inference_model.records_routing else None

    @property
    def support_width(self) -> int:
        """The width of `packs.support_ids`; 0 without mask replay."""
        return self.inference_model.support_width

    @property
    def decode_step(self) -> DecodeStep:
        return step_for(self.inference_model, self.sampling, self.kernel)

    def for_evaluation(self) -> "Policy":
        """Returns the model that the run would export, so never in int8."""
        return dataclasses.replace(self, inference_model=type(self.inference_model)(self.inference_model.model))

    def __call__(
        self, params: Params, packs: PackedBatch, *, piece: int, remat: bool = False
    ) -> tuple[Predictions, AuxiliaryMetrics]:
        """Returns each target's log-prob and entropy. Only `piece` targets of a pack have logits at once."""
        output = _run_decoder(self.model, params, packs, self.kernel, remat)
        auxiliary = _expert_metrics(self.model, output, packs, self.balance_coef)
        if self.draft_coef:
            auxiliary["draft/loss"] = self._draft_loss(params, packs, output, piece, remat)
            auxiliary["loss"] = auxiliary.get("loss", 0) + self.draft_coef * auxiliary["draft/loss"]
        return self._predict(params, output.hidden, packs, piece), auxiliary

    def likeliest(self, params: Params, packs: PackedBatch, k: int, *, piece: int) -> tuple[Array, Array]:
        """Returns the `k` likeliest ids at each target of each pack, and their log-probs."""
        output = _run_decoder(self.model, params, packs, self.kernel, remat=False)
        hidden = per_pack(output.hidden, packs.target_source)
        temperature = self.sampling.temperature
        return top_log_probs(
            hidden, self.model.head(params), k, temperature=temperature, piece=piece, cap=self.model.logit_cap
        )

    def _predict(self, params: Params, hidden: Array, packs: PackedBatch, piece: int) -> Predictions:
        candidates = [ids for ids in (packs.support_ids, packs.teacher_ids) if ids is not None]
        log_probs, entropy, of_candidates = token_log_probs(
            per_pack(hidden, packs.target_source),
            self.model.head(params),
            packs.target_ids,
            (packs.first_target + packs.length).max(),
            temperature=self.sampling.temperature,
            piece=piece,
            cap=self.model.logit_cap,
            candidates=jnp.concatenate(candidates, -1) if candidates else None,
        )
        divergence = None
        if of_candidates is not None:
            of_support, of_teacher_ids = jnp.split(of_candidates, [self.support_width], -1)
            if packs.support_ids is not None:
                log_probs = within_support(log_probs, of_support, packs.support_ids >= 0)
            if packs.teacher_log_probs is not None:
                divergence = top_k_divergence(of_teacher_ids, packs.teacher_log_probs, self.divergence)
        return jax.tree.map(lambda values: by_episode(values, packs), Predictions(log_probs, entropy, divergence))

    def _draft_loss(self, params: Params, packs: PackedBatch, output: DecoderOutput, piece: int, remat: bool) -> Array:
        """Returns the draft head's cross-entropy on the same targets. It moves the head alone, never the policy."""
        attention = packs.attention(self.kernel)
        previous = per_pack(output.hidden, attention.predecessor)
        fixed_params, previous, features = jax.lax.stop_gradient((params, previous, packs.vision_features))
        embeddings = self.model.embed(fixed_params, packs.ids)
        normed, *_ = self.model.draft(
            params, embeddings, previous, packs.positions, attention, vision_features=features, remat=remat
        )
        mask = jnp.arange(packs.shape.completion_width) < packs.length.reshape(-1, 1)
        targets_only = packs.replace(support_ids=None, teacher_ids=None)
        log_probs = self._predict(fixed_params, normed, targets_only, piece).log_probs
        return -log_probs.sum(where=mask) / jnp.maximum(mask.sum(), 1)


@dataclasses.dataclass(frozen=True)
class Critic:
    """A value model without its weights: a decoder whose head gives one number."""

    model: Decoder
    kernel: Kernel = "plain"
    balance_coef: float = 0.0
    routing_shape: None = None
    support_width: int = 0
    teacher_width: int = 0

    def __call__(
        self, params: Params, packs: PackedBatch, *, piece: int, remat: bool = False
    ) -> tuple[Float[Array, "episodes actions"], AuxiliaryMetrics]:
        """Returns the value of the text before each token."""
        output = _run_decoder(self.model, params, packs, self.kernel, remat)
        values = self.model.logits(params, per_pack(output.hidden, packs.target_source))[..., 0]
        return by_episode(values, packs), _expert_metrics(self.model, output, packs, self.balance_coef)


def _run_decoder(model: Decoder, params: Params, packs: PackedBatch, kernel: Kernel, remat: bool) -> DecoderOutput:
    # A common token's gradient is a sum of thousands of terms, which bfloat16 would round away.
    embeddings = model.embed({"embed": jax.tree.map(jnp.float32, params["embed"])}, packs.ids)
    if PER_LAYER in params:
        params = params | {PER_LAYER: params[PER_LAYER] | {"table": jnp.float32(params[PER_LAYER]["table"])}}
    attention = packs.attention(kernel)
    return model.run(
        params,
        embeddings,
        packs.positions,
        attention,
        ids=packs.ids,
        vision_features=packs.vision_features,
        replay=packs.routing,
        remat=remat,
    )


def _expert_metrics(model: Decoder, output: DecoderOutput, packs: PackedBatch, balance_coef: float) -> AuxiliaryMetrics:
    """Returns how evenly a mixture of experts routes its tokens and, with a `balance_coef`, the loss for that."""
    if not output.routings:
        return {}
    logits, chosen = (jnp.stack(part) for part in zip(*output.routings, strict=True))
    experts = model.spec.mixtures[0]
    is_token = packs.owner >= 0
    if packs.vision_features and any(layer.visual_experts for layer in model.spec.layers):
        is_token &= ~packs.vision_features.is_visual
    load = ((chosen[..., None] == jnp.arange(experts.count)) & is_token[..., None, None]).sum((1, 2, 3))
    auxiliary = {
        "experts/balance": balance_loss(logits, is_token, experts.top_k),
        "experts/peak_load": (load.max(1) / jnp.maximum(load.mean(1), 1e-9)).mean(),
        "experts/idle": (load == 0).mean(),
    }
    if packs.routing is not None:
        replayed = jnp.moveaxis(packs.routing, 2, 0)
        differs = ~(chosen[..., None] == replayed[..., None, :]).any(-1).all(-1)
        auxiliary["experts/disagreement"] = (differs & is_token).sum() / jnp.maximum(len(chosen) * is_token.sum(), 1)
    if balance_coef:
        auxiliary["loss"] = balance_coef * auxiliary["experts/balance"]
    return auxiliary


def by_episode(values: Float[Array, "packs targets"], packs: PackedBatch) -> Float[Array, "episodes actions"]:
    """Unpacks the values of each pack's targets into a row for each episode."""
    places = packs.first_target[..., None] + jnp.arange(packs.shape.completion_width)
    return jax.lax.collapse(per_pack(values, places), 0, 2)
