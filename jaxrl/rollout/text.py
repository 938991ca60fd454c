"""One prompt's text to its completion's text."""

import jax

from jaxrl.data.encoder import Encoder
from jaxrl.data.rows import Row
from jaxrl.models.decoder import Decoder
from jaxrl.rollout.config import RolloutConfig
from jaxrl.rollout.sampler import sample
from jaxrl.rollout.sampling import Sampling
from jaxrl.rollout.sizes import choose_sizes, sampler_weight_bytes, width_class
from jaxrl.rollout.step import PlainStep
from jaxrl.rollout.stops import Stops
from jaxrl.sharding.devices import Device, prepare_runtime
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.weights.saved_model import SavedModel


def complete(path: str, prompt: str, config: RolloutConfig, dtype: str, seed: int, chat_template: bool | None) -> str:
    prepare_runtime()
    encoder = Encoder(SavedModel.open(path, weights=False), chat_template, switch="Pass --no-chat-template")
    row = Row(prompt, {}, "The prompt")
    encoder.check(row)
    ids = encoder.encode(row)
    # One row cannot be split as a batch, so the devices share the model instead.
    saved, mesh, device = SavedModel.open(path), make_mesh(MeshConfig(fsdp=1, tensor=-1)), Device.at_hand()
    model = Decoder(saved.spec, device.compute_type(dtype))
    sizes = choose_sizes(model, config, width_class(len(ids)), mesh, device, sampler_weight_bytes(model, mesh))
    step = PlainStep(model, Sampling.of(config))
    params = saved.read(mesh, model.dtype, for_sampling=True)
    rollout = sample(
        step, sizes, mesh, params, [ids], key=jax.random.key(seed % 2**32), stops=Stops.of(config, encoder)
    )
    return encoder.decode(rollout.completions)[0]
