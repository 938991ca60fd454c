# The quick-start task, trained with PPO and a critic.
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
  name: ppo
optimizer:
  learning_rate: 5.0e-5
  warmup_ratio: 0.75
  schedule: linear
run:
  dir: runs/quickstart-ppo
  steps: 60
