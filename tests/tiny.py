"""Tiny real models, tokenizers and data, and short ways to run them."""

import functools
import json
import os
import random
import string
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import jaxrl
from benchmarks.workloads import write_weights
from jaxrl.checkpoint.export import export as export_run
from jaxrl.checkpoint.start import with_fixed_start
from jaxrl.config.checks import check_for_training
from jaxrl.config.loading import load_config
from jaxrl.job.job import Job
from jaxrl.kernels.attention import PackedAttention
from jaxrl.models.decoder import Decoder, causal_logits, random_params
from jaxrl.models.trainable import by_path
from jaxrl.reporting.stopwatch import Stopwatch
from jaxrl.sharding.mesh import MeshConfig, make_mesh
from jaxrl.training.loop import TrainLoop
from jaxrl.training.run_folder import RunFolder
from jaxrl.training.step import make_algorithm
from jaxrl.weights.lazy import LazyTensor
from jaxrl.weights.loader import read_model
from jaxrl.weights.mapping import checkpoint_table
from jaxrl.weights.saved_model import SavedModel

ROOT = Path(__file__).parent.parent
RECORDED = Path(__file__).parent / "recorded"
CASES = sorted(file.stem for file in RECORDED.glob("*.json"))
SPECIAL = ["<pad>", "<bos>", "<eos>", "<end>", "<user>", "<assistant>"]
WORDS = [*SPECIAL, *string.ascii_lowercase]
PAD, BOS, EOS, END, USER, ASSISTANT = range(6)
TEMPLATE = (
    "<bos>{% for m in messages %}{% if m.role not in ('user', 'assistant') %}{{ raise_exception('No such role') }}"
    "{% endif %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)
CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "eos_token_id": EOS,
    "torch_dtype": "float32",
}
_SPARSE = {"architectures": None, "head_dim": 8, "moe_intermediate_size": 16, "num_experts_per_tok": 2}
QWEN3_MOE = _SPARSE | {"model_type": "qwen3_moe", "num_experts": 8, "norm_topk_prob": True}
ERNIE_MOE = _SPARSE | {"model_type": "ernie4_5_moe", "moe_num_experts": 8, "moe_k": 2}
GLM = _SPARSE | {"model_type": "glm4_moe", "n_routed_experts": 8, "n_group": 2}
_rng = random.Random(0)
ROWS = [
    {"prompt": " ".join(_rng.choices(string.ascii_lowercase, k=_rng.randint(1, 10))), "answer": "a", "id": index}
    for index in range(22)
]


def share_of_vowels(completions, **_):
    return [sum(word in "aeiou" for word in text.split()) / max(len(text.split()), 1) for text in completions]


def vowels_in_even_rows(completions, id):
    return [share * (1 - number % 2) for share, number in zip(share_of_vowels(completions), id, strict=True)]


def length(completion_ids):
    return [len(ids) / 100 for ids in completion_ids]


def running_count_of_even_ids(completion_ids):
    return [np.cumsum([0, *(1 - id_ % 2 for id_ in ids)]) for ids in completion_ids]


def nothing(completions):
    return [0] * len(completions)


def prompt_ids(text):
    return [BOS, USER, *map(WORDS.index, text.split()), END, ASSISTANT]


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def write_model(folder, template=TEMPLATE, **changes):
    """A Llama whose words are the letters. Its tokenizer adds a BOS, and it has two stop ids."""
    folder.mkdir(exist_ok=True)
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", BOS)])
    words.add_special_tokens(SPECIAL)
    words.save(str(folder / "tokenizer.json"))
    tokens = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<eos>", "pad_token": "<pad>"}
    tokens["bos_token"] = "<bos>"
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    if template:
        (folder / "chat_template.jinja").write_text(template)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [EOS, END]}))
    return with_random_weights(folder)


def with_random_weights(folder):
    saved = SavedModel.open(folder, weights=False)
    params = jax.jit(random_params, static_argnums=0)(Decoder(saved.spec), jax.random.key(0))
    # At the usual scale, a model this small would hardly depend on its context.
    write_weights(folder, jax.tree.map(lambda leaf: leaf * (4 if leaf.ndim > 1 else 1), params))
    return folder


def published_config(name):
    file = ROOT.parent / "shared" / "configs" / f"{name}.json"
    if not file.exists():
        pytest.skip("the published configs are not part of the repository")
    return file


def _centre(name, model_type):
    if name.endswith("A_log"):
        return -3  # A slow decay makes a gated delta net remember the start of a row.
    is_decoders = not any(part in name for part in ("visual", "vision", "linear_attn"))
    if is_decoders and model_type.startswith(("qwen3_5", "qwen3_next", "gemma3")):
        return 0  # These norms add the 1 themselves.
    return "norm" in name or name.endswith(("scale", "scalar"))


def noise_tensors(shapes, model_type=""):
    """Noise in every tensor: norms of 1 and biases of 0 would hide a wrong name. `RandomState` never changes."""
    rng = np.random.RandomState(0)
    return {
        name: (rng.normal(size=shape) * 0.15 + _centre(name, model_type)).astype(np.float32)
        for name, shape in sorted(shapes.items())
    }


def write_recorded(folder, case, spelling="old"):
    """Writes the model that transformers ran for `recorded/`, without jaxrl's help. Returns what it gave."""
    described = json.loads((RECORDED / f"{case}.json").read_text())
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(described[spelling]))
    tensors = noise_tensors(described["shapes"], described["old"]["model_type"])
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return np.load(RECORDED / f"{case}.npz")


def read_tensors(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in safetensors.numpy.load_file(file).items()}


def bits(tensors):
    return {name: (tensor.dtype, tensor.shape, tensor.tobytes()) for name, tensor in tensors.items()}


def make_trainer(*overrides):
    config = with_fixed_start(load_config("job.yaml", overrides))
    check_for_training(config)
    return TrainLoop(make_algorithm(Job.open(config)), RunFolder(config))


def rollout_of(trainer):
    """Returns the next step's batch, with its scores and advantages."""
    algorithm, state = trainer.algorithm, trainer.state
    batch = algorithm.score(state, algorithm.generate(state, Stopwatch()), Stopwatch())
    return algorithm.estimate_advantages(state, batch)[0]


def metrics_of(steps, *overrides):
    trainer = make_trainer(*overrides)
    return [trainer.step().metrics for _ in range(steps)]


def export(trainer):
    return export_run(Path("exported"), trainer.job, trainer.models, trainer.state)["trained model"]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def next_token_log_probs(folder, ids):
    logits = jaxrl.forward(*jaxrl.load(folder), [ids + [0] * (24 - len(ids))])[0]
    return np.asarray(jax.nn.log_softmax(logits))[range(len(ids) - 1), ids[1:]]


@functools.partial(jax.jit, static_argnums=0)
def draft_logits(model, params, ids):
    """The draft head's logits at every token but the first, without a cache."""
    attention, embeddings = PackedAttention.causal(*ids.shape), model.embed(params, ids)
    previous = jax.numpy.roll(model.run(params, embeddings, attention.depth, attention).hidden, 1, axis=1)
    return model.logits(params, model.draft(params, embeddings, previous, attention.depth, attention)[0])[:, 1:]


def by_tensor_name(saved, params):
    leaves = {path: LazyTensor.of(leaf) for path, leaf in by_path(params).items()}
    return {name: tensor[:] for name, tensor in checkpoint_table(saved.family, saved.spec).export(leaves).items()}


def critic_values(folder, ids):
    """The value after each token, through the plain forward pass."""
    saved = SavedModel.open(folder, head_name="score")
    padded = np.array([ids + [0] * (24 - len(ids))])
    return np.array(causal_logits(Decoder(saved.spec), read_model(saved, make_mesh(MeshConfig())), padded))[
        0, : len(ids), 0
    ]


def read_metrics(run="run", timings=True):
    lines = [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in line.items() if timings or not k.startswith(("time/", "speed/"))} for line in lines]


def python(*arguments, devices=1):
    """Runs Python in a process of its own, on simulated CPU devices."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    return subprocess.run([sys.executable, *map(str, arguments)], env=env, capture_output=True, text=True, timeout=900)


def finish_compiling():
    for thread in threading.enumerate():
        if thread.name.startswith("jaxrl-compile"):
            thread.join()
