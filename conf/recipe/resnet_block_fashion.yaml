# @package _global_
# The ResNet on Fashion-MNIST, sized for a CPU.
defaults:
  - resnet_block
  - override /data: fashion_mnist

max_steps: 6000
validate_every: 1000
checkpoint_every: 1000

recipe:
  widths: [24, 48, 96]
  stem_stride: 2
  block_after: 2
  jitter: 0.0
  flip: true
  lr: 1.0e-2
  warmup_steps: 100
  decay_steps: ${max_steps}
  ema_decay: 0.0
