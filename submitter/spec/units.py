"""Parses and formats amounts of memory and time, such as `4G` and `2h30m`."""

from __future__ import annotations

import math
import re

_MEMORY = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)\s*([kmgt])i?b?", re.IGNORECASE | re.ASCII)
_MEGABYTES = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}
_CLOCK = re.compile(r"(?:(\d{1,5})-)?(\d{1,6}):([0-5]\d):([0-5]\d)", re.ASCII)
_AMOUNT = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)\s*([a-z]+)\s*", re.ASCII)
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def parse_memory(value: object) -> int:
    """Return the amount in megabytes of 1024 KB, as schedulers count them."""
    match = _MEMORY.fullmatch(str(value).strip())
    if not match:
        raise ValueError(f"{value!r} is not an amount of memory. Give a number and its unit, such as 512M or 4G.")
    if not (megabytes := math.ceil(float(match[1]) * _MEGABYTES[match[2].lower()])):
        raise ValueError("memory must be more than zero. Leave it out to ask for none.")
    return megabytes


def parse_time(value: object) -> int:
    """Return the time in seconds. A bare `90` or `01:00` is refused, because schedulers disagree on what it means."""
    text = str(value).strip().lower()
    if clock := _CLOCK.fullmatch(text):
        days, hours, minutes, rest = (int(part or 0) for part in clock.groups())
        seconds = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    else:
        amounts = _AMOUNT.findall(text[:100])
        if not amounts or _AMOUNT.sub("", text[:101]) or any(unit not in _SECONDS for _, unit in amounts):
            raise ValueError(f"{value!r} is not a clear length of time. Write it like 90s, 45m, 2h30m or 01:30:00.")
        seconds = math.ceil(sum(float(number) * _SECONDS[unit] for number, unit in amounts))
    if not seconds:
        raise ValueError("time must be more than zero. Leave it out to set no limit.")
    return seconds


def format_memory(megabytes: float) -> str:
    return f"{round(megabytes / 1024, 1):g}G" if megabytes >= 1024 else f"{megabytes:.0f}M"


def format_size(size_bytes: int) -> str:
    return format_memory(size_bytes / 2**20) if size_bytes >= 2**20 else f"{math.ceil(size_bytes / 1024)}K"


def format_time(seconds: float) -> str:
    if 0.0005 <= seconds < 0.0995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{round(seconds, 1):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = ((hours, "h"), (minutes, "m"), (0 if hours else rest, "s"))
    return "".join(f"{amount}{unit}" for amount, unit in parts if amount)
