# The run beside this file was written by commit 77bd184, and must never be written again.
model: {path: model, dtype: float32}
data: {train: rows.jsonl}
rewards: ["reward.py:vowels"]
rollout: {prompts: 4, group_size: 4, max_new_tokens: 8, top_k: 12}
algorithm: {name: cispo, minibatches: 2}
optimizer: {name: sgd, learning_rate: 1.0}
run: {dir: run, steps: 1}
