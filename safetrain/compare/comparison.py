"""The result of `compare_precisions`, as a table, JSON and a chart."""

from __future__ import annotations

import dataclasses
import html
import io
import json
import os
from dataclasses import dataclass, field
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from ..incidents.incident import Incident
from ..incidents.wording import listed
from ..state.files import write_atomically

_FAR = 1000  # A layer with this much room to the end of the range is of no concern.
_LESS_MEMORY = 0.8  # A smaller saving seldom allows a larger batch.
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
    """The norm of the unmended gradient's difference from fp32's, over the norm of fp32's. None if not finite."""
    loss_scale: float
    nearest_overflow: list[LayerMargin]
    nearest_underflow: list[LayerMargin]
    mended_distance: float | None = None
    """As `gradient_distance`, for the step that was timed."""
    promoted: list[str] = field(default_factory=list)
    """The parts that a Guard would move to fp32. They were timed so."""
    incidents: list[Incident] = field(default_factory=list)
    """What a Guard would report on this batch."""


@dataclass(frozen=True)
class Comparison:
    results: dict[str, Measurement]
    hardware: str
    tf32: str
    torch_version: str
    notes: list[str]
    timed: str = "Forward and backward"

    @property
    def verdicts(self) -> list[str]:
        return [self._verdict(name) for name in self.results if name != "fp32"]

    def _verdict(self, name: str) -> str:
        half = self.results[name]
        full = self.results["fp32"]
        ratio = half.samples_per_second / full.samples_per_second
        if _is_faster(half, full):
            speed = f"{name} is {ratio:.2f}x as fast as fp32 here"
        elif _is_faster(full, half):
            speed = f"{name} is slower than fp32 here: it takes {1 / ratio:.2f}x the time"
        else:
            speed = f"{name} is no faster than fp32 here, within the spread"
        distance = _final_distance(half)
        if distance is None:
            return f"{speed}. Its step is not finite, and cannot be mended."
        mended = f"With {_promoted(half)} in fp32, its" if half.promoted else "Its"
        off = f"{distance:.2%} from" if distance < 1 else "nothing like"
        return f"{speed}. {mended} gradient is {off} fp32's."

    @property
    def advice(self) -> str:
        """Which precision to use here, in one sentence."""
        full = self.results["fp32"]
        if _final_distance(full) is None:
            return "Fix the fault above before you choose a precision: this batch fails in fp32 too."
        sound = {name: each for name, each in self.results.items() if name != "fp32" and _is_sound(each, full)}
        if not sound:
            return "Use fp32 until the faults above are fixed: no half precision gives a sound step."
        fastest = max(sound.values(), key=lambda each: each.samples_per_second)
        # Among equals, the one that needs less mending, and then bf16, which needs no loss scale.
        name = min((n for n in sound if not _is_faster(fastest, sound[n])), key=lambda n: len(sound[n].promoted))
        best = sound[name]
        mended = f", with {_promoted(best)} in fp32 as a Guard runs it" if best.promoted else ""
        if _is_faster(best, full):
            return (
                f"Use {name}{mended}: it is {best.samples_per_second / full.samples_per_second:.2f}x as fast as fp32."
            )
        if best.peak_bytes < _LESS_MEMORY * full.peak_bytes:
            share = best.peak_bytes / full.peak_bytes
            return f"Use fp32 unless memory is short: {name} needs {share:.0%} of it, but is no faster on this device."
        return f"Use fp32: {name} is no faster on this device, and saves little memory."

    def __str__(self) -> str:
        table = Table("", *self.results, box=box.SIMPLE_HEAD, show_edge=False)
        rows = {
            "samples/s, median": lambda m: f"{m.samples_per_second:,.1f}",
            "quartiles": lambda m: "{:,.1f} to {:,.1f}".format(*m.quartiles),
            "peak memory": lambda m: f"{m.peak_bytes / 1e6:,.2f} MB",
            "gradient distance": lambda m: _distance(m.gradient_distance),
            "moved to fp32": lambda m: _promoted(m) if m.promoted else "-",
            "distance once mended": lambda m: _distance(m.mended_distance) if m.promoted else "-",
            "loss scale": lambda m: f"{m.loss_scale:.8g}",
            "nearest to overflow": lambda m: _margins(m.nearest_overflow),
            "nearest to underflow": lambda m: _margins(m.nearest_underflow),
        }
        if not any(each.promoted for each in self.results.values()):
            del rows["moved to fp32"], rows["distance once mended"]
        for title, cell in rows.items():
            table.add_row(title, *map(cell, self.results.values()))
        text = io.StringIO()
        Console(file=text, width=160, markup=False, emoji=False, color_system=None, force_jupyter=False).print(table)
        heading = f"{self.timed} on {self.hardware}, torch {self.torch_version}. TF32: {self.tf32}."
        lines = [line.rstrip() for line in text.getvalue().splitlines()]
        return "\n".join([heading, "", *lines, "", *self._faults(), *self.verdicts, *self.notes, "", self.advice])

    def _faults(self) -> list[str]:
        """Each incident once, under the precisions that have it."""
        names_of: dict[str, list[str]] = {}
        for name, each in self.results.items():
            for incident in each.incidents:
                names_of.setdefault(str(incident), []).append(name)
        return [f"In {listed(names)}: {text}\n" for text, names in names_of.items()]

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self) | {"verdicts": self.verdicts, "advice": self.advice}, indent=2)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write benchmark.json and benchmark.svg."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_atomically(Path(folder, "benchmark.json"), self.to_json() + "\n")
        write_atomically(Path(folder, "benchmark.svg"), self._repr_svg_())

    def _repr_svg_(self) -> str:
        results = self.results.items()
        panels: dict[str, dict[str, float | None]] = {
            "Samples per second, with quartiles": {name: m.samples_per_second for name, m in results},
            "Peak memory, MB": {name: m.peak_bytes / 1e6 for name, m in results},
            "Gradient distance from fp32, %": {
                name: None if (distance := _final_distance(m)) is None else 100 * distance for name, m in results
            },
        }
        shapes = [f'<text x="16" y="24" fill="#555">{html.escape(self.hardware)}</text>']
        y = 32
        for title, values in panels.items():
            y += 28
            shapes.append(f'<text x="16" y="{y}" font-weight="bold">{title}</text>')
            unit = 340 / (max(value or 0 for value in values.values()) or 1)
            for name, value in values.items():
                y += 24
                low, high = self.results[name].quartiles if "quartiles" in title else (value or 0, value or 0)
                label = _bar_label(value)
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


def _is_faster(one: Measurement, other: Measurement) -> bool:
    return one.quartiles[0] > other.quartiles[1]


def _final_distance(measured: Measurement) -> float | None:
    return measured.mended_distance if measured.promoted else measured.gradient_distance


def _is_sound(half: Measurement, full: Measurement) -> bool:
    """Whether its step is finite, with no unmended fault that fp32 is free of."""
    shared = {incident.kind for incident in full.incidents}
    unmended = [each for each in half.incidents if each.action in ("reported", "skipped", "halted")]
    return _final_distance(half) is not None and all(incident.kind in shared for incident in unmended)


def _promoted(measured: Measurement) -> str:
    return listed([repr(name) for name in measured.promoted], most=3)


def _distance(distance: float | None) -> str:
    return "not finite" if distance is None else f"{distance:.2e}"


def _margins(margins: list[LayerMargin]) -> str:
    near = [(m.layer, "past it" if m.margin < 1 else f"{m.margin:,.1f}x to spare") for m in margins if m.margin < _FAR]
    return "\n".join(f"{layer} ({room})" for layer, room in near) or f"none within {_FAR:,}x"


def _bar_label(value: float | None) -> str:
    if value is None:
        return "not finite"
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"
