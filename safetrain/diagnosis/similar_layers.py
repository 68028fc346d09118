"""Finds the other layers of a deep model that overflow just as the culprit does, without a trace for each."""

from __future__ import annotations

import string

import torch
from torch import nn

from ..precision.loss_scale import FP16_MAX
from .blame import Finding
from .ranges import LayerPeaks


class SimilarLayerObserver(LayerPeaks):
    """Measures, in an fp32 pass, the layers of the culprit's class and name in the other blocks."""

    def __init__(self, paths: dict[str, nn.Module], finding: Finding) -> None:
        culprit = finding.born_at and finding.born_at.module
        overflowed = finding.incident.kind == "forward_overflow" and finding.dtype == torch.float16
        super().__init__(_similar_layers(paths, culprit) if overflowed and culprit else {})

    def beyond_fp16(self) -> set[str]:
        """Those whose true output fp16 cannot hold."""
        return {path for path, peak in self.of_outputs().items() if FP16_MAX < peak < torch.finfo(torch.float32).max}


def _similar_layers(paths: dict[str, nn.Module], culprit: str) -> dict[str, nn.Module]:
    def sort_of(path: str) -> tuple[type, str]:
        return type(paths[path]), path.rpartition(".")[2].rstrip(string.digits)

    layers = {path: each for path, each in paths.items() if not any(True for _ in each.children())}
    if culprit not in layers:
        return {}
    return {path: layer for path, layer in layers.items() if path != culprit and sort_of(path) == sort_of(culprit)}
