# The quick-start task, trained with DAPO.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/quickstart/train.jsonl
  eval: data/quickstart/test.jsonl
  transform: data/quickstart/topics.py:list_topics
rewards:
  - name: exact_match
rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 4 # DAPO penalises a reply that reaches the limit, and "banking" takes 3 with its end token
algorithm:
  name: dapo
  minibatches: 2 # with one update per rollout, clipping would do nothing
optimizer:
  learning_rate: 3.0e-5
  warmup_ratio: 0.75
  schedule: linear
run:
  dir: runs/quickstart-dapo
  steps: 30
