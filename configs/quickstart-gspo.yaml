# The quick-start task, trained with GSPO.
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
  name: gspo
  minibatches: 2 # with one update per rollout, clipping would do nothing
optimizer:
  learning_rate: 1.0e-5
  schedule: linear
run:
  dir: runs/quickstart-gspo
  steps: 40
