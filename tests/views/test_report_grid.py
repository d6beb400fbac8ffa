from submitter.store.ledger import ItemListsRead
from submitter.views.grid import Grid, report_grid, sheets_of

from .conftest import ScriptedRun


def layout(grid):
    """Each row's item, and for each column its chunk, a list of those that it sums up, or None."""
    return [
        (row.item, *((list(cell.chunks) if cell.is_sum else cell.chunks[0]) if cell.chunks else None for cell in cells))
        for row, _, cells in grid.lines()
    ]


def test_rows_follow_keys_each_and_group(project):
    rows = [{"sample": sample, "lane": lane} for sample, lane in ("A1", "B1", "A2")]
    nodes = {
        "map": {"chunks": {"table": rows, "key": ["sample", "lane"]}},
        "call": {"chunks": {"each": "map", "matrix": {"chrom": ["x"]}}},
        "join": {"chunks": {"group": "call", "by": "sample"}},
        "stats": {"chunks": {"group": "call", "by": "chrom"}},
        "counted": {"chunks": 3},
        "files": {"chunks": ["in/p.txt", "in/q.txt", "in/p.txt"]},
        "unknown": {"needs": "counted", "chunks": {"from": "{{ nodes.counted.out }}/list"}},
    }
    run = ScriptedRun(project, nodes)
    status = run.status()
    samples, files = sheets_of(status)
    assert (list(samples.columns), list(files.columns)) == (["map", "call", "join", "stats"], ["files"])
    assert layout(Grid(status, samples, 100)) == [
        ("A", [0, 2], [0, 2], 0, None),
        ("A/1", 0, None, None, None),
        ("A/1/x", None, 0, None, None),
        ("A/2", 2, None, None, None),
        ("A/2/x", None, 2, None, None),
        ("B", [1], [1], 1, None),
        ("B/1", 1, None, None, None),
        ("B/1/x", None, 1, None, None),
        ("x", None, None, None, 0),
    ]
    assert layout(Grid(status, files, 100)) == [("in/p.txt", 0), ("in/q.txt", 1), ("in/p.txt", 2)]

    # A fan-out joins a grid with the first status that knows its items.
    status.run_state.commit(ItemListsRead({status.plan.positions["unknown"]: ["in/q.txt"]}))
    assert list(sheets_of(status)[1].columns) == ["files"]
    status = run.status()
    assert layout(Grid(status, sheets_of(status)[1], 100))[1] == ("in/q.txt", 1, 0)


def test_ten_thousand_frames_fold_page_and_filter(project):
    project.write("shots.csv", "shot,artist\n" + "".join(f"sh{n},{'Bo' if n else 'Ann Lee'}\n" for n in range(50)))
    run = ScriptedRun(project, {"render": {"chunks": {"table": "shots.csv", "frames": "1001-1200"}}})
    for chunk in (5, 9_998, 9_999):
        run.attempt("render", chunk, reason="exit")
    status = run.status()
    [sheet] = sheets_of(status)

    def found(**options):
        grid = Grid(status, sheet, 100, **options)
        return grid.total, grid.rows[0].item, grid.rows[-1].item

    assert found() == (50, "sh0", "sh49")
    assert found(folded=False, page=999) == (10_050, "sh49/1151", "sh49/1200")
    assert found(state="failed") == (3, "sh0/1006", "sh49/1200")
    assert found(text="sh1", page=2) == (200, "sh1/1101", "sh1/1200")
    assert found(text="1199-1200") == (100, "sh0/1199", "sh49/1200")
    assert found(text="artist=Ann Lee,frame=1003") == (1, "sh0/1003", "sh0/1003")
    assert found(text="lee 119") == (11, "sh0/1119", "sh0/1199")
    both = Grid(status, sheet, 100, text="sh49", state="failed")
    assert (both.filtered_tasks, both.counts) == ({"render": "9998-9999"}, {"failed": 2, "paused": 198})
    [(_, _, [cell])] = list(Grid(status, sheet, 100).lines())[-1:]
    assert (cell.counts, cell.unfinished) == ({"failed": 2, "paused": 198}, "9800-9999")
    kept = [row.item for row in report_grid(status, sheet, 100).rows]
    assert (len(kept), kept[-3:]) == (100, ["sh49", "sh49/1199", "sh49/1200"])
