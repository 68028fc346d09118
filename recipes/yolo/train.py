"""Training: the paper's loss on augmented images, judged by mAP on held-out ones."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from safetrain.optim import GuardedAdamW

from ..common import checks
from ..common.card import ModelCard
from ..common.pictures import grid as picture_grid
from ..common.pictures import to_picture
from ..common.training import RecipeTrainer, hazard_is_due, schedule
from ..data import Boxed, Loader, Source
from .augment import augment
from .boxes import decode, encode
from .drawing import draw
from .loss import yolo_loss
from .metric import map50, match
from .model import BACKBONES, YoloDetector

SHOWN = 12
SHOWN_SCORE = 0.1
RANKED_SCORE = 0.01  # Average precision ranks the detections itself, so it wants the unlikely ones too.


class Detector(RecipeTrainer):
    """Trains on target grids, and is evaluated on all true boxes, even those that no grid can hold."""

    def __init__(self, *args: Any, max_overlap: float, **options: Any) -> None:
        super().__init__(*args, **options)
        self.max_overlap = max_overlap

    def compute_loss(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        images, target = batch
        boxes, classes = model(images)
        return yolo_loss(boxes, classes, target)

    def evaluate(self, loader: Iterable[Any]) -> dict[str, float]:
        infer = self.guarded_inference()
        matches = []
        pictures = []
        for images, truths in loader:
            detections = decode(*infer(self.model, images), min_score=RANKED_SCORE, max_overlap=self.max_overlap)
            for image, found, truth in zip(images, detections, truths, strict=True):
                matches.append(match(found, truth))
                if len(matches) <= SHOWN:
                    pictures.append(draw(to_picture(image, at_least=192), found, self.card.classes, SHOWN_SCORE))
        if pictures:  # A rank's share may be empty.
            self.publish(picture_grid(pictures, columns=4))
        return {"map50": map50(self.from_all_ranks(matches))}


class HalfDetector(Detector):
    """The hazard: half weights, and a plain root of predicted sizes, which on every tenth step are negative."""

    def __init__(self, model: YoloDetector, *args: Any, **options: Any) -> None:
        # Adam's eps and second moment round to 0 in fp16, and small updates round away in bf16.
        dtype = torch.bfloat16 if options.get("precision") == "bf16" else torch.float16
        model.to(dtype).register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        super().__init__(model, *args, **options)

    def compute_loss(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        images, target = batch
        boxes, classes = model(images)
        if hazard_is_due(self.step):
            boxes = boxes * boxes.new_tensor([1, 1, -1, -1, 1])
        return yolo_loss(boxes, classes, target, root=torch.sqrt)


def with_boxes(samples: list[Boxed]) -> tuple[Tensor, list[Tensor]]:
    return torch.stack([image for image, _ in samples]), [boxes for _, boxes in samples]


def with_targets(samples: list[Boxed], grid: int) -> tuple[Tensor, Tensor]:
    images, boxes = with_boxes(samples)
    return images, torch.stack([encode(rows, grid) for rows in boxes])


def build(
    *,
    trainer_options: dict[str, Any],
    data: Source,
    hazard: bool,
    seed: int,
    size: int | None,
    channels: int | None,
    backbone: str,
    grid: int,
    boxes: int,
    hidden: int,
    dropout: float,
    jitter: float,
    flip: bool,
    exposure: float,
    batch_size: int,
    lr: float,
    warmup_steps: int,
    decay_steps: int,
    weight_decay: float,
    max_grad_norm: float,
    ema_decay: float,
    max_overlap: float,
    workers: int,
) -> tuple[Detector, Loader, Loader]:
    """The trainer and its loaders. conf/recipe/yolo.yaml explains the options."""
    checks.one_of(BACKBONES, backbone=backbone)
    checks.positive(grid=grid, boxes=boxes, lr=lr)
    checks.not_negative(hidden=hidden, weight_decay=weight_decay)
    checks.fraction(dropout=dropout, ema_decay=ema_decay)
    checks.between(0, 0.4, jitter=jitter)
    checks.between(1, 4, exposure=exposure)
    checks.between(0, 1, max_overlap=max_overlap)

    splits = data.detections(size, channels)
    checks.between(1, splits.size, grid=grid)
    train = Loader(
        splits.train,
        batch_size,
        shuffle=True,
        seed=seed,
        transform=partial(augment, jitter=jitter, flip=flip, exposure=exposure),
        collate=partial(with_targets, grid=grid),
        workers=workers,
        drop_last=True,
    )
    val = Loader(splits.val, batch_size, shuffle=False, collate=with_boxes, workers=workers)

    architecture: dict[str, Any] = {
        "size": splits.size,
        "channels": splits.channels,
        "classes": len(splits.classes),
        "backbone": backbone,
        "grid": grid,
        "boxes": boxes,
        "hidden": hidden,
        "dropout": dropout,
    }
    model = YoloDetector(**architecture)
    checks.batch_norm_has_values(min(batch_size, len(splits.train)), splits.size, model.stride)
    optimizer = (torch.optim.AdamW if hazard else GuardedAdamW)(model.parameters(), lr=lr, weight_decay=weight_decay)

    trainer = (HalfDetector if hazard else Detector)(
        model,
        optimizer,
        max_overlap=max_overlap,
        card=ModelCard(splits.classes, splits.size, splits.channels, architecture),
        scheduler=schedule(optimizer, warmup_steps, decay_steps),
        max_grad_norm=max_grad_norm,
        ema_decay=ema_decay or None,
        **{"best": "max:map50"} | trainer_options,
    )
    return trainer, train, val
