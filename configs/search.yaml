# GRPO on questions that need a search of a local corpus. NOT YET RUN: the settings are untuned.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  train: examples/environments/islands-train.jsonl
  eval: examples/environments/islands-test.jsonl
  max_prompt_tokens: 160
environment:
  name: search
  options: {corpus: examples/environments/islands-corpus.jsonl, passages: 2}
  max_turns: 4
  max_context_tokens: 768
  max_observation_tokens: 128
rollout:
  prompts: 8
  group_size: 8
  max_new_tokens: 64
  stop_strings: [</search>, </answer>]
optimizer: {learning_rate: 1.0e-6}
run: {dir: runs/search, steps: 60, eval_every: 20}
