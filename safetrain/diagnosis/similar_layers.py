"""Finds the other layers of a deep model that overflow just as the culprit does, without a trace for each."""

from __future__ import annotations

import contextlib
import functools
import string
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..precision.loss_scale import FP16_MAX
from ..state.observer import Observer
from ..state.tensors import values_of
from .blame import Finding


class SimilarLayerObserver(Observer):
    """Measures, in an fp32 pass, the layers of the culprit's class and name in the other blocks."""

    def __init__(self, paths: dict[str, nn.Module], finding: Finding) -> None:
        culprit = finding.born_at and finding.born_at.module
        overflowed = finding.incident.kind == "forward_overflow" and finding.dtype == torch.float16
        self.paths = _similar_layers(paths, culprit) if overflowed and culprit else {}
        self._peaks: list[tuple[str, Tensor]] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for path, layer in self.paths.items():
                hooks.enter_context(layer.register_forward_hook(functools.partial(self._note, path)))
            yield

    def _note(self, path: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        values = values_of(output)
        if values is not None:
            self._peaks.append((path, values.detach().abs().amax()))

    def beyond_fp16(self) -> set[str]:
        """Those whose true output fp16 cannot hold."""
        return {path for path, peak in self._peaks if FP16_MAX < peak.item() < torch.finfo(torch.float32).max}


def _similar_layers(paths: dict[str, nn.Module], culprit: str) -> dict[str, nn.Module]:
    def sort_of(path: str) -> tuple[type, str]:
        return type(paths[path]), path.rpartition(".")[2].rstrip(string.digits)

    layers = {path: each for path, each in paths.items() if not any(True for _ in each.children())}
    if culprit not in layers or isinstance(layers[culprit], torch.jit.ScriptModule):  # It takes no hooks.
        return {}
    return {path: layer for path, layer in layers.items() if path != culprit and sort_of(path) == sort_of(culprit)}
