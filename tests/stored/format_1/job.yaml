# The run beside this file was written by the first release, and must never be written again.
model: {path: model, dtype: float32}
data: {train: rows.jsonl, eval: rows.jsonl}
rewards: ["reward.py:vowels"]
rollout: {prompts: 4, group_size: 4, max_new_tokens: 8}
algorithm: {name: ppo, kl_coef: 0.1, kl_target: 0.1, kl_horizon: 64, reference_sync_every: 2}
shaping: {running_norm: true}
critic: {value_norm: exp, export: false}
optimizer: {learning_rate: 0.01, ema_decay: 0.5}
run: {dir: run, steps: 2, keep_best: eval/accuracy}
