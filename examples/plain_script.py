"""A usual mixed-precision script, with no safetrain in it. Its hand-written norm overflows in fp16 on raw inputs."""

import torch
import torch.nn.functional as F
from torch import nn


class RMSNorm(nn.Module):
    def forward(self, x):
        return x / (x * x).mean(-1, keepdim=True).sqrt()


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = nn.Sequential(nn.Linear(8, 32), RMSNorm(), nn.Linear(32, 3)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scaler = torch.amp.GradScaler(device)

for _ in range(100):
    inputs = 500 * torch.randn(256, 8).to(device)
    with torch.autocast(device, torch.float16):
        loss = F.cross_entropy(model(inputs), inputs[:, :3].argmax(1))
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

print(f"last loss: {loss.item():.1f}")
