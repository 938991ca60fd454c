r"""Records losses and gradients from verl's own functions.

verl's requirements clash with ours, and its losses need few of them. With the packages of `make test-parity`, run:

    pip install --target FOLDER --no-deps verl==0.9.1 tensordict==0.10.0 antlr4-python3-runtime==4.9.3 \
        codetiming omegaconf orjson pyvers ray
    PYTHONPATH=FOLDER python tests/recorded/record_verl.py

`python -m` would find verl's own package `tests`.
"""

import json
from pathlib import Path

import numpy as np

FILE = Path(__file__).parent / "losses" / "verl.json"
ADVANTAGES = [1.3, -0.4, -1.1, 0.6]
LENGTHS = [8, 3, 6, 7]
# The first token of each completion is an edge: two rare ones with high ratios, and two that were certain.
FIRST_OLD = [-7.0, -6.0, 0.0, 0.0]
FIRST_NEW = [-4.5, -3.9, -0.5, 0.0]
METRICS = {"clip_fraction": "actor/pg_clipfrac", "dual_clip_fraction": "actor/pg_clipfrac_lower"}
# Each of verl's functions, with our settings and then its own. Its example runs have a cap of 10,000.
CASES = [
    ("dppo_tv", {"name": "dppo"}, {"clip_ratio_low": 0.15, "clip_ratio_high": 0.15, "clip_ratio_c": 1e4}),
    (
        "dppo_tv",
        {"name": "dppo", "clip_low": 0.04, "clip_high": 0.5, "dual_clip": 3},
        {"clip_ratio_low": 0.04, "clip_ratio_high": 0.5, "clip_ratio_c": 3},
    ),
    (
        "dppo_kl",
        {"name": "dppo", "loss": "dppo_kl"},
        {"clip_ratio_low": 0.05, "clip_ratio_high": 0.05, "clip_ratio_c": 1e4},
    ),
    (
        "dppo_kl",
        {"name": "dppo", "loss": "dppo_kl", "clip_low": 0.02, "clip_high": 0.5, "dual_clip": 3},
        {"clip_ratio_low": 0.02, "clip_ratio_high": 0.5, "clip_ratio_c": 3},
    ),
    ("sapo", {"name": "sapo"}, {}),
    (
        "sapo",
        {"name": "sapo", "sapo_temperature_pos": 0.7, "sapo_temperature_neg": 2.0},
        {"tau_pos": 0.7, "tau_neg": 2.0},
    ),
]


def make_inputs():
    random = np.random.RandomState(0)
    old = -random.exponential(1.5, (len(LENGTHS), max(LENGTHS)))
    new = np.minimum(old + random.normal(0, 0.8, old.shape), 0)
    old[:, 0], new[:, 0] = FIRST_OLD, FIRST_NEW
    mask = np.arange(max(LENGTHS)) < np.array(LENGTHS)[:, None]
    arrays = {"log_probs": new.round(3), "old_log_probs": old.round(3), "mask": mask.astype(int)}
    return {name: array.tolist() for name, array in arrays.items()} | {"advantages": ADVANTAGES}


def record(name, algorithm, settings):
    import torch
    from verl.trainer.ppo import core_algos
    from verl.workers.config import ActorConfig

    inputs = make_inputs()
    function = getattr(core_algos, f"compute_policy_loss_{name}")
    log_probs = torch.tensor(inputs["log_probs"], requires_grad=True)
    loss, logged = function(
        old_log_prob=torch.tensor(inputs["old_log_probs"]),
        log_prob=log_probs,
        advantages=torch.tensor(ADVANTAGES)[:, None].expand_as(log_probs),
        response_mask=torch.tensor(inputs["mask"]),
        config=ActorConfig(strategy="fsdp", rollout_n=1, ppo_micro_batch_size_per_gpu=1, **settings),
    )
    loss.backward()
    # It logs 0 for a clip that the loss does not have.
    metrics = {ours: logged[theirs] for ours, theirs in METRICS.items() if logged[theirs]}
    results = {"metrics": {"loss": loss.item()} | metrics, "gradient": log_probs.grad.tolist()}
    return {"function": function.__name__, "algorithm": algorithm} | inputs | results


def main():
    import verl

    FILE.write_text(json.dumps({"version": verl.__version__, "policy": [record(*case) for case in CASES]}) + "\n")


if __name__ == "__main__":
    main()
