"""MemGen as its paper describes it: one row, no cache, and every model run on the whole prefix at every token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl.kernels.attention import PackedAttention
from jaxrl.models.decoder import Decoder

WIDTH = 64


@functools.partial(jax.jit, static_argnums=0)
def _hidden(model, params, embeddings):
    attention = PackedAttention.causal(1, WIDTH)
    return model.run(params, embeddings[None], attention.depth, attention).hidden[0]


def hidden(model, params, rows):
    return np.asarray(_hidden(model, params, np.pad(rows, ((0, WIDTH - len(rows)), (0, 0)))))[: len(rows)]


class Naive:
    """`models` are the three as `jaxrl.load` gives them. Adapters are added into their weights."""

    def __init__(self, models, tensors, shape):
        self.tensors, self.shape, self.models = tensors, shape, {}
        for name, (model, params) in models.items():
            params = jax.tree.map(np.array, params)
            for path in (path for path in tensors if path.startswith(f"{name}/body/") and path.endswith("/a")):
                module = functools.reduce(dict.get, path.split("/")[2:-2], params)
                module["weight"] += shape.alpha / shape.rank * tensors[f"{path[:-1]}b"] @ tensors[path]
            self.models[name] = Decoder(model.spec), params

    def affine(self, path, rows):
        return rows @ self.tensors[f"{path}/weight"].T + self.tensors[f"{path}/bias"]

    def weave(self, fed, kind):
        own = {leaf: self.tensors[f"weaver/{kind}/{leaf}"] for leaf in ("queries", "scale", "bias", "gain")}
        centred = own["queries"] - own["queries"].mean(1, keepdims=True)
        queries = own["gain"] * (centred / np.sqrt(centred.var(1, keepdims=True) + 1e-5) * own["scale"] + own["bias"])
        states = hidden(*self.models["weaver"], np.concatenate([self.affine("weaver/project_in", fed), queries]))
        return self.affine("weaver/project_out", states[-len(queries) :])

    def decision_logits(self, ids):
        model, params = self.models["trigger"]
        return self.affine("trigger/decision", hidden(model, params, params["embed"]["weight"][ids])[-1])

    def run(self, prompt, limit, stops, is_delimiter, given=None, temperature=1.0):
        """Is greedy, or follows the `given` tokens and insertions. Returns a dict of lists with an entry a token."""
        (model, params), shape = self.models["reasoner"], self.shape
        table, ids, used = params["embed"]["weight"], list(prompt), 0
        fed, out = table[prompt], {name: [] for name in ("ids", "log_probs", "asked", "inserted", "chosen", "latents")}
        for place in range(limit if given is None else len(given[0])):
            asked = shape.gate_prompt if place == 0 else is_delimiter[ids[-1]] and used < shape.max_insertions
            logits = self.decision_logits(ids) / temperature
            accepts = logits[1] >= logits[0] if given is None else given[1][place]
            inserted = bool(accepts if asked else place == 0)
            if inserted:
                out["latents"].append(self.weave(fed, "inference" if place else "prompt"))
                fed, used = np.concatenate([fed, out["latents"][-1]]), used + (place > 0)
            log_probs = jax.nn.log_softmax(jnp.asarray(hidden(model, params, fed)[-1] @ table.T) / temperature)
            ids.append(int(log_probs.argmax()) if given is None else given[0][place])
            fed = np.concatenate([fed, table[ids[-1:]]])
            out["chosen"] += [jax.nn.log_softmax(logits)[int(accepts)]] * bool(asked)
            for name, value in {"ids": ids[-1], "log_probs": log_probs[ids[-1]], "asked": asked}.items():
                out[name].append(value)
            out["inserted"].append(inserted)
            if ids[-1] in stops:
                break
        return out
