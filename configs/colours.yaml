# A tiny model learns to name the colour in an image. First run: python -m examples.colours
model: {path: runs/colours-task/model, dtype: float32}
data: {train: runs/colours-task/train.jsonl, eval: runs/colours-task/test.jsonl}
rollout: {prompts: 16, group_size: 32, max_new_tokens: 1}
optimizer: {learning_rate: 1.0e-3}
run: {dir: runs/colours, steps: 60, eval_every: 20}
