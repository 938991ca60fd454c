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


def main():
    import trl

    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write_model(Path(folder))
        pairs = [record_dpo(model, *case) for case in (("sigmoid", 0.1), ("sigmoid", 2.0), ("ipo", 0.3))]
        pairs += [record_reward_model(model, *case) for case in ((False, 0.0), (True, 0.0), (True, 0.05))]
    FILE.write_text(json.dumps({"version": trl.__version__, "pairs": pairs}) + "\n")


if __name__ == "__main__":
    main()
