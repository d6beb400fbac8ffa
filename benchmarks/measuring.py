"""Times contenders (our code, another tool or the release) in turn, and makes table rows of the results."""

import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .environments import from_debian, ours, release

US = "dag-submitter"
RELEASE = "the release"


class Sample(NamedTuple):
    """The result of one round of one contender. All contenders report the time for the same amount of work."""

    seconds: float
    peak_mb: float | None = None
    output: str = ""


Contender = Callable[[], Sample]
"""A function that does the work once. It raises an exception if the result is wrong."""


class Goal(NamedTuple):
    """How fast we aim to be, relative to one other contender. With neither limit, only the ratio is shown."""

    peer: str
    as_fast: float | None = None
    """We must be at least this many times as fast as the peer."""
    at_most: float | None = None
    """We must take at most this many times the peer's time."""

    def judge(self, our_s: float, their_s: float) -> tuple[str, str]:
        """Return two table cells: the ratio of the times, and whether it meets the goal."""
        if self.at_most:
            verdict = met_or_missed(our_s / their_s <= self.at_most)
            return f"{our_s / their_s:.2f}× its time", f"at most {self.at_most:g}×: {verdict}"
        if not self.as_fast and our_s > their_s:
            return f"{our_s / their_s:.2f}× its time", ""
        verdict = met_or_missed(their_s / our_s >= (self.as_fast or 0))
        return f"{their_s / our_s:.2f}× as fast", f"{self.as_fast:g}×: {verdict}" if self.as_fast else ""


class Comparison(NamedTuple):
    """One piece of work, timed for us and for other contenders."""

    work: str
    contenders: Mapping[str, Contender]
    """By name. Our own has the name `US`."""
    goals: Sequence[Goal]
    rounds: int = 5
    items: tuple[int, str] | None = None
    """The count and unit of what one round processes, such as `(100_000, "keys")`. If given, a rate is shown."""
    peak_under_mb: int | None = None
    """The goal for our peak memory."""

    HEADINGS = ("Work", "Who", "Median", "Range", "Peak", "Our speed", "Goal")

    def rows(self, rounds: int | None) -> Iterator[list[str]]:
        samples = alternate(self.contenders, rounds or self.rounds)
        goals = {goal.peer: goal for goal in self.goals}
        for name in sorted(samples, key=lambda name: name != US):
            seconds = [sample.seconds for sample in samples[name]]
            median, our_median = statistics.median(seconds), median_s(samples[US])
            rate = f" ({self.items[0] / median / 1e6:.1f}M {self.items[1]}/s)" if self.items else ""
            spread = f"{min(seconds) / median - 1:+.0%} to {max(seconds) / median - 1:+.0%}"
            if name == US:
                verdict = "", self._judge_peak(samples[US])
            else:
                verdict = goals.get(name, Goal(name)).judge(our_median, median)
            work = self.work if name == US else ""
            yield [work, name, _duration(median) + rate, spread, _peak(samples[name]), *verdict]

    def _judge_peak(self, samples: Sequence[Sample]) -> str:
        if not (limit := self.peak_under_mb):
            return ""
        return f"under {limit:,} MB: {met_or_missed(max(sample.peak_mb for sample in samples) < limit)}"


class Growth(NamedTuple):
    """One piece of work, timed at its usual size and at ten times that size."""

    work: str
    usual_size: str
    usual: Contender
    tenfold: Contender
    rounds: int = 3
    at_most: float | None = None
    """The goal for the growth of the time."""

    HEADINGS = ("Work", "Usual size", "Time", "At 10×", "Growth", "Peak", "At 10×")

    def rows(self, rounds: int | None) -> Iterator[list[str]]:
        usual, tenfold = alternate({"usual": self.usual, "tenfold": self.tenfold}, rounds or self.rounds).values()
        growth = median_s(tenfold) / median_s(usual)
        verdict = f" (at most {self.at_most:g}×: {met_or_missed(growth <= self.at_most)})" if self.at_most else ""
        times = _duration(median_s(usual)), _duration(median_s(tenfold)), f"{growth:.1f}×{verdict}"
        yield [self.work, self.usual_size, *times, _peak(usual), _peak(tenfold)]


class Figure(NamedTuple):
    """A single measurement that is compared with nothing."""

    what: str
    value: str

    HEADINGS = ("Measure", "Value")

    def rows(self, rounds: int | None) -> Iterator[list[str]]:
        yield [self.what, self.value]


class LateFigure(NamedTuple):
    """A figure that is measured only if its row is wanted."""

    what: str
    measure: Callable[[int], str]
    """Is given the number of rounds."""
    rounds: int = 1

    HEADINGS = Figure.HEADINGS

    def rows(self, rounds: int | None) -> Iterator[list[str]]:
        yield [self.what, self.measure(rounds or self.rounds)]


def against_release(work: str, contender: Callable[[Path], Contender]) -> Iterator[Comparison]:
    """Compare the working tree with the release, if the checkout has it. `contender` is given each one's `submit`."""
    if released := release():
        contenders = {US: contender(ours() / "submit"), RELEASE: contender(released / "submit")}
        # A difference of a tenth takes more rounds to see. With an even number, each goes first equally often.
        yield Comparison(f"{work}, against the release", contenders, [Goal(RELEASE, at_most=1.1)], rounds=10)


def alternate(contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[Sample]]:
    """Run every contender once in each round. They take turns to go first, so that the order favours none."""
    names = list(contenders)
    samples: dict[str, list[Sample]] = {name: [] for name in names}
    for first in range(rounds):
        for offset in range(len(names)):
            name = names[(first + offset) % len(names)]
            samples[name].append(contenders[name]())
    return samples


def met_or_missed(is_met: bool) -> str:
    return "met" if is_met else "**missed**"


def median_s(samples: Sequence[Sample]) -> float:
    return statistics.median(sample.seconds for sample in samples)


def timed(
    argv: Sequence[object], cwd: object = None, env: Mapping[str, str] | None = None, *, peak: bool = True
) -> Sample:
    """Run a command, and return its time, its output, and the peak memory of its largest process."""
    with tempfile.TemporaryFile("w+") as output:
        # A process inherits its parent's peak memory, so the small program `time` starts it. That adds a millisecond.
        command = [from_debian("time", "time"), "--format=\\n%M"] * peak + [str(word) for word in argv]
        began = time.perf_counter()
        done = subprocess.run(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=subprocess.PIPE, text=True
        )
        seconds = time.perf_counter() - began
        if done.returncode:
            raise RuntimeError(f"{argv} exited with {done.returncode}:\n{done.stderr[-3000:]}")
        output.seek(0)
        return Sample(seconds, int(done.stderr.split()[-1]) / 1024 if peak else None, output.read())


def _duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def _peak(samples: Sequence[Sample]) -> str:
    peaks = [sample.peak_mb for sample in samples if sample.peak_mb]
    return f"{max(peaks):,.0f} MB" if peaks else ""
