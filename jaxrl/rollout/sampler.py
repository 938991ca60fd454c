"""The host's side of sampling: it keeps the compiled loop at work until a desk has all that it wants."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.sharding import Mesh
from jax.stages import Compiled
from jaxtyping import PRNGKeyArray

from jaxrl.data.vision.pictures import Placement
from jaxrl.models.tuning import Params, Weights
from jaxrl.models.vision.inputs import Sight
from jaxrl.rollout.desk import Desk, OneTurnDesk, Rollout
from jaxrl.rollout.loop import STEPS_PER_CALL, Program, trace_programs
from jaxrl.rollout.sizes import SamplerSizes, Stage
from jaxrl.rollout.state import Episodes
from jaxrl.rollout.step import Inputs, PlainStep
from jaxrl.rollout.stops import Stops
from jaxrl.rollout.turns import Partner, TurnsDesk, WithoutReply
from jaxrl.rollout.viewer import Viewer
from jaxrl.sharding import hosts
from jaxrl.sharding.devices import explaining_memory
from jaxrl.sharding.programs import compile_all
from jaxrl.sharding.stopping import SIGNALS


def sample(
    step: PlainStep,
    sizes: SamplerSizes,
    mesh: Mesh,
    params: Params,
    prompts: Sequence[Sequence[int]],
    *,
    key: PRNGKeyArray,
    stops: Stops,
    keep_features: bool = False,
    partners: Sequence[Partner] | None = None,
    in_lockstep: bool = False,
) -> Rollout:
    """Samples a group for each prompt. `params` are in the sampler's layout and the model's compute type.

    `partners` has one for each episode, who gives it the context of each turn; `sizes` then need a stream.
    `in_lockstep`, the time that they take has no part in what is computed when.
    The cache lives only as long as this call, and so do the features of pictures, without `keep_features`.
    """
    hosts.require_same(
        (sizes, prompts), "have different prompts or sizes. Give all the same files, and devices of one kind."
    )
    is_stop = np.isin(np.arange(step.served.model.spec.vocab_size), list(stops.ids))
    inputs = Inputs(params, hosts.place_key(key, mesh), hosts.place(is_stop, jax.NamedSharding(mesh, jax.P())))
    see = functools.partial(Viewer(step.served.model, Weights({}, params), mesh, step.kernel).sight, keep=keep_features)
    desk: Desk
    if sizes.stream:
        partners = partners or [WithoutReply(list(prompt)) for prompt in prompts for _ in range(sizes.group_size)]
        desk = TurnsDesk(
            prompts, sizes, stops, step.sampling.min_new_tokens, partners, in_lockstep or hosts.count() > 1
        )
    else:
        desk = OneTurnDesk(prompts, sizes, stops, step.sampling.min_new_tokens)
    advice = f"lower rollout.cache_tokens from {sizes.pages * sizes.page_size}, or rollout.slots from {sizes.slots}"
    with explaining_memory("sampling", advice):
        _serve(desk, _compiled(step, sizes, mesh), sizes, inputs, see)
    return desk.rollout()


def _serve(
    desk: Desk,
    programs: dict[Program, Compiled],
    sizes: SamplerSizes,
    inputs: Inputs,
    see: Callable[[Placement], Sight | None],
) -> None:
    state = programs["empty"]()
    while not desk.is_done:
        SIGNALS.check()
        while desk.can_admit:
            state = programs["start"](inputs, state, desk.admit(see))
        state = state.replace(episodes=desk.tend(state.episodes))
        counts = {
            name: hosts.fetch(getattr(state.episodes, name)) for name in ("live", "cached", "length", "unsampled")
        }
        episodes = state.episodes.replace(**counts)
        if desk.can_admit or not episodes.live.any():
            continue
        stage, enough = _choose_stage(sizes, episodes)
        if sizes.stream and episodes.has_much_to_read(sizes.read_tokens).any():
            state = programs["read", min(it for it in sizes.read_pools if it >= stage.pages)](inputs, state)
        state = programs[stage](inputs, state, np.int32(enough))


@functools.lru_cache(maxsize=16)
def _compiled(step: PlainStep, sizes: SamplerSizes, mesh: Mesh) -> dict[Program, Compiled]:
    return compile_all(trace_programs(step, sizes, mesh))


def _choose_stage(sizes: SamplerSizes, episodes: Episodes) -> tuple[Stage, int]:
    """Returns the cheapest stage that should hold the next call's work, and the live count at which to choose again."""
    live, growth = np.asarray(episodes.live), sizes.growth(STEPS_PER_CALL)
    now, later = (
        np.minimum(-(-np.asarray(tokens) // sizes.page_size), sizes.pages_per_row)
        for tokens in (episodes.kept, np.where(live, episodes.known - 1 + growth, 0))
    )
    runs = np.argsort(np.argsort(-later, axis=1), axis=1) < sizes.slots
    most_live, most_pages = min(live.sum(1).max(), sizes.slots), np.maximum(now, later * runs).sum(1).max()
    fitting = [stage for stage in sizes.stages if stage.slots >= most_live and stage.pages >= most_pages]
    enough = max((stage.slots for stage in sizes.stages[1:] if stage.slots < most_live), default=0)
    return fitting[-1] if fitting else sizes.stages[0], enough
