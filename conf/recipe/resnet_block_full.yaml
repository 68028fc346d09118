# @package _global_
# ResNet-18 at 224 pixels, for a GPU and your own images.
defaults:
  - resnet_block

max_steps: 50000
validate_every: 1000
checkpoint_every: 1000

recipe:
  size: 224
  channels: 3
  widths: [64, 128, 256, 512]
  depth: 2
  stem_stride: 4
  block_after: 2
  block_hidden: 256
  jitter: 0.2
  flip: true
  batch_size: 128
  lr: 1.0e-3
  warmup_steps: 500
  decay_steps: ${max_steps}
  ema_decay: 0.999
  workers: 4
