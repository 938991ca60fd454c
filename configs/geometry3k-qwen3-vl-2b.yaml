# GRPO on Geometry3K, on all of the language model's weights, for one 80 GB card. NOT YET RUN: the memory is an estimate.
model: {path: Qwen/Qwen3-VL-2B-Instruct, dtype: bfloat16}
data:
  train: hiyouga/geometry3k
  eval: {path: hiyouga/geometry3k, split: validation}
  prompt_column: problem
  input_template: '{prompt} Reason step by step, and put the final answer in \boxed{}.'
  max_prompt_tokens: 1024
rewards: [math]
rollout: {prompts: 64, group_size: 8, max_new_tokens: 2048}
algorithm: {name: grpo, kl_coef: 0.01}
optimizer: {learning_rate: 1.0e-6}
run: {dir: runs/geometry3k-qwen3-vl-2b, steps: 10 epochs, save_every: 20, eval_every: 20}
