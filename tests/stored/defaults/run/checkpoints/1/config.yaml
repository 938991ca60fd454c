model:
  path: model
  dtype: float32
  attention: plain
  freeze: []
data:
  train: rows.jsonl
  eval: null
  blend_until: first_exhausted
  max_rows: null
  max_eval_rows: null
  holdout: 0.0
  prompt_column: prompt
  answer_column: answer
  transform: null
  input_template: null
  system_prompt: null
  chat_template: null
  chat_template_kwargs: {}
  max_prompt_tokens: 1024
vision:
  image_columns: null
  video_columns: null
  min_pixels: null
  max_pixels: null
  fit: true
  max_images: 256
  fps: 2.0
  skip_unreadable: false
  fetch_urls: false
  train: false
  replicate: false
environment:
  name: null
  options: {}
  tools: []
  max_turns: 30
  max_context_tokens: 4096
  max_observation_tokens: 512
  timeout: 60.0
  concurrency: 64
rewards:
- name: reward.py:vowels
  weight: 1.0
  alias: null
scoring:
  recipes: {}
  label_column: null
  bias: 0.0
  scale: 1.0
rollout:
  prompts: 4
  group_size: 4
  max_new_tokens: 8
  temperature: 1.0
  top_k: 12
  top_p: 1.0
  min_p: 0.0
  repetition_penalty: 1.0
  first_token_temperature: null
  min_new_tokens: 0
  stop_ids: []
  stop_strings: []
  ignore_eos: false
  quantization: null
  routing_replay: false
  slots: 16
  cache_tokens: 112
draft:
  tokens: 0
  path: null
  quantization: same
  loss_coef: 0.0
algorithm:
  name: cispo
  estimator: group_norm
  group_eps: 1.0e-06
  scale_rewards: group
  cpgd_weight: std
  gamma: 1.0
  gae_lambda: 0.95
  bootstrap_truncated: false
  distill_coef: 1.0
  whiten: false
  whiten_by_group: false
  sequence_advantages: true
  sequence_advantage_norm: true
  advantage_clip: null
  loss: cispo
  clip_low: 1.0
  clip_high: 0.2
  dual_clip: null
  aggregation: token-mean
  aggregation_scope: global
  high_entropy_share: 1.0
  entropy_coef: 0.0
  balance_coef: 0.0
  importance_level: null
  importance_mode: truncate
  importance_cap: 2.0
  importance_floor: 0.0
  minibatches: 2
  update_epochs: 1
  early_stop_kl: null
  early_stop_ratio: null
  kl_coef: 0.0
  kl_as: loss
  kl_estimator: k3
  kl_ratio_weighted: false
  kl_target: null
  kl_target_unit: token
  kl_horizon: 10000
  reference_sync_every: null
  reference_sync_mix: 0.6
  sft_tokens: assistant
shaping:
  best_of: null
  dynamic_rounds: 0
  dynamic_reward: null
  zero_truncated: false
  overlong_buffer: 0
  overlong_penalty: 1.0
  running_norm: false
  running_norm_subtracts_mean: false
  reward_clip: null
  dense_rewards: false
  dense_delta: true
  mask_truncated: false
critic:
  path: null
  head_name: score
  learning_rate: null
  warmup_steps: 0
  value_clip: 0.2
  value_norm: null
  value_norm_decay: 0.99995
  value_norm_eps: 1.0e-05
  export: true
teacher:
  url: null
  api_key_env: null
  timeout: null
  attempts: 5
  concurrency: null
  path: null
pretrain:
  data: null
  column: text
  coef: 0.05
  max_tokens: null
optimizer:
  name: sgd
  learning_rate: 1.0
  schedule: constant
  warmup_steps: 0
  warmup_ratio: 0.0
  final_learning_rate: 0.0
  betas: null
  eps: null
  weight_decay: 0.0
  options: {}
  max_grad_norm: 1.0
  ema_decay: null
lora:
  rank: 0
  alpha: null
  dropout: 0.0
  targets:
  - '*'
  four_bit: false
  adapter: null
memory:
  weaver: null
  trigger: null
  prompt_latents: 8
  inference_latents: 8
  max_insertions: 5
  delimiters:
  - ','
  - .
  - '

    '
  gate_prompt: false
  query_norm: true
  rank: 16
  alpha: 32.0
  targets:
  - q_proj
  - v_proj
  stages: {}
  mode: null
  probability: 0.5
  dropout: 0.1
  turns: 1
  sparsity: 0.0
  validation: 0.1
  max_validation_rows: 256
update:
  pack_tokens: 88
  remat: false
  offload_optimizer: false
  offload_frozen: false
evaluation:
  reward: null
  max_new_tokens: null
  samples: 0
  temperature: 1.0
  top_k: 0
  top_p: 1.0
trajectories:
  save: 0
  every: 1
  tokens: false
  text_metrics: false
monitoring:
  groups: 2
  groups_every: null
  tensorboard: false
  wandb: false
  entity: null
  project: null
  group: null
  name: null
mesh:
  data: 1
  fsdp: 1
  tensor: 1
  expert: 1
hosts:
  coordinator: null
  count: null
  index: null
  timeout: 100
run:
  dir: run
  steps: 1
  seed: 0
  save_every: 100
  keep_checkpoints: 3
  keep_best: null
  max_checkpoints_gib: null
  export_every: 0
  init_from: null
  deterministic: null
  eval_every: 100
  log_every: 1
  profile_step: null
