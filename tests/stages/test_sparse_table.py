import json

import numpy as np
import pytest
from scipy import sparse

from submitter_plugins.stages.table import MissingKey, SparseRows, Table, write_table
from submitter_plugins.stages.table import client as table_client
from tests.stages.test_table_servers import cluster

COUNT, WIDTH = 9000, 300
KEYS = np.random.default_rng(0).integers(2**64 - 1, size=COUNT, dtype=np.uint64)
MATRIX = sparse.random(COUNT, WIDTH, 0.005, "csr", random_state=np.random.default_rng(0))
DENSE = MATRIX.toarray().astype(np.float32)
ROW_OF = {key: row for row, key in enumerate(KEYS.tolist())}
WANTED = np.random.default_rng(1).integers(COUNT, size=10_000)


def sparse_rows(keys):
    rows = MATRIX[[ROW_OF[key] for key in keys.tolist()]]
    return SparseRows(rows.indptr, rows.indices, rows.data, WIDTH)


def check_pulls(table, wanted=WANTED):
    for some in (wanted, wanted[:1], wanted[:0]):
        rows = table.pull_sparse(KEYS[some])
        assert (rows.offsets.dtype, rows.columns.dtype, rows.values.dtype) == (np.int64, np.int32, np.float32)
        assert len(rows.values) == MATRIX[some].nnz
        np.testing.assert_array_equal(rows.dense(), DENSE[some], strict=True)
        np.testing.assert_array_equal(table.pull(KEYS[some]), DENSE[some], strict=True)
    with pytest.raises(MissingKey, match="key 7 is not"):
        table.pull_sparse([int(KEYS[wanted[0]]), 7])


def format_of(folder):
    return json.loads((folder / "manifest.json").read_text())["format"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sparse")
    write_table(folder, KEYS, sparse_rows, WIDTH, 2, sparse=True)
    return folder


@pytest.mark.parametrize("is_sparse", [True, False])
@pytest.mark.parametrize("rows_of", [sparse_rows, lambda keys: sparse_rows(keys).dense()])
def test_either_form_stores_and_gives_either_form(tmp_path, is_sparse, rows_of):
    write_table(tmp_path / "all", KEYS, rows_of, WIDTH, 2, sparse=is_sparse)
    table = Table.load(tmp_path / "all")
    table.save(tmp_path / "copy")
    table.save_rows(tmp_path / "some", KEYS[::3])
    for name, wanted in [("all", WANTED), ("copy", WANTED), ("some", WANTED // 3 * 3)]:
        loaded = Table.load(tmp_path / name, threads=2)
        check_pulls(loaded, wanted)
        # A version that reads only format 1 then refuses a sparse table, and still reads a dense one.
        assert (loaded.sparse, format_of(tmp_path / name)) == (is_sparse, 2 if is_sparse else 1)
    assert (len(loaded), loaded.shard_count) == (COUNT // 3, 1)
    np.testing.assert_array_equal(table.pull(KEYS, 100), DENSE[:, :100])


def test_a_sparse_table_is_small_on_disk(folder):
    assert sum(path.stat().st_size for path in folder.iterdir()) < DENSE.nbytes / 10


@pytest.mark.parametrize(("ranks", "workers", "is_mapped"), [(1, 1, False), (3, None, False), (2, 1, True)])
def test_a_sparse_table_is_served(folder, tmp_path, monkeypatch, ranks, workers, is_mapped):
    if not is_mapped:
        monkeypatch.setattr(table_client, "stamp_of", lambda _: None)
    with cluster(lambda **place: {"words": Table.load(folder, **place)}, ranks, workers) as (_, clients):
        assert clients[0].table("words").sparse
        check_pulls(clients[0].table("words"))
        clients[0].save("words", str(tmp_path))
        for client in clients:
            client.pass_pull("words", 0, 50, KEYS[:20])
        keys, rows = clients[0].take("words", 0, 50)
    np.testing.assert_array_equal(rows, sparse_rows(keys).dense()[:, :50])
    check_pulls(Table.load(tmp_path))
    assert format_of(tmp_path) == 2


@pytest.mark.parametrize(
    ("offsets", "columns", "width", "complaint"),
    [
        ([0, 2], [0, 1], 3, r"shape \(2, 3\), not \(1, 3\)"),
        ([0, 1, 2], [0, 1], 4, r"shape \(2, 3\), not \(2, 4\)"),
        ([0, 3, 2], [0, 1], 3, "offsets"),
        ([0, 1, 5], [0, 1], 3, "offsets"),
        ([0, 1, 2], [0, 3], 3, "from 0 to 2"),
        ([0, 1, 2], [-1, 0], 3, "from 0 to 2"),
    ],
)
def test_malformed_sparse_rows_are_not_stored(tmp_path, offsets, columns, width, complaint):
    rows = SparseRows(np.array(offsets), np.array(columns), np.ones(2), width)
    with pytest.raises(ValueError, match=complaint):
        write_table(tmp_path, [1, 2], lambda _: rows, 3, sparse=True)


@pytest.mark.parametrize("is_sparse", [True, False])
def test_a_table_may_have_no_columns(tmp_path, is_sparse):
    write_table(tmp_path / "all", KEYS, lambda keys: np.empty((len(keys), 0)), 0, 3, sparse=is_sparse)
    Table.load(tmp_path / "all").save_rows(tmp_path / "some", KEYS[:9])
    with cluster(lambda **place: {"none": Table.load(tmp_path / "all", **place)}, 2, 1) as (_, [client]):
        for table in (client.table("none"), Table.load(tmp_path / "some")):
            assert table.pull(KEYS[:5]).shape == table.pull_sparse(KEYS[:5]).dense().shape == (5, 0)
            with pytest.raises(MissingKey):
                table.pull([7])
