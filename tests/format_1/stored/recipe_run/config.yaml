mode: train
precision: fp32
output_dir: recipe_run
max_steps: 7
validate_every: 100
checkpoint_every: 300
keep_checkpoints: 1
seed: 0
resume: false
hazard: false
policy: mend
save_incidents: 0
rollback: false
trackers: []
compile: false
channels_last: true
device: cpu
recipe:
  _target_: safetrain_recipes.resnet_block.build
  size: null
  channels: null
  widths:
  - 4
  depth: 1
  stem_stride: 1
  block_after: 1
  blocks: 1
  block_hidden: 2
  jitter: 0.1
  flip: false
  batch_size: 16
  lr: 0.005
  warmup_steps: 3
  decay_steps: 0
  weight_decay: 0.05
  label_smoothing: 0.1
  ema_decay: 0.98
  workers: 0
data:
  _target_: safetrain_recipes.data.Digits
  root: null
predict:
  _target_: safetrain_recipes.resnet_block.predict
  inputs: null
  count: 60
  batch_size: 64
