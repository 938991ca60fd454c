# GRPO on a text game: read a note, and open a vault with its code. NOT YET RUN: the settings are untuned.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: examples/environments/vault-train.jsonl
  eval: examples/environments/vault-test.jsonl
  max_prompt_tokens: 128
environment:
  name: vault
  options: {notes: 1}
  max_turns: 4
  max_context_tokens: 320
rollout: {prompts: 8, group_size: 16, max_new_tokens: 12}
optimizer: {learning_rate: 3.0e-6}
run: {dir: runs/vault, steps: 60, eval_every: 20}
