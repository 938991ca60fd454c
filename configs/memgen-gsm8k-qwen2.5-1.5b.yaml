# MemGen's GSM8K setting (arXiv:2509.24704), for one GPU. Not yet run. See docs/memory.md.
model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: {path: openai/gsm8k, subset: main}
  eval: {path: openai/gsm8k, subset: main}
  prompt_column: question
  input_template: |-
    {prompt}
    Reason step by step, and give the final number after ####.
  max_prompt_tokens: 512
rewards:
  - {name: math, answer_form: hashes}
rollout:
  max_new_tokens: 512
optimizer: {learning_rate: 1.0e-5, schedule: cosine, warmup_ratio: 0.1}
memory:
  prompt_latents: 8
  inference_latents: 8
  max_insertions: 5
  stages:
    weaver_sft: # on the worked solutions
      rollout: {prompts: 4}
      run: {steps: 2 epochs, eval_every: 1 epoch}
    weaver_grpo:
      rollout: {prompts: 1, group_size: 8}
      run: {steps: 1 epoch, eval_every: 1000}
    trigger_grpo:
      data: {max_rows: 500}
      rollout: {prompts: 1, group_size: 8}
      optimizer: {learning_rate: 1.0e-6}
      run: {steps: 1 epoch, eval_every: 100}
run:
  dir: runs/memgen-gsm8k-qwen2.5-1.5b
