# GRPO on Geometry3K with LoRA, for one 24 GB card. NOT YET RUN: the memory is checked by compiling.
model: {path: Qwen/Qwen2.5-VL-3B-Instruct, dtype: bfloat16}
data:
  train: hiyouga/geometry3k
  eval: {path: hiyouga/geometry3k, split: validation}
  prompt_column: problem
  input_template: '{prompt} Reason step by step, and put the final answer in \boxed{}.'
  max_prompt_tokens: 1024
rewards: [math]
rollout: {prompts: 32, group_size: 8, max_new_tokens: 1024}
algorithm: {name: grpo, kl_coef: 0.01}
lora: {rank: 32, alpha: 32}
optimizer: {learning_rate: 1.0e-5}
run: {dir: runs/geometry3k-qwen2.5-vl-3b-lora, steps: 5 epochs, save_every: 20, eval_every: 20}
