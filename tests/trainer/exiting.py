"""One of two ranks, which ends in the way that its argument names. It says whether its group was left open."""

import atexit
import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist


class LastObject:
    """Is deleted while Python shuts down, and takes its time, as a large model does."""

    is_open = None

    def look(self):
        self.is_open = dist.is_initialized()

    def __del__(self, sleep=time.sleep, write=os.write):
        sleep(0.2)
        write(1, f"open: {self.is_open}\n".encode())


def exit_before_gloo_has_freed_its_tensor():
    """What a busy machine does now and then, made certain by keeping the GIL."""
    time.sleep(0.5)  # A thread that still needs the GIL for an earlier collective would never get to this one.
    sys.setswitchinterval(100)
    values = np.ones(3)
    dist.all_reduce(torch.from_numpy(values), async_op=True)
    while (values != 2).any():
        pass


def fit(*, fails=False):
    class Regression(safetrain.Trainer):
        def compute_loss(self, model, batch):
            if fails:
                raise LookupError
            return model(batch).square().mean()

    model = torch.nn.Linear(2, 1)
    Regression(model, torch.optim.SGD(model.parameters(), 0.1), max_steps=2).fit([torch.ones(3, 2)] * 4)


def guarded_step():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    guard = safetrain.Guard(model, torch.optim.SGD(model.parameters(), 0.1))
    guard.step(lambda model, batch: model(batch).sum(), torch.ones(3, 2))


if __name__ == "__main__":
    way, last = sys.argv[1], LastObject()
    # Handlers run last to first, so safetrain's comes between these two.
    atexit.register(last.look)
    import safetrain.parallel.shutdown

    if not way.startswith("failed"):
        atexit.register(exit_before_gloo_has_freed_its_tensor)

    if way in ("plain", "guard", "own group"):
        dist.init_process_group("gloo")
    if way == "guard":
        guarded_step()
    elif way != "plain":
        fit()
    group = dist.group.WORLD  # As a model or a mesh would. It keeps the threads alive after the group is closed.
    if way == "failed script":
        raise LookupError("after the run")
    if way == "failed fit":
        try:
            fit(fails=True)
        except LookupError:
            sys.exit()
