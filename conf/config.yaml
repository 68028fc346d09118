# The keys that every recipe shares. A recipe adds `recipe` and `predict`, and chooses `data`.
defaults:
  - _self_
  - data: null

mode: train  # train, predict or benchmark
precision: fp16  # fp16, bf16, fp32 or auto
output_dir: null  # the run folder; a new one under runs/ by default
max_steps: null  # the recipe sets its own
max_epochs: null  # the run ends at the first limit that it reaches
accumulate: null  # batches per step; the recipe may set its own
validate_every: null  # steps between validations
checkpoint_every: null  # steps between checkpoints
keep_checkpoints: 3  # besides the best
best: null  # the validation result whose best checkpoint is kept, as in max:accuracy; the recipe may set its own
seed: 0  # of the weights, the data order and the noise
resume: false  # continue the run in output_dir, or a checkpoint given by its path, with the saved settings
init_from: null  # start from the weights of this run or checkpoint
hazard: false  # put the recipe's classic mistake back in, to see it explained
policy: mend  # at an incident: mend, skip or raise
save_incidents: 0  # occurrences of each fault to save for safetrain.reproduce
rollback: false  # go back to an earlier state after a divergence
trackers: []  # such as [tensorboard]
compile: false  # train through torch.compile
channels_last: false  # lay out convolutions channels-last
fsdp: false  # under torchrun, shard the model among the processes
device: null  # a GPU if there is one
