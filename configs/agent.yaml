# GRPO on reasoning-gym's sums, through the endpoint. It needs the extras agents and reasoning-gym; see docs/agents.md.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {path: "reasoning_gym:chain_sum", options: &sums {max_terms: 2, max_digits: 1}}
  eval: {path: "reasoning_gym:chain_sum", options: *sums, max_rows: 128}
  max_prompt_tokens: 64
environment:
  agent: examples/environments/sums_agent.py:solve
  max_context_tokens: 80
rollout: {prompts: 8, group_size: 8, max_new_tokens: 16}
optimizer: {learning_rate: 2.0e-5, schedule: linear}
run: {dir: runs/agent, steps: 20}
