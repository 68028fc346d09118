"""The result of `compare_precisions`, as a table, JSON and a chart."""

from __future__ import annotations

import dataclasses
import html
import io
import json
import os
from dataclasses import dataclass
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

_COLOURS = {"fp32": "#7a869a", "bf16": "#2f9e77", "fp16": "#3b73d9"}


@dataclass(frozen=True)
class LayerMargin:
    layer: str
    peak: float
    """The layer's largest output, or output gradient, in fp32."""
    margin: float
    """The factor between that value and the end of the dtype's normal range. Below 1 it is past the end."""


@dataclass(frozen=True)
class Measurement:
    samples_per_second: float
    """The median."""
    quartiles: tuple[float, float]
    peak_bytes: int
    """Activations and gradients, without the weights."""
    gradient_distance: float | None
    """The norm of the gradient's difference from fp32's, over the norm of fp32's. None if it is not finite."""
    loss_scale: float
    nearest_overflow: list[LayerMargin]
    nearest_underflow: list[LayerMargin]


@dataclass(frozen=True)
class Comparison:
    results: dict[str, Measurement]
    hardware: str
    tf32: str
    torch_version: str
    notes: list[str]

    @property
    def verdicts(self) -> list[str]:
        return [self._verdict(name) for name in self.results if name != "fp32"]

    def _verdict(self, name: str) -> str:
        half, full = self.results[name], self.results["fp32"]
        ratio = half.samples_per_second / full.samples_per_second
        if half.quartiles[0] > full.quartiles[1]:
            speed = f"{name} is {ratio:.2f}x as fast as fp32 here"
        elif half.quartiles[1] < full.quartiles[0]:
            speed = f"{name} is slower than fp32 here: it takes {1 / ratio:.2f}x the time"
        else:
            speed = f"{name} is no faster than fp32 here, within the spread"
        if half.gradient_distance is None:
            return f"{speed}. Its step is not finite; safetrain.explain says why."
        return f"{speed}. Its gradient is {half.gradient_distance:.2%} from fp32's."

    def __str__(self) -> str:
        table = Table("", *self.results, box=box.SIMPLE_HEAD, show_edge=False)
        rows = {
            "samples/s, median": lambda m: f"{m.samples_per_second:,.1f}",
            "quartiles": lambda m: "{:,.1f} to {:,.1f}".format(*m.quartiles),
            "peak memory": lambda m: f"{m.peak_bytes / 1e6:,.2f} MB",
            "gradient distance": lambda m: (
                "not finite" if m.gradient_distance is None else f"{m.gradient_distance:.2e}"
            ),
            "loss scale": lambda m: f"{m.loss_scale:.8g}",
            "nearest to overflow": lambda m: _margins(m.nearest_overflow),
            "nearest to underflow": lambda m: _margins(m.nearest_underflow),
        }
        for title, cell in rows.items():
            table.add_row(title, *map(cell, self.results.values()))
        text = io.StringIO()
        Console(file=text, width=160, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
        heading = f"Forward and backward on {self.hardware}, torch {self.torch_version}. TF32: {self.tf32}."
        lines = [line.rstrip() for line in text.getvalue().splitlines()]
        return "\n".join([heading, "", *lines, "", *self.verdicts, *self.notes])

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self) | {"verdicts": self.verdicts}, indent=2)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write benchmark.json and benchmark.svg."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "benchmark.json").write_text(self.to_json() + "\n", encoding="utf-8")
        Path(folder, "benchmark.svg").write_text(self._repr_svg_(), encoding="utf-8")

    def _repr_svg_(self) -> str:
        results = self.results.items()
        panels: dict[str, dict[str, float | None]] = {
            "Samples per second, with quartiles": {name: m.samples_per_second for name, m in results},
            "Peak memory, MB": {name: m.peak_bytes / 1e6 for name, m in results},
            "Gradient distance from fp32, %": {
                name: None if m.gradient_distance is None else 100 * m.gradient_distance for name, m in results
            },
        }
        shapes, y = [f'<text x="16" y="24" fill="#555">{html.escape(self.hardware)}</text>'], 32
        for title, values in panels.items():
            y += 28
            shapes.append(f'<text x="16" y="{y}" font-weight="bold">{title}</text>')
            unit = 340 / (max(value or 0 for value in values.values()) or 1)
            for name, value in values.items():
                y += 24
                low, high = self.results[name].quartiles if "quartiles" in title else (value or 0, value or 0)
                label = "not finite" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
                shapes.append(
                    f'<text x="16" y="{y}">{name}</text>'
                    f'<rect x="60" y="{y - 14}" width="{(value or 0) * unit:.1f}" height="18" fill="{_COLOURS[name]}"/>'
                    f'<path d="M{60 + low * unit:.1f} {y - 5}H{60 + high * unit:.1f}" stroke="black" stroke-width="2"/>'
                    f'<text x="{68 + high * unit:.1f}" y="{y}">{label}</text>'
                )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="560" height="{y + 20}" font-family="sans-serif" '
            f'font-size="14"><rect width="100%" height="100%" fill="white"/>{"".join(shapes)}</svg>'
        )


def _margins(margins: list[LayerMargin]) -> str:
    return "\n".join(f"{each.layer} ({each.margin:.2g}x)" for each in margins) or "-"
