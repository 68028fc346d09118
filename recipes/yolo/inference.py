"""`mode=predict`: detect objects with a finished run."""

from __future__ import annotations

from pathlib import Path

import torch
from PIL import Image

from ..common import checks
from ..common.card import load_model
from ..common.guarded import GuardedInference
from ..common.pictures import to_picture
from ..common.predicting import Input, batches, fresh_folder, log, picture_name, read_inputs, write_table
from ..data import Source, read_image
from ..data.images import check_image
from ..data.scan import Scan
from .boxes import decode
from .drawing import draw
from .model import YoloDetector

LONGEST_SIDE = 768


def predict(
    *,
    run_dir: Path,
    data: Source,
    precision: str,
    device: torch.device,
    inputs: str | None,
    count: int,
    min_score: float,
    max_overlap: float,
    batch_size: int,
) -> None:
    checks.positive(count=count, batch_size=batch_size)
    checks.between(0, 1, min_score=min_score, max_overlap=max_overlap)
    model, card = load_model(run_dir, YoloDetector, device)
    infer = GuardedInference(precision, device, log.warning)
    source = read_inputs(inputs, data.detections, card, count)
    folder = fresh_folder(run_dir)
    rows = []
    done = 0
    for items, images in batches(source, batch_size):
        output = infer(model, images.to(device))
        for item, found in zip(items, decode(*output, min_score=min_score, max_overlap=max_overlap), strict=True):
            draw(backdrop(item), found, card.classes).save(folder / picture_name(done, Path(item.name).stem))
            done += 1
            for corners, score, label in zip(*(part.tolist() for part in found), strict=True):
                rows.append((item.name, card.classes[label], *(f"{value:.4f}" for value in (score, *corners))))

    write_table(folder / "detections.csv", ("image", "class", "score", "left", "top", "right", "bottom"), rows)
    log.info("Wrote detections.csv (%d in all) and a picture of each image (%d) to %s", len(rows), done, folder)


def backdrop(item: Input) -> Image.Image:
    """A file in its own shape and colours, and not the small square that the network saw."""
    if item.path is None:
        return to_picture(item.image, at_least=256)
    frame = check_image(item.path, Scan(skip_bad=False))
    longest = max(frame.width, frame.height)
    side = min(max(longest, 256), LONGEST_SIDE)
    width, height = (max(1, length * side // longest) for length in (frame.width, frame.height))
    return to_picture(read_image(item.path, side, 3)).resize((width, height))
