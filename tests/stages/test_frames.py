"""The parser of frames on the wire gives back what was sent, or raises `BadMessage`."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from submitter_plugins.stages.transport.frames import BadMessage, decode, encode
from tests.seeded import seeded

LIMIT = 1 << 12

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)
headers = st.dictionaries(st.text(max_size=5), json_values, max_size=2)
arrays = numpy_st.arrays(
    st.sampled_from("?bBhHiIlLqQefd"), numpy_st.array_shapes(min_dims=0, min_side=0, max_side=4)
).flatmap(lambda array: st.sampled_from([array, array.T, np.flip(array)]))
messages = st.tuples(
    st.text(max_size=5), st.integers(0, 2**64 - 1), headers, st.dictionaries(st.text(max_size=3), arrays, max_size=3)
)
type_names = st.sampled_from(["|u1", "|b1", "<f4", "<i8", ">i2", "|O", "<U1", "|V0", "u1,u1"])
shapes = st.lists(st.integers(-1, 4) | st.sampled_from([2**31, 2**63, 10**30, 1.0, True]), max_size=3)
layouts = st.tuples(st.sampled_from("xy"), type_names, shapes) | st.lists(json_values, max_size=4)


def received(frames, offset=0):
    """As ZeroMQ hands them over: writable, and at any alignment."""
    return [memoryview(bytearray(offset) + bytes(frame))[offset:] for frame in frames]


def check_refused_or_sound(frames):
    try:
        kind, number, message = decode(received(frames), LIMIT)
    except BadMessage as error:
        assert 0 < len(str(error)) < 500
        return
    assert all(array.dtype.kind in "biuf" for array in message.arrays.values())
    _, *bodies = encode(kind, number, message.header, message.arrays, LIMIT)
    assert list(map(bytes, bodies)) == frames[1:]


@seeded(100)
@given(messages, st.integers(0, 7))
def test_a_message_comes_back_as_it_was_sent(sent, offset):
    kind, number, message = decode(received(encode(*sent, LIMIT), offset), LIMIT)
    assert (kind, number, message.header, list(message.arrays)) == (*sent[:3], list(sent[3]))
    for name, array in message.arrays.items():
        np.testing.assert_array_equal(array, sent[3][name], strict=True)
        assert array.flags.aligned and array.flags.writeable


@seeded(100)
@given(st.lists(st.tuples(layouts, st.integers(0, 8).map(bytes)), max_size=3))
def test_any_description_of_arrays_is_refused_or_sound(described):
    envelope = json.dumps(["request", 1, {}, [layout for layout, _ in described]]).encode()
    check_refused_or_sound([envelope, *(body for _, body in described)])


@seeded(100)
@given(messages, st.data())
def test_a_damaged_message_is_refused_or_sound(sent, data):
    frames = list(map(bytes, encode(*sent, LIMIT)))
    index = data.draw(st.integers(0, len(frames) - 1))
    start, length = data.draw(st.integers(0, len(frames[index]))), data.draw(st.integers(0, 3))
    inserted = data.draw(st.binary(max_size=3) | st.text('0123456789-[]{}",.e', max_size=3).map(str.encode))
    frames[index] = frames[index][:start] + inserted + frames[index][start + length :]
    check_refused_or_sound(frames)


def test_two_arrays_of_one_name_are_refused():
    envelope = json.dumps(["request", 1, {}, [["x", "|u1", [1]]] * 2]).encode()
    with pytest.raises(BadMessage, match="same name"):
        decode(received([envelope, b"a", b"b"]), LIMIT)
