# GRPO on arithmetic with a calculator tool. NOT YET RUN: the settings are untuned.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct # its chat template supports tools; SmolLM2's does not
data:
  train: examples/environments/sums-train.jsonl
  eval: examples/environments/sums-test.jsonl
  input_template: '{prompt} Put the final answer in \boxed{}.'
  max_prompt_tokens: 320
environment:
  tools: [calculator]
  max_turns: 4
  max_context_tokens: 768
rewards:
  - name: math
rollout: {prompts: 8, group_size: 8, max_new_tokens: 96}
optimizer: {learning_rate: 1.0e-6}
run: {dir: runs/calculator, steps: 40, eval_every: 20}
