import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from submitter import InputError
from submitter_plugins.stages.table import MissingKey, Table, gather, local, locate, write_table, writing
from tests.seeded import seeded

LARGEST = 2**64 - 1
any_key = st.integers(0, LARGEST) | st.sampled_from([0, 2**63, LARGEST])
KEYS = np.random.default_rng(0).integers(LARGEST, size=5000, dtype=np.uint64)
ROWS = np.random.default_rng(1).random((5000, 3), np.float32)


@seeded(100)
@given(st.lists(any_key, unique=True, min_size=1), st.integers(1, 9), st.integers(1, 3), st.data())
def test_pull_equals_a_numpy_lookup(keys, shards, threads, data):
    rows = ROWS[: len(keys)]
    wanted = data.draw(st.lists(st.integers(0, len(keys) - 1)))
    pulled = Table.from_rows(keys, rows, shards, threads).pull([keys[index] for index in wanted])
    np.testing.assert_array_equal(pulled, rows[wanted], strict=True)


@pytest.mark.parametrize("key", [0, 7, LARGEST])
@pytest.mark.parametrize("size", [0, 5000])
def test_a_missing_key_is_named(key, size):
    table = Table.from_rows(KEYS[:size], ROWS[:size], shards=4, threads=2)
    with pytest.raises(MissingKey, match=f"key {key} is not in the table"):
        table.pull(np.append(KEYS[:size], np.uint64(key)))


def test_a_key_cannot_be_stored_twice():
    with pytest.raises(ValueError, match="key 5 is given twice"):
        Table.from_rows([5, 6, 5], ROWS[:3])


@pytest.mark.parametrize("keys", [np.array([-1]), np.array([1.5]), np.array([[1]])])
def test_keys_are_not_silently_converted(keys):
    with pytest.raises(ValueError, match="integers from 0"):
        Table.from_rows([1, LARGEST], ROWS[:2]).pull(keys)


@seeded(100)
@given(any_key, st.integers(1, 1024), st.integers(1, 16))
def test_keys_go_where_the_manual_says(key, shards, ranks):
    z = (key + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    shard = ((z ^ z >> 31) >> 32) * shards >> 32
    assert [owner.item() for owner in locate([key], shards, ranks)] == [shard % ranks, shard]


def test_strided_keys_spread_over_the_shards():
    _, shards = locate(np.arange(8000) * 1024, 8)
    assert np.bincount(shards).min() > 900


@pytest.mark.parametrize("ranks", [1, 2, 5])
def test_a_saved_table_loads_under_any_rank_count(tmp_path, ranks):
    Table.from_rows(KEYS, ROWS, shards=4).save(tmp_path)
    owners, _ = locate(KEYS, 4, ranks)
    for rank in range(ranks):
        table = Table.load(tmp_path, rank=rank, ranks=ranks)
        assert len(table) == np.count_nonzero(owners == rank)
        np.testing.assert_array_equal(table.pull(KEYS[owners == rank]), ROWS[owners == rank])


def test_one_rank_neither_serves_nor_saves_for_another(tmp_path):
    Table.from_rows(KEYS, ROWS, shards=2).save(tmp_path)
    half = Table.load(tmp_path, rank=0, ranks=2)
    with pytest.raises(MissingKey, match="another rank"):
        half.pull(KEYS)
    with pytest.raises(ValueError, match="all its shards"):
        half.save(tmp_path)


def test_a_table_is_written_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "PIECE_BYTES", 1000)
    write_table(tmp_path, KEYS, Table.from_rows(KEYS, ROWS).pull, width=3, shards=3)
    np.testing.assert_array_equal(Table.load(tmp_path).pull(KEYS), ROWS)


@pytest.mark.parametrize(("open_shards", "sweeps"), [(64, 1), (3, 2)])
def test_shards_move_through_the_source_together(tmp_path, monkeypatch, open_shards, sweeps):
    monkeypatch.setattr(writing, "OPEN_SHARDS", open_shards)
    keys, firsts = np.arange(20_000), []

    def rows_of(asked):
        firsts.append(int(asked[0]))
        return asked[:, None]

    write_table(tmp_path, keys, rows_of, 1, shards=4, piece_rows=100)
    assert 1 + np.count_nonzero(np.diff(firsts) < -len(keys) / 4) == sweeps
    np.testing.assert_array_equal(Table.load(tmp_path).pull(keys)[:, 0], keys)


def test_rows_of_another_shape_are_not_stored(tmp_path):
    with pytest.raises(ValueError, match=r"2 keys need rows of shape \(2, 3\), not \(1, 3\)"):
        write_table(tmp_path, [1, 2], lambda _: ROWS[:1], 3)


def test_a_folder_may_be_given_as_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table("written", KEYS, Table.from_rows(KEYS, ROWS).pull, 3)
    table = Table.load("written")
    table.save("saved")
    table.save_rows("rows", KEYS)
    table.save_shards("shards").finish(**table.facts)
    for folder in ("saved", "rows", "shards"):
        np.testing.assert_array_equal(Table.load(folder).pull(KEYS), ROWS)


@pytest.mark.parametrize("share", [0, np.inf], ids=["direct", "hashed"])
@seeded(50)
@given(st.lists(st.integers(0, 40), unique=True, min_size=1), st.integers(1, 4), st.integers(0, 3), st.data())
def test_small_keys_give_the_same_through_either_index(share, keys, shards, width, data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gather, "DIRECT_AFTER_SHARE", share)
        table = Table.from_rows(keys, ROWS[: len(keys)], shards)
    wanted = data.draw(st.lists(st.integers(0, len(keys) - 1), min_size=1))
    np.testing.assert_array_equal(table.pull([keys[index] for index in wanted], width), ROWS[wanted, :width])
    assert (table._gatherer._direct is not None) == (share == 0 and max(keys) < gather.DIRECT_SPREAD * len(keys))
    for absent in {*range(42), gather.DIRECT_SPREAD * len(keys), 2**63, LARGEST} - set(keys):
        with pytest.raises(MissingKey, match=f"key {absent} is not in the table$"):
            table.pull([keys[0], absent])


def test_threads_share_a_large_pull(monkeypatch):
    monkeypatch.setattr(local, "THREAD_VALUES", 1000)
    np.testing.assert_array_equal(Table.from_rows(KEYS, ROWS, 3, threads=2).pull(KEYS[::-1]), ROWS[::-1])


@pytest.mark.parametrize("rows", [ROWS[:, :2], ROWS.astype(np.float16)])
def test_stored_rows_of_another_shape_or_type_are_not_read(tmp_path, rows):
    Table.from_rows(KEYS, ROWS).save(tmp_path)
    np.save(tmp_path / "rows-0.npy", rows)
    with pytest.raises(InputError, match=r"damaged .* float32 rows of width 3"):
        Table.load(tmp_path)
