# The quick-start task, trained with GRPO and LoRA.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/quickstart/train.jsonl
  eval: data/quickstart/test.jsonl
rewards:
  - name: exact_match
rollout:
  prompts: 8
  group_size: 16
  max_new_tokens: 3
algorithm:
  name: grpo
lora:
  rank: 16
  alpha: 32
optimizer:
  learning_rate: 2.0e-4
  schedule: linear
run:
  dir: runs/quickstart-lora
  steps: 60
