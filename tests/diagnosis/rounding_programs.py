"""Small programs that half precision makes silently wrong. With `fixed`, each follows the advice that it is given.

The line to blame ends in `# here`.
"""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn


def fp32(tensor):
    return torch.autocast(tensor.device.type, enabled=False)


def mlp(inputs, outputs, width=16):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, outputs))


class Program(nn.Module):
    """`forward` gives the loss of a batch."""

    steps = 4
    precisions = ("bf16", "fp16")
    promoted = ("<model>",)
    stored = None
    """The tensor to name, if storage is at fault."""

    def __init__(self, half, fixed=False):
        super().__init__()
        self.half_dtype, self.fixed = half, fixed
        self.further = 1 if half == torch.bfloat16 else 8  # fp16 has three more bits.
        self.build()


class Sinusoids(nn.Module):
    def forward(self, steps):
        angles = steps.float()[:, None] * 1000 ** -torch.linspace(0, 1, 8, device=steps.device)
        return torch.cat([angles.sin(), angles.cos()], 1)


class Timesteps(Program):
    def build(self):
        self.waves, self.net = Sinusoids(), mlp(16, 1)

    def batch(self):
        return torch.randint(1000 * self.further, (32,))

    def forward(self, steps):
        given = steps if self.fixed else steps.to(self.half_dtype)  # here
        return F.mse_loss(self.net(self.waves(given))[:, 0], (steps % 6 < 3).float())


class ClassLabels(Program):
    precisions = ("bf16",)
    promoted = ("<model>",)

    def build(self):
        self.net = mlp(8, 600)

    def batch(self):
        return torch.randn(16, 8), torch.randint(600, (16,))

    def forward(self, batch):
        x, labels = batch if self.fixed else [each.to(self.half_dtype) for each in batch]  # here
        return F.cross_entropy(self.net(x), labels.long().clamp(max=599))


class Years(Program):
    def build(self):
        self.net = mlp(4, 1)

    def batch(self):
        x = torch.randn(32, 4)
        return x, (2000 * self.further + 5 * x[:, 0]).round()

    def forward(self, batch):
        guess = self.net(batch[0])[:, 0]
        years = batch[1] if self.fixed else batch[1].type_as(guess)  # here
        return F.mse_loss(guess, (years - 2000 * self.further) / 5)


class Rotary(nn.Module):
    def __init__(self, fixed):
        super().__init__()
        self.fixed = fixed
        self.register_buffer("rates", 100 ** -torch.linspace(0, 1, 8)[None])

    def forward(self, positions):
        with torch.autocast(
            positions.device.type,
            enabled=not self.fixed and torch.is_autocast_enabled(positions.device.type),
            dtype=torch.get_autocast_dtype(positions.device.type),
        ):
            angles = positions.float()[:, None] @ self.rates  # here
        return torch.cat([angles.sin(), angles.cos()], 1)


class AutocastPositions(Program):
    """Nobody wrote a cast: autocast makes one for the product."""

    promoted, blamed = ("rotary",), Rotary

    def build(self):
        self.rotary, self.net = Rotary(self.fixed), mlp(16, 1)

    def batch(self):
        return torch.arange(32) + 1000 * self.further + torch.randint(100, ())

    def forward(self, positions):
        return F.mse_loss(self.net(self.rotary(positions))[:, 0], (positions % 6 < 3).float())


class CountedInHalf(Program):
    def build(self):
        self.net = mlp(16, 1)
        self.waves = Sinusoids()

    def batch(self):
        return torch.randn(48)

    def forward(self, target):
        start, dtype = 700 * self.further, torch.float32 if self.fixed else self.half_dtype
        positions = torch.arange(start, start + 48, dtype=dtype, device=target.device)  # here
        return F.mse_loss(self.net(self.waves(positions))[:, 0], target)


class OffsetPositions(Program):
    def build(self):
        self.net, self.waves = mlp(16, 1), Sinusoids()

    def batch(self):
        return torch.randn(48)

    def forward(self, target):
        within = torch.arange(48, device=target.device).to(torch.float32 if self.fixed else self.half_dtype)
        positions = within + 1024 * self.further  # here
        return F.mse_loss(self.net(self.waves(positions))[:, 0], target)


class FourierFeatures(Program):
    def build(self):
        self.net = mlp(12, 1)

    def batch(self):
        return torch.rand(64, 1)

    def forward(self, x):
        bands = math.pi * self.further * 2.0 ** torch.arange(3, 9, device=x.device)
        place = x if self.fixed else x.to(self.half_dtype)  # here
        angles = place * bands
        return F.mse_loss(self.net(torch.cat([angles.sin(), angles.cos()], 1)), (400 * x).sin())


class LearnedPhases(Program):
    promoted = ("phases",)

    def build(self):
        self.phases, self.net = nn.Linear(2, 16), mlp(16, 1)
        nn.init.normal_(self.phases.weight, std=100.0 * self.further)

    def batch(self):
        return torch.rand(32, 2)

    def forward(self, x):
        if self.fixed:
            with fp32(x):
                return F.mse_loss(self.net(self.phases(x).sin()), x[:, :1])
        return F.mse_loss(self.net(self.phases(x).sin()), x[:, :1])  # here


class Variance(nn.Module):
    def __init__(self, half, fixed):
        super().__init__()
        self.half_dtype, self.fixed = half, fixed

    def forward(self, x):
        ones = x.new_full((x.shape[1], 1), 1 / x.shape[1])
        if self.fixed:
            with fp32(x):
                return (x * x) @ ones - (x @ ones) ** 2
        return (x * x) @ ones - (x @ ones) * (x @ ones)  # here


class VarianceFromMoments(Program):
    promoted, blamed = ("variance",), Variance

    def build(self):
        self.variance, self.net = Variance(self.half_dtype, self.fixed), mlp(1, 1)

    def batch(self):
        spread = torch.rand(32, 1)
        return 20 * math.sqrt(self.further) + spread * torch.randn(32, 16), spread

    def forward(self, batch):
        return F.mse_loss(self.net(self.variance(batch[0])), batch[1])


class Distances(Program):
    def build(self):
        self.centres = nn.Parameter(10 * math.sqrt(self.further) + torch.randn(8, 8))

    def batch(self):
        return 10 * math.sqrt(self.further) + torch.randn(32, 8)

    def forward(self, x):
        lengths = x.square().sum(1, keepdim=True) + self.centres.square().sum(1)
        if self.fixed:
            with fp32(x):
                return -(2 * x @ self.centres.T - lengths).logsumexp(1).mean()
        return -(2 * x @ self.centres.T - lengths).logsumexp(1).mean()  # here


class BoxSizes(Program):
    def build(self):
        self.net = mlp(4, 2)

    def batch(self):
        corner = 300 * self.further + 600 * self.further * torch.rand(32, 2)
        size = 8 + 8 * torch.rand(32, 2)
        return torch.cat([size - 12, torch.randn(32, 2)], 1) / 3, torch.cat([corner, corner + size], 1)

    def forward(self, batch):
        guess = self.net(batch[0])
        boxes = batch[1] if self.fixed else batch[1].to(guess.dtype)  # here
        size = boxes[:, 2:] - boxes[:, :2]
        return F.mse_loss(guess, (size / 12).log())


class PredictedBoxes(Program):
    def build(self):
        self.net = mlp(4, 4)

    def batch(self):
        corner = 300 * self.further + 600 * self.further * torch.rand(32, 2)
        return torch.randn(32, 4), torch.cat([corner, corner + 10], 1)

    def forward(self, batch):
        shift = self.net(batch[0])
        boxes = batch[1] + shift.float() if self.fixed else batch[1].type_as(shift) + shift  # here
        size = boxes[:, 2:] - boxes[:, :2]
        return (size - 10 - batch[0][:, :2]).square().mean()


class NearlyOne(Program):
    def build(self):
        self.net = mlp(4, 1)
        nn.init.constant_(self.net[2].bias, 5.5 + math.log(self.further))

    def batch(self):
        return torch.randn(32, 4)

    def forward(self, x):
        logits = self.net(x)
        keep = (logits.float() if self.fixed else logits).sigmoid()  # here
        rest = 1 - keep
        return F.mse_loss(250 * self.further * rest, x[:, :1].sigmoid())


class FiniteDifferences(Program):
    promoted = ("<model>", "net", "net.0", "net.1", "net.2")

    def build(self):
        self.net = mlp(2, 1)

    def batch(self):
        return torch.randn(32, 2)

    def forward(self, x):
        step = 3e-3 / self.further
        if self.fixed:
            with fp32(x):
                return ((self.net(x + step) - self.net(x - step)) / (2 * step) - 1).square().mean()
        return ((self.net(x + step) - self.net(x - step)) / (2 * step) - x[:, :1]).square().mean()  # here


class PricePlusChange(Program):
    def build(self):
        self.net = mlp(4, 1)

    def batch(self):
        return self.further * (20 + 200 * torch.rand(64, 1)), torch.randn(64, 4)

    def forward(self, batch):
        change = 0.1 * self.net(batch[1])
        price = batch[0] + change.float() if self.fixed else batch[0].type_as(change) + change  # here
        return F.mse_loss(price.float(), batch[0] + 0.1 * batch[1][:, :1])


class Survival(Program):
    def build(self):
        self.net = mlp(4, 1)
        nn.init.constant_(self.net[2].bias, -6.5 - math.log(self.further))

    def batch(self):
        return torch.randn(4, 200 * self.further, 4)

    def forward(self, x):
        hazard = self.net(x)[..., 0].sigmoid()
        kept = 1 - (hazard.float() if self.fixed else hazard)  # here
        return (kept.cumprod(1)[:, -1] - 0.5).square().mean()


class Alibi(Program):
    def build(self):
        self.qkv = nn.Linear(8, 24)

    def batch(self):
        return torch.randn(2, 48, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        bias = 0.7 * (torch.arange(48, device=x.device) + 1000 * self.further)
        scores = q @ k.mT + (bias if self.fixed else bias.type_as(q))  # here
        hidden = torch.ones(48, 48, dtype=torch.bool, device=x.device).triu(1)
        return F.mse_loss(scores.masked_fill(hidden, -torch.inf).softmax(-1) @ v, x.roll(1, 1))


class YoungAttention(Program):
    """Its attention is still even, so ruined positions change its gradient by only a few percent."""

    def build(self):
        self.qkv = nn.Linear(8, 24)

    def batch(self):
        return torch.randn(1, 1, 96, 8)

    def forward(self, x):
        q, k, v = self.qkv(x).chunk(3, -1)
        place = 12 * self.further * torch.arange(96, device=x.device) + 1
        place = place.float() if self.fixed else place.type_as(q)  # here
        angles = (place[:, None] * 1000 ** -torch.linspace(0, 1, 4, device=x.device)).repeat(1, 2)
        q, k = (z * angles.cos() + torch.cat([-z[..., 4:], z[..., :4]], -1) * angles.sin() for z in (q, k))
        return F.mse_loss((q @ k.mT / 3).softmax(-1) @ v, x)


class OffsetBeforeANorm(Program):
    promoted = ("first",)

    def build(self):
        self.first, self.norm, self.last = nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 1)

    def batch(self):
        x = torch.randn(32, 4)
        return x + torch.tensor([400.0 * self.further, 0, 0, 0]), x[:, 1:2]

    def forward(self, batch):
        x = batch[0] - batch[0].mean(0) if self.fixed else batch[0]
        hidden = self.first(x)  # here
        return F.mse_loss(self.last(self.norm(hidden)), batch[1])


class RunningSum(Program):
    def build(self):
        self.frame, self.last = nn.Linear(4, 4), nn.Linear(4, 1)

    def batch(self):
        return torch.randn(4, 4)

    def forward(self, x):
        frame = self.frame(x).sigmoid()
        # It starts high, to stand for a longer loop.
        total = torch.full_like(frame, 200 * self.further, dtype=torch.float32 if self.fixed else frame.dtype)
        for _ in range(40):
            total = total + frame  # here
        return F.mse_loss(self.last(total.float().div(20).sub(10 * self.further)), x[:, :1])


class SegmentSums(Program):
    def build(self):
        self.node, self.last = nn.Linear(4, 4), nn.Linear(4, 1)

    def batch(self):
        nodes = 2000 * self.further
        return torch.randn(nodes, 4), torch.randint(2, (nodes,))

    def forward(self, batch):
        nodes = self.node(batch[0]).sigmoid()
        nodes = nodes.float() if self.fixed else nodes
        sums = nodes.new_zeros(2, 4).index_put((batch[1],), nodes, accumulate=True)  # here
        return (self.last(sums / (500 * self.further)) - 2).square().mean()


class SamplingGrid(Program):
    def build(self):
        self.texture = nn.Parameter(torch.randn(1, 2, 2, 1024 * self.further))

    def batch(self):
        return torch.rand(1, 1, 256, 2) * 2 - 1

    def forward(self, grid):
        grid = grid if self.fixed else grid.to(self.half_dtype)  # here
        return F.grid_sample(self.texture, grid.float(), align_corners=False).square().mean()


class StoredSchedule(Program):
    stored = "kept"

    def build(self):
        self.net = mlp(4, 4)
        self.to(self.half_dtype) if self.fixed else None
        self.register_buffer("kept", torch.linspace(0.9975, 0.95, 50) ** (1 / self.further))
        self.float() if self.fixed else self.to(self.half_dtype).net.float()

    def batch(self):
        return torch.randn(32, 4), torch.randint(10, (32, 1))

    def forward(self, batch):
        kept = self.kept[batch[1]]
        weight = 0.01 / self.further / (1 - kept)  # here
        return (weight * (self.net(batch[0]) - batch[0]).square()).mean()


class StoredRates(Program):
    stored = "rates"

    def build(self):
        self.net = mlp(8, 1)
        self.register_buffer("rates", (30 ** -torch.rand(8)).to(torch.float32 if self.fixed else self.half_dtype))

    def batch(self):
        return torch.randint(4000 * self.further, (32, 1))

    def forward(self, positions):
        angles = positions.float() * self.rates  # here
        return F.mse_loss(self.net(angles.sin()), (positions % 2).float())


class LoadedInHalf(Program):
    stored = ""
    steps = 21  # On some first batches it does too little harm, and the budget then puts its retry off to update 20.

    def build(self):
        self.net = mlp(2, 2)

    def batch(self):
        corner, size = 600 * self.further * (1 + torch.rand(32, 2)), 8 + 8 * torch.rand(32, 2)
        return size / 12, torch.cat([corner, corner + size], 1).to(torch.float32 if self.fixed else self.half_dtype)

    def forward(self, batch):
        size = batch[1][:, 2:] - batch[1][:, :2]  # here
        return F.mse_loss(self.net(batch[0] - 1), size / 4 - 3)


class Teacher(Program):
    stored = "teacher.weight"

    def build(self):
        self.student = nn.Linear(8, 8)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.teacher.to(torch.float32 if self.fixed else self.half_dtype)

    def batch(self):
        return torch.randn(16, 8)

    @torch.no_grad()
    def follow(self, slow, fast):
        torch._foreach_lerp_(slow, [each.to(slow[0].dtype) for each in fast], 2e-3 / self.further)  # here

    def forward(self, x):
        self.follow(list(self.teacher.parameters()), list(self.student.parameters()))
        return F.mse_loss(self.student(x), self.teacher(x) + x)


class TeacherByData(Teacher):
    def follow(self, slow, fast):
        rate = 2e-3 / self.further
        for old, new in zip(slow, fast, strict=True):
            old.data = (old.data * (1 - rate) + new.data * rate).to(old.dtype)  # here


class Centre(Program):
    stored = "centre"

    def build(self):
        self.net = mlp(4, 8)
        self.register_buffer("centre", torch.zeros(8, dtype=torch.float32 if self.fixed else self.half_dtype))

    def batch(self):
        return torch.randn(16, 4)

    def forward(self, x):
        found, rate = self.net(x), 1e-3 / self.further
        self.centre = (1 - rate) * self.centre + rate * found.detach().mean(0)  # here
        return (found - self.centre - 1).square().mean()


class Counter(Program):
    stored = "seen"

    def build(self):
        self.net = mlp(4, 1)
        dtype = torch.float32 if self.fixed else self.half_dtype
        self.register_buffer("seen", torch.tensor(512.0 * self.further, dtype=dtype))

    def batch(self):
        return torch.randn(16, 4)

    def forward(self, x):
        self.seen += 1  # here
        return self.net(x).square().mean()


class SlowStatistics(Program):
    stored = "norm.running_var"

    def build(self):
        self.first = nn.Linear(4, 8)
        self.norm = nn.BatchNorm1d(8, momentum=3e-3 / self.further, affine=False)
        self.norm.to(torch.float32 if self.fixed else self.half_dtype)

    def batch(self):
        return torch.randn(16, 4)

    def forward(self, x):
        return self.norm(self.first(x)).relu().mean()  # here


class MergedAdapter(Program):
    stored = "base.weight"

    def build(self):
        self.base, self.adapter = nn.Linear(16, 16).requires_grad_(False).to(self.half_dtype), nn.Linear(16, 16)

    def batch(self):
        return torch.randn(16, 16)

    def forward(self, x):
        merged = self.base.weight.clone() if self.fixed else self.base.weight
        change = self.adapter.weight.detach().to(merged.dtype)
        merged += change
        merged -= change  # here
        return (self.base(x) + self.adapter(x)).square().mean()


class Forecast(Program):
    def build(self):
        self.net = mlp(4, 2)

    def batch(self):
        x = torch.randn(512, 4)
        level = self.further * (20_000 + 5000 * torch.rand(512, 1))
        return x, level, level + 40 * x[:, :2]

    def forward(self, batch):
        shape = self.net(batch[0])
        forecast = 40 * shape.float() + batch[1]
        forecast = forecast if self.fixed else forecast.to(shape.dtype)  # here
        return F.l1_loss(forecast.float(), batch[2]) / 40


class RepeatedLookups(Program):
    """Forward is exact, and backward sums in half precision."""

    def build(self):
        self.net = mlp(4, 1)

    def batch(self):
        return torch.randint(4, (20_000,))

    def forward(self, rows):
        scores = self.net(torch.eye(4, device=rows.device))[:, 0]
        scores = scores.float() if self.fixed else scores
        chosen = scores.index_select(0, rows)  # here
        return (chosen.float() - 1).square().mean()


class TightClip(Program):
    def build(self):
        self.net = nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 64))

    def batch(self):
        return torch.randint(4, (512,)), torch.randint(64, (512, 1))

    def forward(self, batch):
        logits = self.net(batch[0])
        old = logits.detach().float().log_softmax(-1).gather(1, batch[1])
        with fp32(logits):
            new = (logits.float() if self.fixed else logits).log_softmax(-1).gather(1, batch[1])  # here
        return -((new - old).exp().clamp(1 - 3e-4, 1 + 3e-4) * (batch[1] % 2 - 0.5)).mean()


UNLISTED = [Forecast, RepeatedLookups, TightClip]
"""No probe knows what goes wrong in these."""
WIDENED = [Centre, Counter, SlowStatistics, Teacher, TeacherByData, MergedAdapter]
MENDED = [
    Timesteps,
    ClassLabels,
    Years,
    AutocastPositions,
    CountedInHalf,
    OffsetPositions,
    FourierFeatures,
    LearnedPhases,
    VarianceFromMoments,
    Distances,
    BoxSizes,
    PredictedBoxes,
    NearlyOne,
    FiniteDifferences,
    PricePlusChange,
    Survival,
    Alibi,
    YoungAttention,
    OffsetBeforeANorm,
    RunningSum,
    SegmentSums,
    SamplingGrid,
]
STORED = [StoredSchedule, StoredRates, LoadedInHalf, *WIDENED]
