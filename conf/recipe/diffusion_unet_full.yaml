# @package _global_
# A four-level UNet at 64 pixels, for a GPU and your own images.
defaults:
  - diffusion_unet

max_steps: 200000
validate_every: 5000
checkpoint_every: 5000

recipe:
  size: 64
  widths: [128, 256, 256, 512]
  depth: 2
  attention_levels: 2
  dropout: 0.1
  accumulate: 4
  lr: 2.0e-4
  warmup_steps: 2000
  ema_decay: 0.9995
  sampler_steps: 50
  guidance: 2.0
  eval_samples: 1000
  workers: 4
