# Teaches SmolLM2-135M-Instruct to name the topic of a request in one word. See data/quickstart/README.md.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/quickstart/train.jsonl
  eval: data/quickstart/test.jsonl
  transform: data/quickstart/topics.py:list_topics # GRPO cannot reward an answer that the model never tries
rewards:
  - name: exact_match
rollout:
  prompts: 16
  group_size: 8
  max_new_tokens: 3
algorithm:
  name: grpo
optimizer:
  learning_rate: 1.0e-4 # for a tiny model and a short run; long runs of larger models want about 1e-6
  warmup_ratio: 0.75 # large early updates can wipe out a topic before it has been rewarded
  schedule: linear
run:
  dir: runs/quickstart
  steps: 60
