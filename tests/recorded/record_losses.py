"""Records losses and gradients from TRL's own trainers. Run `python -m tests.recorded.record_losses`."""

import json
import tempfile
from pathlib import Path

from tests import tiny

FILE = tiny.RECORDED / "losses" / "trl.json"
PAIRS = [
    {"prompt": "a b c", "chosen": "d", "rejected": "e f g h i", "margin": 0.5},
    {"prompt": "z", "chosen": "a e i o u a", "rejected": "b c", "margin": 0.0},
    {"prompt": "q r", "chosen": "x y", "rejected": "x z z", "margin": 2.0},
    {"prompt": "m n o p", "chosen": "k k k", "rejected": "l", "margin": 0.1},
]
# Two rewards of three groups: with a missing score, a completion without any, and a group that ties.
PARTS = [[1, 0, 0, 1, 0, None, 1, 1, 1, 1, 1, 1], [40, 10, None, 25, 5, None, 70, 20, 3, 3, 3, 3]]
TRL_SETTINGS = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"}


def conversational(rows, margins=False):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [
        {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}
        | ({"margin": row["margin"]} if margins else {})
        for row in rows
    ]


def pair_trainer(name, model, rows, **settings):
    """Returns TRL's trainer for `dpo` or `reward_model`, and one batch of all the rows."""
    import trl
    from datasets import Dataset

    config, kind = (trl.DPOConfig, trl.DPOTrainer) if name == "dpo" else (trl.RewardConfig, trl.RewardTrainer)
    arguments = config(output_dir=tempfile.mkdtemp(), **TRL_SETTINGS, **settings)
    trainer = kind(str(model), args=arguments, train_dataset=Dataset.from_list(rows))
    trainer.model.train()
    return trainer, trainer.data_collator(list(trainer.train_dataset))


def shaken(model):
    import torch

    generator = torch.Generator().manual_seed(0)
    for tensor in model.parameters():
        tensor.data += 0.05 * torch.randn(tensor.shape, generator=generator)


def watched(model, field):
    """Returns a list that gets this field of each of the model's outputs, with its gradient kept."""
    seen = []

    def keep(_module, _inputs, outputs):
        seen.append(getattr(outputs, field))
        if seen[-1].requires_grad:
            seen[-1].retain_grad()

    model.register_forward_hook(keep)
    return seen


def record_dpo(model, loss, beta):
    trainer, batch = pair_trainer("dpo", model, conversational(PAIRS), loss_type=[loss], beta=beta)
    shaken(trainer.model)
    policy, reference = watched(trainer.model, "log_probs"), watched(trainer.ref_model, "log_probs")
    value = trainer.compute_loss(trainer.model, batch)
    value.backward()
    mask = batch["completion_mask"][:, 1:]
    arrays = {"outputs": policy[0], "reference": reference[0], "gradient": policy[0].grad, "mask": mask}
    return {
        "algorithm": {"name": "dpo", "loss": loss, "kl_coef": beta},
        "loss": value.item(),
        "accuracy": trainer._metrics["train"]["rewards/accuracies"][0],
        **{name: array[:, -mask.shape[1] :].tolist() for name, array in arrays.items()},
    }


def record_reward_model(model, margins, centering):
    import torch

    torch.manual_seed(0)
    rows = conversational(PAIRS, margins)
    trainer, batch = pair_trainer("reward_model", model, rows, center_rewards_coefficient=centering or None)
    trainer.model.score.weight.data *= 10
    scores = watched(trainer.model, "logits")
    value = trainer.compute_loss(trainer.model, batch)
    value.backward()
    return {
        "algorithm": {"name": "reward_model", "centering_coef": centering},
        "loss": value.item(),
        "accuracy": trainer._metrics["train"]["accuracy"][0],
        "margin": [row.get("margin", 0.0) for row in rows],
        "outputs": scores[0].tolist(),
        "gradient": scores[0].grad.tolist(),
        "mask": [[1]] * len(scores[0]),
    }


def grpo_trainer(model, rewards, **settings):
    """Returns TRL's trainer, and a scored batch of three groups of four."""
    import trl
    from datasets import Dataset

    rows = [{"prompt": row["prompt"]} for row in conversational(PAIRS[:3]) for _ in range(4)]
    sizes = {"num_generations": 4, "per_device_train_batch_size": 12, "max_completion_length": 12}
    arguments = trl.GRPOConfig(output_dir=tempfile.mkdtemp(), **sizes, **TRL_SETTINGS, **settings)
    trainer = trl.GRPOTrainer(str(model), reward_funcs=rewards, args=arguments, train_dataset=Dataset.from_list(rows))
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer, trainer._generate_and_score_completions(rows)


def giving(scores):
    return lambda **_: scores


def record_policy_loss(model, algorithm, **settings):
    import torch

    trainer, batch = grpo_trainer(model, giving([0, 1, 3, 0.5] * 3), **settings)
    log_probs = watched(trainer.model, "log_probs")
    trainer.compute_loss(trainer.model, batch)
    width = batch["completion_mask"].shape[1]
    start = log_probs[0].detach()[:, -width:]
    batch["old_per_token_logps"] = start + 1.2 * torch.randn(start.shape, generator=torch.Generator().manual_seed(0))
    value = trainer.compute_loss(trainer.model, batch)
    value.backward()
    return {
        "algorithm": algorithm,
        "log_probs": start.tolist(),
        "old_log_probs": batch["old_per_token_logps"].tolist(),
        "advantages": batch["advantages"].tolist(),
        "mask": batch["completion_mask"].tolist(),
        "gradient": log_probs[1].grad[:, -width:].tolist(),
        "metrics": {"loss": value.item()},
    }


def record_gdpo(model, weights):
    settings = {"multi_objective_aggregation": "normalize_then_sum", "reward_weights": weights}
    _, batch = grpo_trainer(model, list(map(giving, PARTS)), **settings)
    return {"parts": PARTS, "weights": weights, "advantages": batch["advantages"].tolist()}


def record_top_k():
    """TRL takes the top k of its first argument. Given the teacher there, its forward and reverse change places."""
    import torch
    from trl.experimental.sdft.loss_utils import compute_topk_self_distillation_loss

    teacher, student = 2 * torch.randn(2, 4, 12, generator=torch.Generator().manual_seed(0))
    cases = []
    for divergence, alpha in (("forward", 1.0), ("reverse", 0.0), ("jensen_shannon", 0.5)):
        logits = student.clone().requires_grad_()
        losses = compute_topk_self_distillation_loss(
            teacher, logits, distillation_topk=4, distillation_alpha=alpha, distillation_add_tail=True
        )
        losses.sum().backward()
        arrays = {"teacher": teacher, "student": student, "losses": losses, "gradient": logits.grad}
        cases.append({"divergence": divergence, "k": 4} | {name: array.tolist() for name, array in arrays.items()})
    return cases


def record_mask_replay(model, temperature):
    """Sets of one to six tokens, at the places of a completion of five."""
    import torch

    trainer, _ = grpo_trainer(model, giving([0, 1] * 6), temperature=temperature)
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(len(tiny.WORDS), (3, 9), generator=random)
    others = torch.rand(3, 5, len(tiny.WORDS) - 1, generator=random).argsort(-1)[..., :5] + 1
    support = (ids[:, -5:, None] + torch.nn.functional.pad(others, (1, 0))) % len(tiny.WORDS)
    support[torch.arange(6) > torch.arange(15).reshape(3, 5, 1) % 6] = -1
    log_probs, entropy, _ = trainer._get_per_token_logps_and_entropies(
        trainer.model, ids, torch.ones_like(ids), 5, compute_entropy=True, sampling_mask=support
    )
    weights = torch.randn(3, 5, generator=random)
    (weights * log_probs).sum().backward()
    arrays = {"ids": ids, "support": support, "weights": weights, "log_probs": log_probs, "entropy": entropy}
    arrays["embedding_gradient"] = trainer.model.get_input_embeddings().weight.grad
    return {"temperature": temperature} | {name: array.tolist() for name, array in arrays.items()}


def main():
    import trl

    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write_model(Path(folder))
        pairs = [record_dpo(model, *case) for case in (("sigmoid", 0.1), ("sigmoid", 2.0), ("ipo", 0.3))]
        pairs += [record_reward_model(model, *case) for case in ((False, 0.0), (True, 0.0), (True, 0.05))]
        temperatures = {"sapo_temperature_pos": 0.7, "sapo_temperature_neg": 2.0}
        policy = [
            record_policy_loss(model, {"name": "sapo"}, loss_type="sapo"),
            record_policy_loss(model, {"name": "sapo", **temperatures}, loss_type="sapo", **temperatures),
            record_policy_loss(model, {"name": "cispo"}, loss_type="cispo", epsilon_high=5.0),
        ]
        gdpo = [record_gdpo(model, weights) for weights in ([1.0, 1.0], [2.0, -0.5])]
        mask_replay = [record_mask_replay(model, 0.7)]
    cases = {"pairs": pairs, "policy": policy, "gdpo": gdpo, "mask_replay": mask_replay, "top_k": record_top_k()}
    FILE.write_text(json.dumps({"version": trl.__version__} | cases) + "\n")


if __name__ == "__main__":
    main()
