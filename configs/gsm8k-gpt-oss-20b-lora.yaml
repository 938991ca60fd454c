# GRPO on GSM8K with gpt-oss-20b and LoRA, for one GPU of 80 GB. NOT YET RUN: the memory is an estimate, from
#   jaxrl train --config gsm8k-gpt-oss-20b-lora --dry-run --device-gib 80
# and the settings are untuned.
model:
  path: openai/gpt-oss-20b
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main} # its test split
  prompt_column: question
  input_template: |-
    {prompt}
    Reason step by step, and put the final answer in \boxed{}.
  chat_template_kwargs: {reasoning_effort: low} # it always thinks first; if you raise this, also raise rollout.max_new_tokens
  max_prompt_tokens: 384
rewards:
  - name: math # the reference is what follows #### in the worked solution
rollout:
  prompts: 32
  group_size: 8
  max_new_tokens: 1024
algorithm:
  name: grpo
lora:
  rank: 16
optimizer:
  learning_rate: 1.0e-5
  warmup_steps: 10
run:
  dir: runs/gsm8k-gpt-oss-20b-lora
  steps: 2 epochs
  save_every: 50
  eval_every: 50
