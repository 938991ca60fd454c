# DAPO on Qwen3-30B-A3B, for four hosts of eight 80 GB cards. NOT YET RUN: the memory is an estimate, from
#   jaxrl train --config qwen3-30b-a3b-dapo --dry-run --device-gib 80
model:
  path: Qwen/Qwen3-30B-A3B
  dtype: bfloat16
data:
  train: data/quickstart/train.jsonl # a placeholder: use your own problems, and a reward that grades a long answer
  max_prompt_tokens: 2048
rewards:
  - name: exact_match
rollout:
  prompts: 128
  group_size: 16
  max_new_tokens: 16384
  routing_replay: true
algorithm:
  name: dapo
  minibatches: 4
  importance_level: token
optimizer:
  learning_rate: 1.0e-6
  warmup_steps: 10
mesh: {fsdp: 4, expert: 8}
run:
  dir: runs/qwen3-30b-a3b-dapo
  steps: 200
  save_every: 10
