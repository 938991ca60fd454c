# GRPO on a game of GEM. It needs the extra gem; see docs/adapters.md. The settings are untuned.
model:
  path: Qwen/Qwen2.5-0.5B-Instruct
data:
  eval: "problems:32"
environment:
  api: gym
  name: gem:make
  options: {env_id: "game:GuessTheNumber-v0-easy"}
  max_turns: 4
  max_context_tokens: 1024
rollout: {prompts: 8, group_size: 8, max_new_tokens: 32}
optimizer: {learning_rate: 1.0e-6}
run: {dir: runs/gem, steps: 40, eval_every: 20}
