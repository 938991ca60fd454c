# GRPO on GSM8K with Qwen2.5-0.5B-Instruct, for one GPU of 24 GB. NOT YET RUN: the memory is an estimate, from
#   jaxrl train --config gsm8k-qwen2.5-0.5b --dry-run --device-gib 24
# and the settings are untuned.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main} # its test split
  prompt_column: question
  input_template: |-
    {prompt}
    Reason step by step, and put the final answer in \boxed{}.
  max_prompt_tokens: 320
rewards:
  - name: math # the reference is what follows #### in the worked solution
rollout:
  prompts: 32
  group_size: 8
  max_new_tokens: 512
algorithm:
  name: grpo
optimizer:
  learning_rate: 1.0e-6
  warmup_steps: 10
run:
  dir: runs/gsm8k-qwen2.5-0.5b
  steps: 2 epochs
  save_every: 50
  eval_every: 50
