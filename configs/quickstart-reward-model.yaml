# A reward model that scores the right topic above a wrong one, in the quick-start task.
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
  name: reward_model
optimizer:
  learning_rate: 1.0e-4
  schedule: linear
run:
  dir: runs/quickstart-reward-model
  steps: 40
