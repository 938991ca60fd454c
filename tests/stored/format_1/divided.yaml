# The run in `divided` was written by the first release, and must never be written again.
model: {path: model, dtype: float32}
data: {train: rows.jsonl, holdout: 0.34}
rewards: ["reward.py:vowels", {name: "reward.py:vowels", alias: again}]
rollout: {prompts: 2, group_size: 4, max_new_tokens: 8}
algorithm: {name: dapo}
optimizer: {name: sgd, learning_rate: 0.01}
run: {dir: divided, steps: 1, seed: 3, keep_best: eval/accuracy}
