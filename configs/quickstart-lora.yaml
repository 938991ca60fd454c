# The quick-start task, trained with GRPO and LoRA.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/quickstart/train.jsonl
  eval: data/quickstart/test.jsonl
  transform: data/quickstart/topics.py:list_topics
rewards:
  - name: exact_match
rollout:
  prompts: 16
  group_size: 8
  max_new_tokens: 3
algorithm:
  name: grpo
lora:
  rank: 16
  alpha: 32
optimizer:
  learning_rate: 1.0e-3
  warmup_ratio: 0.75
  schedule: linear
run:
  dir: runs/quickstart-lora
  steps: 60
