# GRPO on MBPP with Qwen2.5-Coder-1.5B-Instruct, for one GPU of 80 GB. NOT YET RUN: the memory is an estimate, from
#   jaxrl train --config mbpp-qwen2.5-coder-1.5b --dry-run --device-gib 80
# and the settings are untuned.
model:
  path: Qwen/Qwen2.5-Coder-1.5B-Instruct
data:
  train: {path: google-research-datasets/mbpp, subset: full} # a prompt is a row's text and its first test
  eval: {path: google-research-datasets/mbpp, subset: full} # its test split
  max_prompt_tokens: 512
rewards:
  - name: code # runs each program in a sandbox, against all of its row's tests
rollout:
  prompts: 32
  group_size: 8
  max_new_tokens: 512
algorithm:
  name: grpo
optimizer:
  learning_rate: 1.0e-6
  warmup_steps: 10
run:
  dir: runs/mbpp-qwen2.5-coder-1.5b
  steps: 10 epochs
  save_every: 25
  eval_every: 25
