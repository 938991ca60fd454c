import dataclasses

import jax

import jaxrl
from benchmarks.h100.rehearsal import rehearse
from jaxrl.rollout import engine
from jaxrl.rollout.buckets import DecodeBucket, choose_bucket
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.decode_step import DecodeStep
from jaxrl.rollout.inference_model import InferenceModel
from jaxrl.rollout.sampling import SamplingParams
from jaxrl.rollout.sizes import choose_sizes
from jaxrl.rollout.stops import StopCriteria
from jaxrl.sharding.devices import GIB, Device
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from tests import tiny


def test_the_count_follows_the_sizes_that_a_real_rollout_takes(tiny_model, monkeypatch):
    (model, params), mesh, taken = jaxrl.load(tiny_model), make_mesh(MeshConfig()), []
    config = RolloutConfig(prompts=4, max_new_tokens=200, temperature=3)
    sizes = choose_sizes(InferenceModel(model), config, 8, mesh, Device(GIB, is_cpu=False), reserved=0)
    sizes = dataclasses.replace(sizes, buckets=(sizes.buckets[0], DecodeBucket(32, 70), DecodeBucket(4, 32)))

    def noted(*arguments):
        taken.append(choose_bucket(*arguments)[0])
        return choose_bucket(*arguments)

    monkeypatch.setattr(engine, "choose_bucket", noted)
    step, prompts = (
        DecodeStep(InferenceModel(model), SamplingParams.of(config)),
        [tiny.prompt_ids(word) for word in "abcd"],
    )
    rollout = engine.Engine(step, params, mesh, StopCriteria({tiny.EOS}), sizes).generate(prompts, jax.random.key(0))
    monkeypatch.undo()
    calls = [call for call in rehearse(sizes, [rollout.lengths], 8, ahead=0) if call.program == "decode"]
    assert [call.key for call in calls] == taken
    assert len(set(taken)) > 1
    assert 0 <= 1 + sum(call.iterations for call in calls) - rollout.lengths.max() < sizes.steps_per_check
