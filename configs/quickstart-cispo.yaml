# The quick-start task, trained with CISPO.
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
  name: cispo
  minibatches: 2 # with one update per rollout, clipping would do nothing
optimizer:
  learning_rate: 6.0e-5
  warmup_ratio: 0.75
  schedule: linear
run:
  dir: runs/quickstart-cispo
  steps: 40
