"""Each parser gives the right value, or a ValueError whose last sentence is a remedy."""

import math
from contextlib import contextmanager

from hypothesis import given
from hypothesis import strategies as st

from submitter.errors import cause_and_remedy
from submitter.names import suggest
from submitter.ranges import format_ranges, parse_ranges, parse_spans
from submitter.spec.chunk_rules import Frames
from submitter.spec.placeholders import Placeholder, fill_params, scan
from submitter.spec.units import format_time, parse_memory, parse_time
from submitter.spec.values import plain_value
from tests.seeded import seeded, text_of


@contextmanager
def or_refused():
    try:
        yield
    except ValueError as error:
        assert all(cause_and_remedy(error))


@seeded(150)
@given(text_of("0", "1", "30", "9" * 12, ".", " ", ":", "-", ",", "x", "h", "m", "G", "iB", "days", "e", "٣", "\n"))
def test_any_text_is_a_sensible_amount_or_is_refused(text):
    with or_refused():
        assert parse_memory(text) >= 1
    with or_refused():
        assert parse_time(text) >= 1
    with or_refused():
        assert Frames.parse(text).count() >= 1


@seeded(50)
@given(st.integers(1, 10**7), st.sampled_from("kKmMgGtT"), st.sampled_from(["", "B", "iB", "b"]))
def test_memory_counts_in_powers_of_1024(number, unit, ending):
    assert parse_memory(f"{number}{unit}{ending}") == math.ceil(number * 1024 ** ("kmgt".index(unit.lower()) - 1))


@seeded(50)
@given(st.integers(1, 10**6))
def test_a_time_reads_back_as_a_clock_and_as_shown(seconds):
    assert parse_time(f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}") == seconds
    assert parse_time(format_time(seconds)) == (seconds if seconds < 3600 else seconds // 60 * 60)


@seeded(50)
@given(st.lists(st.tuples(st.integers(-50, 50), st.integers(0, 20), st.integers(1, 5)), min_size=1, max_size=4))
def test_frames_include_both_ends_once_and_in_order(spans):
    text = ", ".join(f"{first}-{first + length}x{step}" for first, length, step in spans)
    frames = [first + offset for first, length, step in spans for offset in range(length + 1) if offset % step == 0]
    assert Frames.parse(text).items() == [str(frame) for frame in dict.fromkeys(frames)]


@seeded(50)
@given(st.sets(st.integers(0, 40)))
def test_ranges_read_back(numbers):
    assert parse_ranges(format_ranges(numbers)) == sorted(numbers)


@seeded(100)
@given(text_of("0", "7", "12", "-", ",", ":", " ", "_", "+", "٣"))
def test_any_text_is_ascending_spans_or_is_refused(text):
    with or_refused():
        assert all(0 <= span[0] <= span[-1] for span in parse_spans(text))
        assert set(text) <= set("0127-,: ")


@seeded(100)
@given(text_of("0", "1", "10", "-", ".", "e", "_", "+", "no", "True", "x"))
def test_unquoted_text_can_be_written_back_as_typed(text):
    assert str(plain_value(text)) == (text or "None")


BRACES = text_of("{", "}", "{{", "}}", "'", '"', " ", "params.v", "out", "a", "\n")


@seeded(150)
@given(BRACES)
def test_a_scan_leaves_text_without_placeholders_alone(text):
    with or_refused():
        parts = list(scan(text))
        assert parts == [text] or "{{" in text
        assert all(part.name in text for part in parts if isinstance(part, Placeholder))


@seeded(100)
@given(BRACES, BRACES)
def test_any_text_can_be_written_literally_and_a_value_is_never_scanned(text, value):
    literal = text.replace("{", "{{ '{' }}")
    assert fill_params(f"{literal}-{{{{params.v}}}}", {"v": value}) == f"{text}-{value}"


def test_a_typo_is_found_among_many_names():
    names = [f"render-shot-{number}-beauty" for number in range(5000)]
    assert suggest("rendr-shot-4321-beauty", names) == "Did you mean 'render-shot-4321-beauty'?"
