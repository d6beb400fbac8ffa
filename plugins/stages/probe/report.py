"""The probe's results: as data, as a table and as a chart."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from html import escape

from pydantic import BaseModel

from ..svg import BLUE, ORANGE, svg_document
from .arguments import TCP

JSON_FILE, PLOT_FILE = "probe.json", "probe.svg"
TITLES = {TCP: "TCP", "mpi": "MPI"}

PANEL_WIDTH, HEIGHT = 440, 350
LEFT, RIGHT, TOP, BOTTOM = 64, 420, 36, 256
COLOURS = {TCP: BLUE, "mpi": ORANGE}
SOLID, DASHED = "none", "4"


class Row(BaseModel):
    """The result for one message size. Times are one-way, which is half a round trip."""

    bytes: int
    iterations: int
    median_us: float
    p99_us: float
    megabytes_per_s: float
    megabits_per_s: float


class Endpoint(BaseModel):
    """Where one of the two tasks ran."""

    role: str
    host: str
    address: str
    pid: int


class Measurement(BaseModel):
    """The results for one transport."""

    transport: str
    route: str
    rows: list[Row]

    @property
    def title(self) -> str:
        return f"{TITLES[self.transport]}, {self.route}"


class Report(BaseModel):
    layout: list[Endpoint]
    same_host: bool
    measurements: list[Measurement]
    warnings: list[str]

    def table(self) -> str:
        ends = [(end.role, end.host, end.address, str(end.pid)) for end in self.layout]
        lines = list(_columns([("role", "host", "address", "pid"), *ends], "<"))
        for measurement in self.measurements:
            heading = ("bytes", "iterations", "median us", "p99 us", "MB/s", "Mb/s")
            lines += ["", f"{measurement.title} (one-way)", *_columns([heading, *map(_cells, measurement.rows)], ">")]
        return "\n".join(lines)


def placement_warnings(ping: Endpoint, echo: Endpoint) -> list[str]:
    """Warn if both tasks ran on one machine."""
    consequence = "so this measures one machine, not the network between two"
    if ping.host == echo.host:
        return [f"both ends ran on the same host, {ping.host}, {consequence}"]
    if ping.address == echo.address:
        return [f"{ping.host} and {echo.host} have one address, {ping.address}, {consequence}"]
    return []


def _cells(row: Row) -> tuple[str, ...]:
    times = f"{row.median_us:,.1f}", f"{row.p99_us:,.1f}"
    return f"{row.bytes:,}", f"{row.iterations:,}", *times, f"{row.megabytes_per_s:,.2f}", f"{row.megabits_per_s:,.2f}"


def _columns(rows: Sequence[Sequence[str]], align: str) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(f"{cell:{align}{width}}" for cell, width in zip(row, widths, strict=True)).rstrip()


def probe_svg(measurements: Sequence[Measurement]) -> str:
    """Draw latency and throughput against message size, on logarithmic axes."""
    times = {"median_us": SOLID, "p99_us": DASHED}
    legend = [
        f'<text x="{LEFT}" y="{BOTTOM + 60 + 18 * index}" fill="{COLOURS[each.transport]}">{escape(each.title)}</text>'
        for index, each in enumerate(measurements)
    ]
    left = _panel(0, "One-way time in µs: median, and 99th percentile (dashed)", measurements, times)
    right = _panel(PANEL_WIDTH, "Throughput in MB/s", measurements, {"megabytes_per_s": SOLID})
    return svg_document("Latency and throughput", 2 * PANEL_WIDTH, HEIGHT, [*left, *right, *legend])


def _panel(shift: int, title: str, measurements: Sequence[Measurement], dashes: dict[str, str]) -> Iterator[str]:
    # An empty message has no place on a logarithmic axis.
    lines = {
        (COLOURS[each.transport], dash): [
            (math.log10(row.bytes), math.log10(getattr(row, field))) for row in each.rows if row.bytes
        ]
        for each in measurements
        for field, dash in dashes.items()
    }
    x_powers, y_powers = map(_decades, zip(*(point for points in lines.values() for point in points), strict=True))

    def x(power: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * (power - x_powers[0]) / (len(x_powers) - 1):.1f}"

    def y(power: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * (power - y_powers[0]) / (len(y_powers) - 1):.1f}"

    yield f'<g transform="translate({shift})">'
    yield f'<text x="{LEFT}" y="{TOP - 14}">{title}</text>'
    yield f'<text x="{(LEFT + RIGHT) // 2}" y="{BOTTOM + 36}" text-anchor="middle">bytes in a message</text>'
    for power in x_powers:
        yield f'<path d="M{x(power)} {TOP}V{BOTTOM}" stroke="#ddd"/>'
        yield f'<text x="{x(power)}" y="{BOTTOM + 18}" text-anchor="middle">{_label(power)}</text>'
    for power in y_powers:
        yield f'<path d="M{LEFT} {y(power)}H{RIGHT}" stroke="#ddd"/>'
        yield f'<text x="{LEFT - 6}" y="{y(power)}" dy="4" text-anchor="end">{_label(power)}</text>'
    for (colour, dash), points in lines.items():
        path = " ".join(f"{x(size)},{y(value)}" for size, value in points)
        yield f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.5" stroke-dasharray="{dash}"/>'
    yield "</g>"


def _decades(powers: Sequence[float]) -> range:
    """Return the whole powers of ten that an axis needs to cover these logarithms."""
    lowest = math.floor(min(powers))
    return range(lowest, max(math.ceil(max(powers)), lowest + 1) + 1)


def _label(power: int) -> str:
    thousands = min(max(power, 0) // 3, 3)
    return f"{10.0 ** (power - 3 * thousands):g}{('', 'k', 'M', 'G')[thousands]}"
