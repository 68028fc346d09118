"""`mode=predict`: classify images with a finished run."""

from __future__ import annotations

from pathlib import Path

import torch

from ..common import checks
from ..common.card import load_model
from ..common.guarded import GuardedInference
from ..common.pictures import grid, labelled
from ..common.predicting import batches, fresh_folder, log, read_inputs, write_table
from ..data import Source
from .model import ResNet

SHOWN = 60


def predict(
    *,
    run_dir: Path,
    data: Source,
    precision: str,
    device: torch.device,
    inputs: str | None,
    count: int,
    batch_size: int,
) -> None:
    checks.positive(count=count, batch_size=batch_size)
    model, card = load_model(run_dir, ResNet, device)
    infer = GuardedInference(precision, device, log.warning)
    rows = []
    tiles = []
    for items, images in batches(read_inputs(inputs, data.images, card, count), batch_size):
        logits = infer(model, images.to(device))
        probabilities, labels = logits.float().softmax(1).max(1)
        for item, label, probability in zip(items, labels.tolist(), probabilities.tolist(), strict=True):
            rows.append((item.name, card.classes[label], f"{probability:.4f}"))
            if len(rows) <= SHOWN:
                tiles.append(labelled(item.image, card.classes[label]))

    folder = fresh_folder(run_dir)
    write_table(folder / "predictions.csv", ("image", "class", "probability"), rows)
    grid(tiles).save(folder / "grid.png")
    if len(rows) == 1:
        log.info("%s: %s, with probability %s", *rows[0])
    log.info("Wrote predictions.csv (%d in all) and grid.png to %s", len(rows), folder)
