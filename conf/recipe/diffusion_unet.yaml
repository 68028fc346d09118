# @package _global_
# A class-conditioned diffusion UNet.
defaults:
  - override /data: digits

max_steps: 600
validate_every: 200
checkpoint_every: 200
channels_last: true

recipe:
  _target_: safetrain_recipes.diffusion_unet.build
  size: null  # images are stretched to size x size; null takes the data's own
  channels: null  # 1 or 3; null takes the data's own
  widths: [16, 32]  # channels of each level, which is half the size of the one before
  depth: 1  # residual blocks per level and direction
  attention_levels: 1  # how many of the deepest levels have self-attention
  dropout: 0.0
  predicts: velocity  # or noise
  label_dropout: 0.1  # share of images trained without their class, for guidance
  batch_size: 32
  accumulate: 2  # batches per update
  lr: 5.0e-3
  warmup_steps: 30
  decay_steps: 0  # the step by which lr has fallen to 1%; 0 keeps it constant
  weight_decay: 0.01
  max_grad_norm: 1.0
  ema_decay: 0.98  # 0 turns it off
  sampler: ddim  # or ddpm
  sampler_steps: 10  # up to 1000
  guidance: 1.2  # 1 is none; more gives clearer and less varied samples
  limit: clip  # or threshold, or none
  eval_samples: 500  # generated images, and at most as many held-out ones
  workers: 0

predict:
  _target_: safetrain_recipes.diffusion_unet.predict
  count: 60
  classes: null  # names to take in turn; null takes all
  sampler: ${recipe.sampler}
  sampler_steps: ${recipe.sampler_steps}
  guidance: ${recipe.guidance}
  limit: ${recipe.limit}
  batch_size: 128
