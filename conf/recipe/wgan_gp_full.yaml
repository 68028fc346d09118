# @package _global_
# WGAN-GP at 64 pixels with the paper's settings, for a GPU and your own images.
defaults:
  - wgan_gp

max_steps: 500000
validate_every: 5000
checkpoint_every: 5000

recipe:
  size: 64
  latent: 128
  generator_width: 64
  critic_width: 64
  hidden: 512
  generator_lr: 1.0e-4
  critic_lr: 1.0e-4
  n_critic: 5
  penalty_weight: 10.0
  ema_decay: 0.999
  workers: 4
