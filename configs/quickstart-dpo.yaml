# The quick-start task as pairs, trained with DPO.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/quickstart/train.jsonl
  eval: data/quickstart/test.jsonl
  transform: data/quickstart/pairs.py:as_pair # adds the columns chosen and rejected
rollout:
  prompts: 16 # pairs in a step
  max_new_tokens: 3
algorithm:
  name: dpo
optimizer:
  learning_rate: 1.0e-5
  schedule: linear
run:
  dir: runs/quickstart-dpo
  steps: 40
