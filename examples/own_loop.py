"""Guard a loop that has a bug: the root of a variance, which has no derivative on a blank image."""

import torch
import torch.nn.functional as F
from torch import nn

import safetrain


class Contrast(nn.Module):
    def forward(self, x):
        return x.var(dim=(2, 3)).sqrt()


torch.manual_seed(0)
model = nn.Sequential(nn.Conv2d(1, 16, 3, bias=False), Contrast(), nn.Linear(16, 1))
guard = safetrain.Guard(model, torch.optim.AdamW(model.parameters(), lr=1e-2), precision="fp16")

for step in range(30):
    contrast = 0.1 + torch.rand(32, 1)
    if step == 13:
        contrast[[4, 17]] = 0
    images = contrast[..., None, None] * torch.randn(32, 1, 8, 8)
    result = guard.step(lambda model, batch: F.mse_loss(model(batch[0]), batch[1]), (images, contrast))

print(f"{guard.steps} steps, {guard.skipped} skipped, last loss {result.loss:.4f}")
