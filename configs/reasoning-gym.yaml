# GRPO on sums from reasoning-gym. It needs the extra reasoning-gym; see docs/adapters.md. The settings are untuned.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: "reasoning_gym:chain_sum", options: &sums {max_terms: 2, max_digits: 2}}
  eval: {path: "reasoning_gym:chain_sum", options: *sums}
  input_template: "{prompt} Reply with the number alone."
  max_prompt_tokens: 96
rewards:
  - name: reasoning_gym
rollout: {prompts: 8, group_size: 16, max_new_tokens: 6}
optimizer: {learning_rate: 1.0e-5}
run: {dir: runs/reasoning-gym, steps: 40, eval_every: 20}
