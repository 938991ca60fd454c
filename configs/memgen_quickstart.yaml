# The quick start's task, learnt by a latent memory while SmolLM2 stays frozen. See docs/memory.md.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: data/quickstart/train.jsonl
  eval: data/quickstart/test.jsonl
rewards:
  - name: exact_match
rollout:
  prompts: 16
  max_new_tokens: 3
memory:
  prompt_latents: 4
  max_insertions: 0 # an answer is one word, so there is nowhere to insert within it
  max_validation_rows: 48
  dropout: 0
  stages:
    weaver_sft:
      optimizer: {learning_rate: 1.0e-3, schedule: linear, warmup_steps: 3}
      run: {steps: 50}
run:
  dir: runs/memgen_quickstart
