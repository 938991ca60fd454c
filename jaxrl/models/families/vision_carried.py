"""Lists the tensors that Gemma's files hold beside its vision tower. jaxrl does not run them, but exports need them."""

import pydantic
from pydantic import PositiveInt

Shapes = dict[str, tuple[int, ...]]
BOUNDS = ("input_min", "input_max", "output_min", "output_max")
"""The numbers that are stored with each of Gemma 4's clipped projections."""


def pooling_head_shapes(width: int, mlp_size: int) -> Shapes:
    """Returns the tensors of SigLIP's pooling head, whose output Gemma 3 never reads."""
    weights = {
        "attention.in_proj_": (3 * width, width),
        "attention.out_proj.": (width, width),
        "layernorm.": (width,),
        "mlp.fc1.": (mlp_size, width),
        "mlp.fc2.": (width, mlp_size),
    }
    shapes: Shapes = {"probe": (1, 1, width)}
    for stem, shape in weights.items():
        shapes |= {f"{stem}weight": shape, f"{stem}bias": shape[:1]}
    return shapes


class AudioTowerConfig(pydantic.BaseModel):
    """Gemma 4's `audio_config`."""

    hidden_size: PositiveInt = 1024
    num_hidden_layers: int = pydantic.Field(default=12, gt=0, le=1000)
    num_attention_heads: PositiveInt = 8
    subsampling_conv_channels: tuple[PositiveInt, PositiveInt] = (128, 32)
    conv_kernel_size: PositiveInt = 5
    use_clipped_linears: bool = True
    output_proj_dims: PositiveInt = 1536

    def shapes(self, text_size: int) -> Shapes:
        first, second = self.subsampling_conv_channels
        subsampling = {
            "layer0.conv": (first, 1, 3, 3),
            "layer0.norm": (first,),
            "layer1.conv": (second, first, 3, 3),
            "layer1.norm": (second,),
            "input_proj_linear": (self.hidden_size, first // 4 * second),
        }
        tower: Shapes = {f"subsample_conv_projection.{name}.weight": shape for name, shape in subsampling.items()}
        for index in range(self.num_hidden_layers):
            tower |= {f"layers.{index}.{name}": shape for name, shape in self._layer_shapes().items()}
        tower["output_proj.weight"] = (self.output_proj_dims, self.hidden_size)
        tower["output_proj.bias"] = (self.output_proj_dims,)
        shapes = {f"audio_tower.{name}": shape for name, shape in tower.items()}
        return shapes | {"embed_audio.embedding_projection.weight": (text_size, self.output_proj_dims)}

    def _layer_shapes(self) -> Shapes:
        width = self.hidden_size
        projections = {f"self_attn.{name}": (width, width) for name in ("q_proj", "k_proj", "v_proj", "post")}
        projections |= {"lconv1d.linear_start": (2 * width, width), "lconv1d.linear_end": (width, width)}
        norms = ["lconv1d.pre_layer_norm", "lconv1d.conv_norm", "norm_pre_attn", "norm_post_attn", "norm_out"]
        for mlp in ("feed_forward1", "feed_forward2"):
            projections |= {f"{mlp}.ffw_layer_1": (4 * width, width), f"{mlp}.ffw_layer_2": (width, 4 * width)}
            norms += [f"{mlp}.pre_layer_norm", f"{mlp}.post_layer_norm"]
        bounds = BOUNDS if self.use_clipped_linears else ()
        return {
            **{f"{name}.linear.weight": shape for name, shape in projections.items()},
            **{f"{name}.{bound}": () for name in projections for bound in bounds},
            **{f"{name}.weight": (width,) for name in norms},
            "self_attn.relative_k_proj.weight": (width, width),
            "self_attn.per_dim_scale": (width // self.num_attention_heads,),
            "lconv1d.depthwise_conv1d.weight": (width, 1, self.conv_kernel_size),
        }
