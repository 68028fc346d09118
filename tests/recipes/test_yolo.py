import math

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn

from safetrain_recipes.yolo.augment import augment
from safetrain_recipes.yolo.boxes import Detections, decode, encode, suppress, to_corners
from safetrain_recipes.yolo.drawing import draw
from safetrain_recipes.yolo.loss import yolo_loss
from safetrain_recipes.yolo.metric import map50, match
from safetrain_recipes.yolo.model import YoloDetector

TRUTH = torch.tensor([[2, 0.30, 0.80, 0.16, 0.25], [0, 1.0, 0.10, 0.09, 0.04]])


def perfect_output(target, classes=3):
    """The first box of each cell is exact, and the second is empty."""
    boxes = torch.zeros(*target.shape[:3], 2, 5)
    boxes[..., 0, :] = target[..., :5]
    return boxes, nn.functional.one_hot(target[..., 5].long(), classes) * target[..., 4:5]


def iou_by_hand(a, b):
    overlap = [
        max(0, min(a[i] + a[i + 2] / 2, b[i] + b[i + 2] / 2) - max(a[i] - a[i + 2] / 2, b[i] - b[i + 2] / 2))
        for i in (0, 1)
    ]
    shared = math.prod(overlap)
    return shared / (max(a[2], 0) * max(a[3], 0) + b[2] * b[3] - shared)


def loss_by_hand(boxes, classes, target):
    grid, total = target.shape[1], 0.0
    for cell in np.ndindex(target.shape[:3]):
        x, y, width, height, has_object, label = target[cell].tolist()
        predicted = boxes[cell].tolist()
        if has_object:
            ious = [
                iou_by_hand((b[0] / grid, b[1] / grid, *b[2:4]), (x / grid, y / grid, width, height)) for b in predicted
            ]
            best = predicted.pop(ious.index(max(ious)))
            roots = [math.copysign(abs(side) ** 0.5, side) for side in best[2:4]]
            total += 5 * ((best[0] - x) ** 2 + (best[1] - y) ** 2)
            total += 5 * ((roots[0] - width**0.5) ** 2 + (roots[1] - height**0.5) ** 2)
            total += (best[4] - max(ious)) ** 2
            total += sum((score - (index == label)) ** 2 for index, score in enumerate(classes[cell].tolist()))
        total += 0.5 * sum(box[4] ** 2 for box in predicted)
    return total / len(target)


def test_the_loss_is_the_papers_equation():
    target = torch.stack([encode(TRUTH, 4), encode(TRUTH[:0], 4), *[encode(TRUTH[:1], 4)] * 8])
    boxes, classes = torch.rand(10, 4, 4, 2, 5) - 0.2, torch.randn(10, 4, 4, 3)
    assert float(yolo_loss(boxes, classes, target)["loss"]) == pytest.approx(loss_by_hand(boxes, classes, target))


def test_a_perfect_output_has_no_loss_and_decodes_to_the_truth():
    target = encode(TRUTH, 7)[None]
    assert yolo_loss(*perfect_output(target), target)["loss"] < 1e-9
    (found,) = decode(*perfect_output(target), min_score=0.5, max_overlap=0.5)
    assert found.labels.tolist() == [0, 2]
    torch.testing.assert_close(found.corners, to_corners(TRUTH[:, 1:]).clamp(0, 1).flip(0))


@pytest.mark.parametrize("size", [0.0, -0.3])
def test_only_the_signed_root_survives_sizes_that_are_not_positive(size):
    target = encode(TRUTH, 4)[None]
    boxes, classes = torch.full((1, 4, 4, 2, 5), size, requires_grad=True), torch.zeros(1, 4, 4, 3)
    (signed,) = torch.autograd.grad(yolo_loss(boxes, classes, target)["loss"], boxes)
    (plain,) = torch.autograd.grad(yolo_loss(boxes, classes, target, root=torch.sqrt)["loss"], boxes)
    assert signed.isfinite().all() and not plain.isfinite().all()


def test_the_larger_of_two_objects_gets_their_cell():
    boxes = torch.tensor([[1, 0.1, 0.1, 0.2, 0.2], [2, 0.2, 0.2, 0.1, 0.1]])
    assert encode(boxes, 2)[0, 0, 5] == encode(boxes.flip(0), 2)[0, 0, 5] == 1


def test_suppression_is_greedy_and_within_a_class():
    # The third box clashes only with the second, which the first has removed by then.
    corners = torch.tensor([[0.0, 0, 10, 10], [3, 0, 13, 10], [6, 0, 16, 10], [0, 0, 10, 10]])
    kept = suppress(Detections(corners, torch.tensor([8.0, 7, 6, 9]), torch.tensor([0, 0, 0, 1])), 0.5)
    assert kept.scores.tolist() == [9, 8, 6]


def test_an_image_with_nothing_found_scores_zero():
    (found,) = decode(torch.zeros(1, 2, 2, 2, 5), torch.zeros(1, 2, 2, 3), min_score=0.0, max_overlap=0.5)
    assert len(found.scores) == 0
    assert map50([match(found, TRUTH)]) == map50([match(found, TRUTH[:0])]) == 0


def coco(annotations, images):
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in range(5)],
        "annotations": [{"id": index + 1, "iscrowd": 0, "area": 1, **row} for index, row in enumerate(annotations)],
    }
    dataset.createIndex()
    return dataset


def coco_rows(image, corners, labels, scores):
    boxes = torch.cat([corners[:, :2], corners[:, 2:] - corners[:, :2]], dim=1).tolist()
    rows = zip(boxes, labels.tolist(), scores.tolist(), strict=True)
    return [{"image_id": image, "bbox": box, "category_id": int(label), "score": score} for box, label, score in rows]


@pytest.mark.parametrize("seed", range(3))
def test_map50_agrees_with_pycocotools(seed):
    torch.manual_seed(seed)
    matches, true_rows, found_rows = [], [], []
    for image in range(40):
        # Crowded boxes, empty images, duplicates, tied scores, a class never found (3) and one never true (4).
        count = image % 6
        truth = torch.cat([torch.randint(4, (count, 1)), torch.rand(count, 4) * 0.2 + 0.3], dim=1)
        guesses = torch.cat([truth, truth, TRUTH])[torch.rand(2 * count + 2) < 0.7]
        corners = to_corners(guesses[:, 1:] + 0.05 * torch.randn(len(guesses), 4))
        labels = guesses[:, 0].long().masked_fill(guesses[:, 0] == 3, 4)
        found = Detections(corners, torch.rand(len(guesses)).round(decimals=1), labels)
        matches.append(match(found, truth))
        true_rows += coco_rows(image, to_corners(truth[:, 1:]), truth[:, 0], torch.ones(count))
        found_rows += coco_rows(image, found.corners, found.labels, found.scores)

    reference = COCOeval(coco(true_rows, 40), coco(found_rows, 40), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert 0.1 < reference.stats[1] < 0.9
    assert map50(matches) == pytest.approx(reference.stats[1], abs=1e-9)


def test_boxes_follow_their_object_through_augmentation():
    image, boxes = torch.full((3, 64, 64), -1.0), torch.tensor([[7, 0.125, 0.625, 0.25, 0.5]])
    image[:, 24:56, 0:16] = 1
    rng, centres = np.random.default_rng(0), []
    for _ in range(100):
        seen, moved = augment((image, boxes), rng, jitter=0.25, flip=True, exposure=1.5)
        assert seen.shape == image.shape and seen.abs().max() <= 1
        if len(moved):
            rows, columns = (seen[0] > -0.4).nonzero().T
            ink = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / 64
            torch.testing.assert_close(to_corners(moved[0, 1:]), ink, atol=1 / 64, rtol=0)
            assert moved[0, 0] == 7
            centres.append(moved[0, 1])
    assert min(centres) < 0.5 < max(centres), "some are mirrored"
    assert 50 < len(centres) < 100, "some are cropped away"


def test_a_box_is_drawn_where_it_was_found():
    found = Detections(torch.tensor([[0.25, 0.5, 0.75, 0.75]]), torch.tensor([0.5]), torch.tensor([0]))
    assert draw(Image.new("L", (200, 100)), found, ["a"]).crop((0, 52, 200, 100)).getbbox() == (50, 0, 151, 24)
    assert draw(Image.new("L", (200, 100)), found, ["a"], min_score=0.6).getbbox() is None


def test_the_full_size_is_the_papers_network():
    with torch.device("meta"):
        model = YoloDetector(448, 3, 20, backbone="paper", grid=7, boxes=2, hidden=4096)
        images = torch.empty(2, 3, 448, 448)
    assert sum(isinstance(module, nn.Conv2d) for module in model.modules()) == 24
    assert model.features(images).shape == (2, 1024, 7, 7)
    assert [part.shape for part in model(images)] == [(2, 7, 7, 2, 5), (2, 7, 7, 20)]


@pytest.mark.parametrize(("size", "grid", "hidden"), [(64, 8, 0), (50, 7, 16), (100, 3, 16), (17, 1, 0), (5, 5, 0)])
def test_the_small_network_fits_any_size_to_any_grid(size, grid, hidden):
    model = YoloDetector(size, 3, 4, backbone="small", grid=grid, boxes=3, hidden=hidden)
    assert [part.shape for part in model(torch.randn(2, 3, size, size))] == [(2, grid, grid, 3, 5), (2, grid, grid, 4)]
