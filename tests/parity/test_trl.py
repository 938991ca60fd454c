"""GRPO's loss and gradient against TRL's own, on one fixed batch."""

import jax
import numpy as np
import pytest

import jaxrl
from tests import tiny

pytestmark = pytest.mark.parity


def trl_loss_and_gradient(policy, reference, records, weighted):
    """Runs TRL's scoring, advantages, reference pass and loss on the completions that jaxrl sampled."""
    import trl
    from datasets import Dataset
    from transformers import AutoModelForCausalLM

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, *args, **kwargs):
            _, *rest = super()._generate_single_turn(*args, **kwargs)
            return [[token["id"] for token in record["tokens"]] for record in records], *rest

    rows = [{"prompt": [{"role": "user", "content": record["prompt"]}]} for record in records]
    config = trl.GRPOConfig(
        output_dir="trl",
        num_generations=4,
        per_device_train_batch_size=16,
        max_completion_length=8,
        temperature=0.7,
        beta=0.3,
        use_bias_correction_kl=weighted,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to="none",
    )

    def reward(**_):
        return [record["reward"] for record in records]

    trainer = Replaying(str(policy), reward_funcs=reward, args=config, train_dataset=Dataset.from_list(rows))
    trainer.ref_model.load_state_dict(AutoModelForCausalLM.from_pretrained(reference, dtype="float32").state_dict())
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(trainer.model, trainer._generate_and_score_completions(rows))
    loss.backward()
    return loss.item(), {name: tensor.grad.numpy() for name, tensor in trainer.model.named_parameters()}


@pytest.mark.parametrize("weighted", [True, False])
def test_grpo_matches_trl(job, tiny_model, weighted):
    # After a step of plain SGD the policy differs from the reference, and the next step's move is its gradient.
    trainer = tiny.make_trainer(
        f"algorithm={{kl_coef: 0.3, kl_ratio_weighted: {weighted}, group_eps: 1e-4}}",
        "optimizer={name: sgd, learning_rate: 0.1, max_grad_norm: null}",
        "trajectories={save: 16, tokens: true}",
    )
    trainer.step()
    policy = tiny.export(trainer)
    train_batch, (_, before) = trainer.step(), jaxrl.load(policy)
    moves = jax.tree.map(lambda old, new: (old - new) / 0.1, before, trainer.state.policy.params)
    loss, gradient = trl_loss_and_gradient(policy, tiny_model, train_batch.trajectories, weighted)
    assert train_batch.metrics["kl"] > 0.01
    assert train_batch.metrics["loss"] == pytest.approx(loss, abs=1e-5)
    ours = tiny.by_tensor_name(trainer.models.saved["model"], moves)
    assert ours.keys() == gradient.keys()
    for name, want in gradient.items():
        np.testing.assert_allclose(ours[name], want, atol=1e-5, rtol=1e-4, err_msg=name)


def test_the_migration_guide_has_every_field_of_grpo_config():
    import trl
    from transformers import TrainingArguments

    own = trl.GRPOConfig.__dataclass_fields__.keys() | TrainingArguments.__dataclass_fields__.keys()
    guide = (tiny.ROOT / "docs/migrating.md").read_text()
    assert [name for name in sorted(own) if not name.startswith("_") and f"`{name}`" not in guide] == []
