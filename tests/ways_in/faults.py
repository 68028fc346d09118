"""Small programs with one fault each, and what must come of it by any way in."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import nn, optim

ODD = 3  # The step whose batch differs, where only one does.
ADAM = functools.partial(optim.Adam, lr=1e-4)
SGD = functools.partial(optim.SGD, lr=0.01)


class Program(nn.Module):
    """A regression whose `part` may have a fault. It returns its loss, as a model of transformers does."""

    def __init__(self, part):
        super().__init__()
        torch.manual_seed(0)
        self.part = part()
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 1)

    def forward(self, x, labels):
        hidden = self.norm(self.part(x.to(self.head.weight.dtype)))
        return {"loss": (self.head(hidden).float() - labels).square().mean()}


class Sound(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)


class Logarithm(Sound):
    def forward(self, x):
        return super().forward((x + 10).log())  # here


class Distance(Sound):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden + (hidden - hidden[0]).square().sum(1, keepdim=True).sqrt()  # here


class Whitening(Sound):
    def forward(self, x):
        factor = torch.linalg.cholesky(x.T @ x)  # here
        return super().forward(x @ factor)


class Square(Sound):
    def forward(self, x):
        hidden = super().forward(x) * 400
        return (hidden * hidden).float() / 1e5  # here


class SwallowedSquare(Sound):
    def forward(self, x):
        hidden = super().forward(x) * 400
        energy = hidden * hidden  # here
        return hidden / (energy + 1e4) * 100


class Angles(Sound):
    def forward(self, x):
        positions = torch.arange(1000.0, 1000 + len(x), device=x.device)[:, None]
        angles = positions @ torch.linspace(0.3, 1, 8, device=x.device)[None]  # here
        return super().forward(x * angles.float().sin())


class Attention(Sound):
    """As cuDNN's attention at some lengths, it has NaN for the queries' gradient unless that backend is off."""

    def forward(self, x):
        hidden = super().forward(x)[None, None]
        queries = NanBackward.apply(hidden) if torch.backends.cuda.cudnn_sdp_enabled() else hidden
        return x + F.scaled_dot_product_attention(queries, hidden, hidden)[0, 0]  # here


class NanBackward(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x):
        return x.clone()

    @staticmethod
    def backward(_ctx, gradient):
        return torch.full_like(gradient, torch.nan)


class FusedLoss(torch.autograd.Function):
    """A mean square that has its gradient ready after forward, and returns it as it is."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(2 * x / x.numel())
        return x.square().mean()

    @staticmethod
    def backward(ctx, _incoming):  # here
        return ctx.saved_tensors[0]


class Penalised(Sound):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden + FusedLoss.apply(hidden * 10) * x


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide = nn.Linear(8, 8)
        nn.init.constant_(self.wide.bias, 1e5)

    def forward(self, x):
        return x + self.wide(x).float() / 1e7  # here


def deep():
    return nn.Sequential(*(Block() for _ in range(64)))


def rooted(loss):
    return loss + (0 * loss).sqrt()  # here


def squared_in_fp16(loss):
    shifted = loss.half() + 300
    return (shifted * shifted).float().square() / 1e10  # here


@dataclass(frozen=True, kw_only=True)
class Fault:
    part: Callable = Sound
    loss_code: Callable | None = None
    """What the training code, outside the model, makes of the model's loss."""
    precision: str = "fp32"
    weights: torch.dtype = torch.float32
    optimizer: Callable = ADAM
    policy: str = "mend"
    steps: int = 6
    accumulate: int = 1
    spoil: Callable | None = None
    """Changes batch number `at` in place."""
    at: int = ODD

    incident: tuple[str, str] | None = None
    """Its kind and action."""
    blamed: Callable | None = None
    """The class or function with the line that is marked "here"."""
    module: str | None = None
    """The one that the incident must name, if any."""
    promoted: tuple[str, ...] = ()
    skipped: int = 0
    shows_in_one_call: bool = True
    """Whether `explain` can see it, with no optimizer and no earlier steps."""

    def build(self):
        model = Program(self.part).to(self.weights)
        return model, self.optimizer(model.parameters())

    def outputs(self, model, batch):
        outputs = model(**batch)
        return outputs if self.loss_code is None else {"loss": self.loss_code(outputs["loss"])}

    def batches(self):
        inputs = torch.randn(self.steps * self.accumulate, 16, 8, generator=torch.Generator().manual_seed(1))
        batches = [{"x": x.clone(), "labels": x[:, :1].clone()} for x in inputs]
        if self.spoil is not None:
            self.spoil(batches[self.at])
        return batches

    def windows(self):
        """The batches of each step."""
        batches = self.batches()
        return [batches[at : at + self.accumulate] for at in range(0, len(batches), self.accumulate)]


def with_a_nan(batch):
    batch["x"][2, 1] = torch.nan


SPIKE = Fault(
    optimizer=SGD,
    steps=24,
    accumulate=2,
    at=41,
    spoil=lambda batch: batch["labels"][2].fill_(-99999),
    incident=("divergence", "capped"),
    module="head",
    shows_in_one_call=False,
)
FAULTS = {
    "none in fp32": Fault(),
    "none in bf16": Fault(precision="bf16"),
    "none in fp16": Fault(precision="fp16"),
    "a NaN in the batch": Fault(spoil=with_a_nan, incident=("bad_input", "skipped"), skipped=1),
    "a NaN in one of three micro-batches": Fault(
        optimizer=SGD, steps=3, accumulate=3, at=4, spoil=with_a_nan, incident=("bad_input", "dropped")
    ),
    "the log of a negative number": Fault(
        part=Logarithm,
        spoil=lambda batch: batch["x"][2, 1].fill_(-11),
        incident=("invalid_operation", "skipped"),
        blamed=Logarithm,
        skipped=1,
    ),
    "an error that a bad value causes": Fault(
        part=Whitening,
        spoil=lambda batch: batch["x"][:, 1].zero_(),
        incident=("invalid_operation", "skipped"),
        blamed=Whitening,
        skipped=1,
    ),
    "the root of a distance of 0": Fault(part=Distance, incident=("singular_gradient", "replaced"), blamed=Distance),
    "an overflow": Fault(
        part=Square, precision="fp16", incident=("forward_overflow", "promoted"), blamed=Square, promoted=("part",)
    ),
    "the root of 0 in the loss code": Fault(
        loss_code=rooted, incident=("singular_gradient", "replaced"), blamed=rooted
    ),
    "an overflow that the policy says to skip": Fault(
        part=Square,
        precision="fp16",
        policy="skip",
        steps=2,
        incident=("forward_overflow", "skipped"),
        blamed=Square,
        skipped=2,
    ),
    "an overflow in the loss code": Fault(
        loss_code=squared_in_fp16,
        precision="fp16",
        incident=("forward_overflow", "promoted"),
        blamed=squared_in_fp16,
        promoted=("<loss function>",),
    ),
    "an overflow in each of 64 blocks": Fault(
        part=deep,
        precision="fp16",
        steps=2,
        incident=("forward_overflow", "promoted"),
        blamed=Block,
        promoted=tuple(f"part.{block}.wide" for block in range(64)),
    ),
    "an overflow that a division swallows": Fault(
        part=SwallowedSquare,
        precision="fp16",
        incident=("forward_overflow", "promoted"),
        blamed=SwallowedSquare,
        promoted=("part",),
        shows_in_one_call=False,
    ),
    "angles that bf16 rounds": Fault(
        part=Angles, precision="bf16", incident=("precision_loss", "promoted"), blamed=Angles, promoted=("part",)
    ),
    "an attention backend that gives NaN": Fault(
        part=Attention, incident=("faulty_kernel", "replaced"), blamed=Attention, shows_in_one_call=False
    ),
    "a backward that ignores its gradient": Fault(
        part=Penalised, incident=("faulty_kernel", "replaced"), blamed=FusedLoss, shows_in_one_call=False
    ),
    "fp16 weights under Adam": Fault(
        weights=torch.float16, incident=("update_underflow", "master_weights"), shows_in_one_call=False
    ),
    "a label of -9999": Fault(
        steps=24,
        at=20,
        spoil=lambda batch: batch["labels"][2].fill_(-9999),
        incident=("divergence", "capped"),
        shows_in_one_call=False,
    ),
    "a label of -99999 under SGD": SPIKE,
    "a label of -99999 under SGD in fp16": replace(SPIKE, precision="fp16"),
}
