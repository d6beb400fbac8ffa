"""What the probe found, as data and as a table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from pydantic import BaseModel

JSON_FILE, PLOT_FILE = "probe.json", "probe.svg"
TITLES = {"zeromq": "ZeroMQ", "mpi": "MPI"}


class Row(BaseModel):
    """Times are one-way: half a round trip."""

    bytes: int
    iterations: int
    median_us: float
    p99_us: float
    megabytes_per_s: float
    megabits_per_s: float


class End(BaseModel):
    role: str
    host: str
    address: str
    pid: int


class Measurement(BaseModel):
    transport: str
    route: str
    rows: list[Row]

    @property
    def title(self) -> str:
        return f"{TITLES[self.transport]}, {self.route}"


class Report(BaseModel):
    layout: list[End]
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


def placement_warnings(ping: End, echo: End) -> list[str]:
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
