import gzip
import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from submitter import InputError
from submitter_plugins.stages.ctr.clicks import generate_clicks, keys_of
from submitter_plugins.stages.ctr.reader import read_clicks
from submitter_plugins.stages.ctr.settings import DataSettings
from submitter_plugins.stages.metrics import area_under_curve
from tests.seeded import seeded

ROWS = [(int(n % 4 == 0), ("café", "news", "0af3")[n % 3], n % 5) for n in range(200)]


def table(header="click,site,slot", row="{0},{1},{2}"):
    return "\n".join([header, *(row.format(*cells, n=n, word=bool(cells[0])) for n, cells in enumerate(ROWS))]) + "\n"


def read(tmp_path, content, **chosen):
    (tmp_path / "clicks.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_clicks(DataSettings(data=str(tmp_path), **chosen))


def assert_holds_the_rows(clicks, site="site", slot="slot"):
    assert clicks.columns == [site, slot]
    splits = (clicks.train, clicks.val, clicks.test)
    found = [(click, *keys) for rows in splits for click, keys in zip(rows.clicked, rows.keys, strict=True)]
    assert sorted(found) == sorted((click, *keys_of(site, [a]), *keys_of(slot, [str(b)])) for click, a, b in ROWS)
    assert [rows.clicked.sum() for rows in splits] == [40, 5, 5]


SAVED_AS = {
    "plain": table(),
    "gzip": gzip.compress(table().encode(), mtime=0),
    "utf-16 with tabs": table().replace(",", "\t").encode("utf-16"),
    "windows": table().replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
    "title and gaps": "Clicks, March\n\n# exported\n" + table().replace("\n", "\n,,\n"),
    "quoted and padded": table('"Is Click", site, slot', '{word}, "{1}", {2}.0'),
    "bom and cr": table().replace("\n", "\r").encode("utf-8-sig"),
    "two encodings": table().encode().replace("é".encode(), b"\xe9", 9),
    "accents apart": table().replace("é", "e\u0301", 9),
    "tags with semicolons": table("click,site,slot,tags", "{0},{1},{2},a;b"),
    "data frame": table(",id,site,serial,clicked,slot,year", "{n},r{n},{1},{n},{0},{2},2019"),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_is_read_as_people_save_it(tmp_path, form):
    (tmp_path / "README.txt").write_text("About these data")
    assert_holds_the_rows(read(tmp_path, SAVED_AS[form]))


def test_without_a_header_the_clicks_come_first_or_are_numbered(tmp_path):
    assert_holds_the_rows(read(tmp_path, table("")), "2", "3")
    assert_holds_the_rows(read(tmp_path, table("", "{1},{2},{0}"), label=3), "1", "2")


def test_letter_case_changes_neither_the_file_found_nor_the_keys(tmp_path):
    (tmp_path / "CLICKS.CSV").write_text(table("CLICK,SITE,SLOT"), "utf-8")
    shouted = read_clicks(DataSettings(data=str(tmp_path)))
    (tmp_path / "CLICKS.CSV").unlink()
    assert shouted.identity == read(tmp_path, table()).identity


def test_the_columns_can_be_chosen(tmp_path):
    content = table("site,slot,bought,other", "{1},{2},{0},{2}")
    assert_holds_the_rows(read(tmp_path, content, label="Bought", columns="site, slot"))


@pytest.mark.parametrize(
    ("content", "chosen", "message"),
    [
        ("", {}, "found no table"),
        ("click,site\n", {}, "a header and no data"),
        (table("bought,site,slot"), {}, "no column is called 'click'"),
        (table("click,site,site"), {}, "2 columns are called 'site'"),
        (table() + "maybe,news,1\n", {}, "line 202: 'maybe' does not say"),
        (table() + "-1,news,1\n", {}, "line 202: -1 beside 0"),
        (table(row="0,{1},{2}"), {}, "0 rows have a click"),
        (table("click,id", "{0},{n}"), {}, "no column holds categories"),
        (table(), {"columns": "click"}, "'click' is not a column to learn from"),
        (table(), {"lists": "tags"}, "'tags' is not a column to learn from"),
        (table() + "1,news,top\n", {"dense": "slot"}, "line 202: 'top' in 'slot' is not a number"),
        (table(), {"dense": "slot", "lists": "Slot"}, "'slot' is in both"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_data_is_refused_with_its_cause(tmp_path, content, chosen, message):
    with pytest.raises(InputError, match=f"clicks.csv: .*{message}"):
        read(tmp_path, content, **chosen)


def column(tmp_path, cells, heading="x", **chosen):
    """Read a table whose only column to learn from has these cells, over and over."""
    lines = (f"{click}\t{cell}\n" for (click, *_), cell in zip(ROWS, itertools.cycle(cells), strict=False))
    return read(tmp_path, f"click\t{heading}\n" + "".join(lines), **chosen)


@pytest.mark.parametrize(
    ("heading", "cells", "chosen", "kind"),
    [
        ("price", ["0.5", "-2", "1e3", "", "NA"], {}, "numbers"),
        ("price", ["0.5", "2", "3"], {"columns": "price"}, "numbers"),
        ("price", [str(n * 37 % 200) for n in range(200)], {}, "numbers"),
        ("bid", ["1", "2", "3"], {}, "numbers or codes"),
        ("bid", ["1", "2", "3"], {"dense": ["BID"]}, "numbers"),
        ("user_id", ["1", "2", "3"], {}, "categories"),
        ("area", ["01", "02", "30"], {}, "categories"),
        ("site", ["1234", "12e4", "0af3", "5678"], {}, "categories"),
        ("tags", ["a|b", "a", "b"], {}, "lists"),
        ("tags", ["1,2", "1,2,3", "2", "3"], {}, "lists"),
        ("city", ["Paris, France", "Rome, Italy"], {}, "categories"),
        ("query", ["a b", "a", "b"], {}, "categories"),
        ("query", ["a b", "a", "b"], {"lists": "query"}, "lists"),
    ],
)
def test_the_log_says_how_a_column_is_taken(tmp_path, capsys, heading, cells, chosen, kind):
    assert [feature.kind for feature in column(tmp_path, cells, heading, **chosen).features] == [kind]
    assert re.search(f"taken as {kind.split()[0]}.*: {heading}\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("plain", "other", "chosen"),
    [
        ("260 3 4 260", "260.0 3 4.00 2.6e2", {}),
        ("1234.5 -0.25 7 NA", "1.234,50 -0,25 +7 null", {}),
        ("1234.5 -0.25 7 NA", "$1,234.50 \u2212.25 7.€ #N/A", {}),
        ("-1.5 -2 30", "(1.5) 2- \uff13\uff10", {}),
        ("1.5 2.5 3.5 inf", "1.5 2.5 3.5 1e999", {}),
        ("a|b b a|c|a []", "b;a b ;c;a; ;", {"lists": "x"}),
        ("a|b b|c a|c []", """["a","b"] ['b','c'] {c,a} []""", {}),
    ],
)
def test_spelling_changes_neither_numbers_nor_lists(tmp_path, plain, other, chosen):
    first, second = (column(tmp_path, cells.split(), **chosen) for cells in (plain, other))
    assert first.train.terms is not None
    assert first.identity == second.identity


def test_doubtful_numbers_are_named(tmp_path, capsys):
    (feature,) = column(tmp_path, [*map(str, range(18)), "1,234", "free"]).features
    assert max(feature.knots) == 1234
    log = capsys.readouterr().out
    assert "has text, such as 'free', in 10 rows" in log
    assert "the comma of '1,234' in 'x' is read as a mark between thousands" in log
    column(tmp_path, ["0.5", "1.5", "free"])
    assert "'x' is not taken as numbers, because of text such as 'free'" in capsys.readouterr().out


def test_knots_come_from_the_training_rows_alone(tmp_path):
    splits = column(tmp_path, "abc").splits
    (feature,) = column(tmp_path, [f"{n + 1000 * int(split)}.5" for n, split in enumerate(splits)]).features
    assert len(feature.knots) > 2
    assert max(feature.knots) == np.flatnonzero(splits == 0).max() + 0.5


@pytest.mark.parametrize("dense", [(), [f"I{number}" for number in range(1, 14)]])
def test_criteo_loads_with_its_numeric_columns(shared_data, dense):
    clicks = read_clicks(DataSettings(data=str(shared_data("criteo")), dense=dense))
    numeric = [feature.name for feature in clicks.features if feature.kind.startswith("numbers")]
    assert numeric == [f"I{number}" for number in range(1, 14)]
    assert clicks.train.keys.shape == (160, 39)


def test_the_new_settings_enter_a_key_only_when_given():
    assert DataSettings().model_dump().keys() == {"data", "label", "columns", "generated_rows", "seed"}
    assert DataSettings(dense="a, b", lists=["c"]).model_dump(include={"dense", "lists"}).keys() == {"dense", "lists"}


def test_a_folder_must_hold_one_table(tmp_path):
    (tmp_path / "more.tsv").touch()
    with pytest.raises(InputError, match=r"found clicks\.csv, more\.tsv"):
        read(tmp_path, table())


def test_generated_data_depends_on_the_seed_alone():
    first, again, other = (generate_clicks(2000, seed).identity for seed in (1, 1, 2))
    assert first == again != other


@seeded(100)
@given(*[st.lists(st.integers(0, 5), min_size=1, max_size=20)] * 2)
def test_auc_counts_ordered_pairs(hits, misses):
    expected = np.mean([(hit > miss) + (hit == miss) / 2 for hit, miss in itertools.product(hits, misses)])
    clicked = np.float32([1] * len(hits) + [0] * len(misses))
    assert area_under_curve(clicked, np.array(hits + misses)) == pytest.approx(expected)
