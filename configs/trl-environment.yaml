# GRPO on an environment that was written for TRL; see docs/adapters.md. The settings are untuned.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct # its chat template supports tools; SmolLM2's does not
data:
  eval: "problems:32"
environment:
  factory: examples/environments/basket.py:Basket
  max_turns: 3
  max_context_tokens: 1024
rollout: {prompts: 8, group_size: 8, max_new_tokens: 48}
optimizer: {learning_rate: 1.0e-6}
run: {dir: runs/trl-environment, steps: 40, eval_every: 20}
