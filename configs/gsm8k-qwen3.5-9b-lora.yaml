# GRPO on GSM8K with Qwen3.5-9B and LoRA, for one GPU of 80 GB. NOT YET RUN: the memory is an estimate, from
#   jaxrl train --config gsm8k-qwen3.5-9b-lora --dry-run --device-gib 80
# and the settings are untuned.
model:
  path: Qwen/Qwen3.5-9B
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main} # its test split
  prompt_column: question
  input_template: |-
    {prompt}
    Reason step by step, and put the final answer in \boxed{}.
  chat_template_kwargs: {enable_thinking: false} # if you enable it, also raise rollout.max_new_tokens
  max_prompt_tokens: 320
rewards:
  - name: math # the reference is what follows #### in the worked solution
rollout:
  prompts: 32
  group_size: 8
  max_new_tokens: 768
algorithm:
  name: grpo
lora:
  rank: 16
optimizer:
  learning_rate: 1.0e-5
  warmup_steps: 10
run:
  dir: runs/gsm8k-qwen3.5-9b-lora
  steps: 2 epochs
  save_every: 50
  eval_every: 50
