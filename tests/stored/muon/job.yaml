# The run beside this file was written by the first release, and must never be written again.
model: {path: model, dtype: float32}
data: {train: rows.jsonl}
algorithm: {name: sft}
rollout: {prompts: 4, max_new_tokens: 8}
optimizer: {name: muon, learning_rate: 0.01}
run: {dir: run, steps: 2}
