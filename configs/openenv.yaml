# GRPO on an environment for OpenEnv. It needs the extra openenv; see docs/adapters.md. The settings are untuned.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  eval: "problems:32"
environment:
  api: openenv
  name: examples/environments/number_guess.py:NumberGuess
  max_turns: 4
  max_context_tokens: 256
rollout: {prompts: 8, group_size: 8, max_new_tokens: 8}
optimizer: {learning_rate: 1.0e-5}
run: {dir: runs/openenv, steps: 40, eval_every: 20}
