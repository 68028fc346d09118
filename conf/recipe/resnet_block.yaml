# @package _global_
# A ResNet classifier with a custom block that uses per-channel statistics.
defaults:
  - override /data: digits

max_steps: 600
validate_every: 100
checkpoint_every: 300
channels_last: true

recipe:
  _target_: safetrain_recipes.resnet_block.build
  size: null  # images are stretched to size x size; null takes the data's own
  channels: null  # 1 or 3; null takes the data's own
  widths: [16, 32]  # channels of each stage, which is half the size of the one before
  depth: 1  # residual blocks per stage
  stem_stride: 1  # 1, 2 or 4; larger images want more
  block_after: 1  # the stage that the custom blocks follow, counted from 1
  blocks: 1  # how many are stacked
  block_hidden: 32  # units of their linear layers
  jitter: 0.1  # each edge of an image moves by up to this fraction
  flip: false  # a mirrored digit is no digit; turn it on for photos
  batch_size: 64
  lr: 5.0e-3
  warmup_steps: 30
  decay_steps: 0  # the step by which lr has fallen to 1%; 0 keeps it constant
  weight_decay: 0.05
  label_smoothing: 0.1
  ema_decay: 0.98  # 0 turns it off
  workers: 0

predict:
  _target_: safetrain_recipes.resnet_block.predict
  inputs: null  # an image or a folder of them; null takes held-out images
  count: 60  # of held-out images
  batch_size: 64
