# @package _global_
# A Wasserstein GAN with a gradient penalty.
defaults:
  - override /data: digits

max_steps: 2400  # critic updates
validate_every: 400
checkpoint_every: 800

recipe:
  _target_: safetrain_recipes.wgan_gp.build
  size: null  # images are stretched to size x size; null takes the data's own
  channels: null  # 1 or 3; null takes the data's own
  latent: 32
  generator_width: 32  # channels of the largest feature map; they double at each halving, up to 8x
  critic_width: 16
  hidden: 128  # units of each network's dense layer
  batch_size: 64
  generator_lr: 1.0e-3
  critic_lr: 4.0e-3
  n_critic: 2  # critic updates for each generator update
  penalty_weight: 1.0
  ema_decay: 0.99  # of the generator that is evaluated and saved; 0 turns it off
  eval_samples: 2000  # generated images, and at most as many held-out ones
  workers: 0

predict:
  _target_: safetrain_recipes.wgan_gp.predict
  count: 60
  batch_size: 256
