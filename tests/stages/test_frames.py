"""The parser of messages on the wire gives back what was sent, or raises `BadMessage`."""

import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from submitter_plugins.stages.transport.frames import KINDS, PREFIX, BadMessage, encode, read_message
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
    st.sampled_from(KINDS), st.integers(0, 2**64 - 1), headers, st.dictionaries(st.text(max_size=3), arrays, max_size=3)
)
type_names = st.sampled_from(["|u1", "|b1", "<f4", "<i8", ">i2", "|O", "<U1", "|V0", "u1,u1"])
shapes = st.lists(st.integers(-1, 4) | st.sampled_from([2**31, 2**63, 10**30, 1.0, True]), max_size=3)
layouts = st.tuples(st.sampled_from("xy"), type_names, shapes) | st.lists(json_values, max_size=4)


def decode(sent):
    """Return what the parser makes of these bytes, and those that it left."""
    stream, reading = io.BytesIO(sent), read_message(LIMIT)
    try:
        while True:
            buffer = next(reading)
            assert len(buffer)
            if stream.readinto(buffer) < len(buffer):
                raise EOFError
    except StopIteration as done:
        return *done.value, stream.read()


def announcing(described):
    text = json.dumps(described).encode()
    return PREFIX.pack(0, 1, 0, len(text)) + text


def check_refused_or_sound(sent):
    try:
        kind, number, message, rest = decode(sent)
    except EOFError:
        return
    except BadMessage as error:
        assert 0 < len(str(error)) < 500
        return
    assert all(array.dtype.kind in "biuf" for array in message.arrays.values())
    _, *bodies = encode(kind, number, message.header, message.arrays, LIMIT)
    assert b"".join([*bodies, rest]) == sent[PREFIX.size + sum(PREFIX.unpack_from(sent)[2:]) :]


@seeded(100)
@given(messages)
def test_a_message_comes_back_as_it_was_sent(sent):
    kind, number, message, rest = decode(b"".join(encode(*sent, LIMIT)) + b"next")
    assert (kind, number, message.header, list(message.arrays), rest) == (*sent[:3], list(sent[3]), b"next")
    for name, array in message.arrays.items():
        np.testing.assert_array_equal(array, sent[3][name], strict=True)
        assert array.flags.aligned and array.flags.writeable


@seeded(100)
@given(st.lists(layouts, max_size=3), st.binary(min_size=200, max_size=200))
def test_any_description_of_arrays_is_refused_or_sound(described, bodies):
    check_refused_or_sound(announcing(described) + bodies)


@seeded(100)
@given(messages, st.data())
def test_a_damaged_message_is_refused_or_sound(sent, data):
    whole = b"".join(encode(*sent, LIMIT))
    start, length = data.draw(st.integers(0, len(whole))), data.draw(st.integers(0, 3))
    inserted = data.draw(st.binary(max_size=3) | st.text('0123456789-[]{}",.e', max_size=3).map(str.encode))
    check_refused_or_sound(whole[:start] + inserted + whole[start + length :])


def test_two_arrays_of_one_name_are_refused():
    with pytest.raises(BadMessage, match="same name"):
        decode(announcing([["x", "|u1", [1]]] * 2) + b"ab")


def test_an_array_is_sent_without_a_copy():
    rows = np.ones((10, 8))
    assert np.shares_memory(encode("request", 1, None, {"rows": rows}, LIMIT)[1], rows)
