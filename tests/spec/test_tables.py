"""Sheets as people save and type them give what a clean sheet gives, or a message with the line and the cause."""

import csv

import pytest

from submitter.errors import InputError
from submitter.spec import tables
from submitter.spec.tables import find_column, read_table

CLEAN = "sample,r1,r2\n007,1e5,NA\nliver 2,b.fq,\n"
TABS = CLEAN.replace(",", "\t")
COLUMNS = {"sample": ["007", "liver 2"], "r1": ["1e5", "b.fq"], "r2": ["NA", ""]}


@pytest.fixture
def read(tmp_path):
    def read(content, wanted=(), name="sheet.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_table(tmp_path / name, wanted)

    return read


SAME = {
    "clean": CLEAN,
    "tabs": TABS,
    "semicolons": CLEAN.replace(",", ";"),
    "bars": CLEAN.replace(",", "|"),
    "markdown": "| sample | r1 | r2 |\n|---|:--|---|\n| 007 | 1e5 | NA |\n| liver 2 | b.fq | |\n",
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "crlf and bom": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "utf-16": TABS.encode("utf-16"),
    "no last line end": CLEAN.rstrip(),
    "empty rows": "\n,,\n" + CLEAN.replace("\n", "\n,,,,\n  \n"),
    "empty last columns": CLEAN.replace("\n", ",,\n"),
    "empty first column": "".join("," + line for line in CLEAN.splitlines(True)),
    "spaces": CLEAN.replace(",", " , "),
    "aligned with tabs": CLEAN.replace(",", ",\t"),
    "quotes": '"sample", "r1", "r2"\n"007", "1e5", "NA"\n"liver 2", "b.fq", ""\n',
    "title": "March run\n\n" + CLEAN,
    "padded title": "March run,,\n,,\n" + CLEAN,
    "comments": '# by Ann, "draft\n# Source: lab,,\n' + CLEAN,
    "many comments": "## detail\n" * 300 + "#" + TABS,
    "code fence": f"```csv\n{CLEAN}```\n",
    "comment under a marked header": "#" + TABS.replace("\n", "\n# note\n", 1),
    "marked header": "#" + CLEAN,
    "concatenated": "# one\nsample,r1,r2\n007,1e5,NA\n\ufeff# two\nSample,R1,R2\nliver 2,b.fq,\n",
    "concatenated and marked": "#sample\tr1\tr2\n007\t1e5\tNA\n#sample\tr1\tr2\nliver 2\tb.fq\t\n",
}


@pytest.mark.parametrize("wanted", [(), ["r1"], ["Sample", "absent"], ["absent"]], ids=str)
@pytest.mark.parametrize("form", SAME)
def test_a_sheet_reads_as_the_clean_one(read, form, wanted):
    assert list(read(SAME[form], wanted).columns.items()) == list(COLUMNS.items())


@pytest.mark.parametrize("above", ["Run\n", "Reads,,\n", "[Header]\nDate,today\n[Data]\n", "# see r1, r2, etc\n", "# "])
def test_wanted_names_settle_which_line_is_the_header(read, above):
    assert read(above + CLEAN, ["r1"]).columns == COLUMNS
    with pytest.raises(InputError):
        read(above + CLEAN)


@pytest.mark.parametrize(
    ("text", "wanted", "columns"),
    [
        ("shot\nsh 1\na;b|c\n", (), {"shot": ["sh 1", "a;b|c"]}),
        ('range\n"1-5,7"\n', (), {"range": ["1-5,7"]}),
        ("Shot list\nshot\na\n", ["shot"], {"shot": ["a"]}),
        ("# my shots\nshot\na\n", (), {"shot": ["a"]}),
        ("id,file\ne\u0301,a\xa0b\xa0\n", (), {"id": ["e\u0301"], "file": ["a\xa0b"]}),
        ("#shot\na\n", ["shot"], {"shot": ["a"]}),
        ("shot,range\n", (), {"shot": [], "range": []}),
        ("#shot\trange\n", (), {"shot": [], "range": []}),
        ("#,shot\n1,a\n", (), {"#": ["1"], "shot": ["a"]}),
        ("# of reads,id\n1,a\n", ["# of reads"], {"# of reads": ["1"], "id": ["a"]}),
        ('colour,id\n"#fff",#1\n', (), {"colour": ["#fff"], "id": ["#1"]}),
        ("id,type\nA,sample\nB,x\n", ["sample"], {"id": ["A", "B"], "type": ["sample", "x"]}),
        ("id;size, mm\na;1,5\n", ["id"], {"id": ["a"], "size, mm": ["1,5"]}),
        ("id;size, mm\na;1\n", (), {"id": ["a"], "size, mm": ["1"]}),
        ("id\tsize, mm\na\t1,5\n", (), {"id": ["a"], "size, mm": ["1,5"]}),
        ('id\tn\na\t5" disk\nb\t"big" one\nc\t"\n', (), {"id": ["a", "b", "c"], "n": ['5" disk', '"big" one', '"']}),
        ('id\tn\na\t"x\ny"\n', (), {"id": ["a"], "n": ["x\ny"]}),
        ('id,"read\none"\na,"x,""y"""\n', (), {"id": ["a"], "read\none": ['x,"y"']}),
    ],
)
def test_cells_keep_their_text(read, text, wanted, columns):
    assert read(text, wanted).columns == columns


def test_commas_are_text_in_a_tsv_of_one_column(read):
    assert read("range\n1-5,7\n", name="shots.tsv").columns == {"range": ["1-5,7"]}


def test_lines_are_those_of_the_file(read):
    table = read('sep=,\n# note\nid,text\na,"x\ny"\n\nb,z\n')
    assert (table.header_line, list(table.lines)) == (3, [4, 7])


REFUSED = {
    "long row": ("a,b\n1,2\n1,2,3\n", 3, "has 3 cells, but the header has 2"),
    "short row": ("a,b\n1\n", 2, "has 1 cell, but"),
    "comma before an empty cell": ("shot,range,note\nsh1,1-5,7,\n", 2, "has 4 cells"),
    "comma in one column": ("range\n1-5,7\n1-3,9\n", 2, "has 2 cells"),
    "open quote": ('a,b\n1,"x\n2,y\n', 2, "quote is not closed"),
    "open quote in a large file": ('a,b\n1,"x\n' + "2,y\n" * 50_000, 2, "quote is not closed"),
    "open quote in the header": ('"a,b\n1,2\n', 1, "quote is not closed"),
    "open quote in a quoted tsv": ('"a"\t"b"\n"1"\t"x\n', 2, "quote is not closed"),
    "ditto marks": ('a\tb\n1\t"\n2\t"\n', 2, "may be text"),
    "same name": ("a,b, a\n", 1, "two columns are named 'a'"),
    "no name": ("a,,b\n1,x,2\n", 2, "column 2 has the value 'x'"),
    "empty": ("", 1, "no header"),
    "only comments": ("# none yet\n,,\n", 1, "no header"),
    "row with #": ("a,b\n#1,2\n", 2, "comment or a row"),
    "row with # in one column": ("a\n1\n#2\n", 3, "comment or a row"),
    "comment or header": ("# a, b\nc,d\n", 1, "comment or the header"),
    "title or header": ("Samples\n\nid\nA\n", 1, "title or the header"),
    "title with a comma": ("Run 5, March\n\nid,r1\nA,a\n", 1, "title or the header"),
    "marked header and row": ("#id\tr1\n#A\ta\nB\tb\n", 1, "comment or the header"),
    "short row under a marked header": ("#id\tr1\tr2\nA\ta\n", 2, "has 2 cells"),
    "two separators": ("a,b;c\n1,2;3\n", 1, "sep=;"),
    "unknown separator": ("sep=:\na:b\n", 1, "cannot be the separator"),
    "header in another order": ("a,b\n1,2\nb,a\n2,1\n", 3, "differs from the first"),
    "header with other names": ("a,b\n1,2\na,c\n", 3, "differs from the first"),
    "long cell": ("a,b\n1," + "x" * 200_000, 2, "128 KB"),
    "long cell in bytes": ("a\tb\n1\t" + "é" * 70_000, 2, "128 KB"),
    "columns": (",".join(f"c{n}" for n in range(1001)), 1, "1,000 columns"),
    "far too many columns": ("a," * 2_000_000, 1, "1,000 columns"),
    "far too many rows": ("a\n" + "1\n" * 3_000_000, 3_000_001, "1,000,000 rows"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_a_bad_or_ambiguous_sheet_is_refused_with_its_line(read, form):
    text, line, words = REFUSED[form]
    limit = csv.field_size_limit()
    with pytest.raises(InputError) as caught:
        read(text)
    assert words in str(caught.value)
    assert caught.value.place == f"line {line}"
    assert caught.value.remedy and caught.value.file.endswith("sheet.csv")
    assert csv.field_size_limit() == limit


def test_the_limit_counts_rows_of_data(read, monkeypatch):
    monkeypatch.setattr(tables, "MAX_ITEMS", 3)
    assert len(read("a\n1\n\n2\na\n3\n").lines) == 3
    with pytest.raises(InputError, match="limit of 3 rows"):
        read("a\n1\n2\n3\n4\n")


@pytest.mark.parametrize("name", ["a.xlsx", "a.XLS", "a.ods"])
def test_a_workbook_is_refused(read, name):
    with pytest.raises(InputError, match="as CSV"):
        read(b"PK\x03\x04\x00\x00", name=name)


def test_a_column_is_found_by_its_only_near_spelling():
    assert find_column("sample_id", ["Sample ID", "r1"]) == "Sample ID"
    assert find_column("r1", iter(["R1", "r1"])) == "r1"
    assert find_column("a_b", ["a-b", "A B"]) is None
    assert find_column("ab", ["a b"]) is None
