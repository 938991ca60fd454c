# Teaches SmolLM2-135M-Instruct to name the topic of a request in one word. See data/quickstart/README.md.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/quickstart/train.jsonl
  eval: data/quickstart/test.jsonl
rewards:
  - name: exact_match
rollout:
  prompts: 8
  group_size: 16 # GRPO cannot reward an answer that it no longer samples; a larger group still samples rare ones
  max_new_tokens: 3
algorithm:
  name: grpo
optimizer:
  learning_rate: 1.0e-5
  schedule: linear
run:
  dir: runs/quickstart
  steps: 60
