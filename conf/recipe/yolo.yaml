# @package _global_
# The YOLOv1 detector.
defaults:
  - override /data: digit_scenes

max_steps: 600
validate_every: 200
checkpoint_every: 200
channels_last: true

recipe:
  _target_: safetrain_recipes.yolo.build
  size: null  # images are stretched to size x size; null takes the data's own
  channels: null  # 1 or 3; null takes the data's own
  backbone: small  # or paper
  grid: 8  # S: cells along each side
  boxes: 2  # B: boxes per cell
  hidden: 0  # units of the paper's dense head; 0 uses a 1 x 1 convolution, which needs far less data
  dropout: 0.0
  jitter: 0.1  # each edge of an image moves by up to this fraction
  flip: false  # a mirrored digit is no digit; turn it on for photos
  exposure: 1.5  # exposure and saturation change by up to this factor
  batch_size: 32
  lr: 5.0e-3
  warmup_steps: 30
  decay_steps: 0  # the step by which lr has fallen to 1%; 0 keeps it constant
  weight_decay: 0.05
  max_grad_norm: 20.0
  ema_decay: 0.98  # 0 turns it off
  max_overlap: 0.45  # the IoU above which the worse of two boxes of one class is dropped
  workers: 0

predict:
  _target_: safetrain_recipes.yolo.predict
  inputs: null  # an image or a folder of them; null takes held-out images
  count: 12  # of held-out images
  min_score: 0.1
  max_overlap: ${recipe.max_overlap}
  batch_size: 16
