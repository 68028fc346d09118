"""A run for tests to signal and kill: python -m tests.trainer.long_run FOLDER [FAULT STEP]"""

import os
import resource
import signal
import sys

from torch.utils.data import DataLoader

import safetrain
from tests.helpers import labelled_batches
from tests.trainer.test_trainer import trainer_for


class Fault(safetrain.Callback):
    def __init__(self, name, step):
        self.name, self.step = name, int(step)

    def on_step_end(self, trainer, row):
        if trainer.step != self.step:
            return
        if self.name == "full":  # No file may grow past this size, as on a full disk.
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))
        else:  # To the loader's worker too, as a terminal or a scheduler does.
            os.killpg(0, signal.Signals[self.name])


def train(folder, *fault):
    x, y = labelled_batches(1, size=320)[0]
    loader = DataLoader(list(zip(x, y, strict=True)), 8, shuffle=True, num_workers=int("SIG" in str(fault)))
    options = {"precision": "fp16", "max_steps": 60, "checkpoint_every": 2, "keep_checkpoints": 1, "seed": 0}
    trainer_for(output_dir=folder, callbacks=[Fault(*fault)] if fault else [], **options).fit(loader, resume=True)


if __name__ == "__main__":
    train(*sys.argv[1:])
