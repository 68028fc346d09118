# @package _global_
# The paper's YOLOv1: 24 convolutions at 448 pixels, S=7, B=2. For a GPU; C=20 comes with Pascal VOC.
defaults:
  - yolo

max_steps: 40000
validate_every: 2000
checkpoint_every: 2000

recipe:
  size: 448
  channels: 3
  backbone: paper
  grid: 7
  hidden: 4096
  dropout: 0.5
  jitter: 0.2
  flip: true
  batch_size: 64
  lr: 1.0e-4
  warmup_steps: 1000
  decay_steps: ${max_steps}
  ema_decay: 0.999
  workers: 4
