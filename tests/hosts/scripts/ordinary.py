"""A training script that has never heard of safetrain."""

import argparse
import hashlib
import pickle
import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout()), nn.Linear(16, 3)

    def forward(self, features):
        return self.head(self.body(features))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--policy", choices=("carry on", "exit", "assert"), default="carry on")
    parser.add_argument("--bad", action="store_true")
    parser.add_argument("--status", type=int, default=0)
    flags = parser.parse_args()
    torch.manual_seed(0)
    rows, model = torch.randn(64, 8), Net()
    if flags.bad:
        rows[35, 0] = torch.nan
    optimizer = torch.optim.AdamW([{"params": model.body.parameters()}, {"params": model.head.parameters()}])
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    for features, labels in DataLoader(TensorDataset(rows, rows[:, 1:4].argmax(1)), 16, num_workers=1):
        loss = F.cross_entropy(model(features=features), labels)
        if flags.policy == "exit" and not loss.isfinite():
            sys.exit(7)
        assert flags.policy != "assert" or loss.isfinite()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    state = torch.cat([each.flatten() for each in pickle.loads(pickle.dumps(model)).state_dict().values()])
    print(sys.argv, sys.path[0], __name__, bool(state.isfinite().all()), hashlib.sha1(state.numpy()).hexdigest())
    sys.exit(flags.status)


if __name__ == "__main__":
    main()
