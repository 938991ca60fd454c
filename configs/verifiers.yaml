# GRPO on a small taskset of verifiers. It needs the extra verifiers; see docs/agents.md.
# NOT YET RUN with this model: the settings are untuned.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: verifiers:examples/environments/opposites.py
  eval: {path: "verifiers:examples/environments/opposites.py", options: {split: test}}
  max_prompt_tokens: 64
environment: {agent: verifiers, max_turns: 1, max_context_tokens: 64}
rollout: {prompts: 4, group_size: 16, max_new_tokens: 4}
optimizer: {learning_rate: 1.0e-5}
run: {dir: runs/verifiers, steps: 20}
