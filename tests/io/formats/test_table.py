import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feedline as fl
from feedline.io.formats import table_boundaries
from feedline.io.formats.table import Table
from tests.io.sample_files import csv_bytes

PEOPLE = [{"name": "Ann", "age": "31"}, {"name": "Bo", "age": "4"}]


@pytest.mark.parametrize(
    "text",
    [
        "name;age\nAnn;31\nBo;4\n",
        "name\tage\nAnn\t31\nBo\t4\n",
        "name|age\nAnn|31\nBo|4\n",
        "sep=;\nname;age\nAnn;31\nBo;4\n",
        '"name","age"\r\r\n"Ann","31"\r\r\n"Bo","4"\r\r\n',
        "\n,\nname,age\n\nAnn,31\n,\n  \nBo,4\n\n",
        "name,age,,\nAnn,31,,\nBo,4,,\n",
        "name, age\nAnn, 31\nBo, 4\n",
        " name ,age\nAnn,31\nBo,4",
        "Members\nname,age\nAnn,31\nBo,4\n",
        "Members;\nas of March;\n;\nname;age\nAnn;31\nBo;4\n",
        "Members, as of March\n\nname;age\nAnn;31\nBo;4\n",
    ],
)
def test_a_table_reads_the_same_however_it_is_laid_out(put, text):
    assert list(fl.read_csv(put("a.csv", text))) == PEOPLE


@pytest.mark.parametrize("title", ["Members", "Members,,"])
def test_a_title_over_several_columns_of_text_is_passed_over(put, title):
    assert list(fl.read_csv(put("a.csv", f"{title}\na,b,c\nx,y,z\n"))) == [{"a": "x", "b": "y", "c": "z"}]


def test_cells_are_kept_as_written(put):
    cells = ["null", "NA", "007", " 1,5 ", "", "two\r\nlines", 'a "b"', "x\x0cy", "x" * 2**20, "y\n" * 2**17]
    path = put("a.csv", csv_bytes([["n", "cell"], *enumerate(cells)]))
    assert [row["cell"] for row in fl.read_csv(path)] == cells


def test_decimal_commas_do_not_pass_for_delimiters(put):
    assert list(fl.read_csv(put("a.csv", "a;b\n1,5;2,5\n3,5;4,5\n")))[1] == {"a": "3,5", "b": "4,5"}


def test_one_column_keeps_an_empty_cell_and_drops_a_blank_line(put):
    assert list(fl.read_csv(put("a.csv", 'a\n1\n\n""\n'))) == [{"a": "1"}, {"a": ""}]
    assert list(fl.read_csv(put("b.csv", "a\n1\n\n2\n"))) == [{"a": "1"}, {"a": "2"}]


def test_an_unnamed_index_column_is_kept(put):
    assert list(fl.read_csv(put("a.csv", ",name\n0,Ann\n"))) == [{"": "0", "name": "Ann"}]


def test_without_a_header_rows_are_lists_or_take_the_names_given(put):
    assert list(fl.read_csv(put("a.csv", "1,a\n2,b,c\n"), header=False, types={0: int})) == [[1, "a"], [2, "b", "c"]]
    assert list(fl.read_csv(put("b.csv", "x,x\nAnn,31\nBo,4\n"), header=["name", "age"], skip_rows=1)) == PEOPLE


def test_types_convert_and_an_empty_cell_is_none(put):
    pipe = fl.read_csv(put("a.csv", "a,b,c\n007,False,\n,yes,x\n"), types={"a": int, "b": bool, "c": str})
    assert list(pipe) == [{"a": 7, "b": False, "c": ""}, {"a": None, "b": True, "c": "x"}]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,b\n1,2\n3\n4,5\n", {}, "line 3: the row has 1 cell where the header has 2"),
        ('a,b\n"1\n",2\n3,4,5\n', {}, "line 4: the row has 3 cells"),
        ("a,b\n1,2,3\n4,5,6\n", {}, "line 2: the row has 3 cells"),
        ("a,b,a\n1,2,3\n", {}, "line 1: the header has 2 columns named 'a'.*header="),
        ("a,b\n1,2\n\ufeffa,b\n3,4\n", {}, "line 3: the header comes again"),
        ("text\nhello, you\nwell, then\n", {}, "may be the header, or a title.*skip_rows=1"),
        ("Sales,\n2020,2021\n1,2\n", {}, "may be the header, or a title.*skip_rows=1"),
        ("1,5;2\n3,5;4\n", {"header": False}, "at ',' as well as at ';'.*delimiter="),
        ("a;b\n1,5;2\n", {"types": {"a": float}}, "line 2: column 'a' holds '1,5'"),
        ("a,b\n1,2\n", {"types": {"c": int}}, "no column 'c'.*'a', 'b'"),
        ('a,b\n1,"cut', {}, "line 2: a quote opens here and never closes"),
    ],
)
def test_what_is_wrong_or_in_doubt_is_an_error_that_names_it(put, text, options, message):
    with pytest.raises(fl.DataError, match=f"(?s)a\\.csv.*{message}"):
        list(fl.read_csv(put("a.csv", text), **options))


@pytest.mark.parametrize("last", ["plain", 'closed"', '"again'])
def test_an_unclosed_quote_never_merges_the_rows_of_a_tsv_file(put, last):
    path = put("a.tsv", f'text\tlabel\n"open\t1\nmiddle\t2\n{last}\t3\n')
    with pytest.raises(fl.DataError, match=r"(?s)a\.tsv, line 2: .*quoting=csv\.QUOTE_NONE"):
        list(fl.read_csv(path))
    assert [row["text"] for row in fl.read_csv(path, quoting=csv.QUOTE_NONE)] == ['"open', "middle", last]
    assert all("\n" not in row["text"] for row in fl.read_csv(path, on_error="skip"))


def test_cells_of_a_tsv_file_may_span_lines_where_they_cannot_be_rows(put):
    assert list(fl.read_csv(put("a.tsv", '1\t"a\nb"\tx\n'), header=False)) == [["1", "a\nb", "x"]]
    path = put("b.tsv", '"a\t1\t2\nb\t3"\t4\n')
    with pytest.raises(fl.DataError, match="QUOTE_MINIMAL"):
        list(fl.read_csv(path, header=False))
    assert list(fl.read_csv(path, header=False, quoting=csv.QUOTE_MINIMAL)) == [["a\t1\t2\nb\t3", "4"]]


def test_a_skipped_quote_costs_one_line(put):
    path = put("a.csv", 'a,b\n"open,0\n' + "".join(f"{n},x\n" for n in range(20_000)))
    assert [int(row["a"]) for row in fl.read_csv(path, on_error="skip")] == list(range(20_000))


@pytest.mark.parametrize(
    "options",
    [{"delimiter": "::"}, {"header": "name"}, {"header": ["a", "a"]}, {"quoting": False}, {"types": {0: int}}],
)
def test_bad_options_are_refused_when_the_pipe_is_built(put, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fl.read_csv(put("a.csv", "a,b\n"), **options)


_ROWS = st.lists(st.lists(st.text('ab,"\n\r ', max_size=6), min_size=2, max_size=2).filter(any), max_size=12)


@settings(max_examples=60)
@given(_ROWS, st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_rows_and_their_boundaries_are_those_that_the_csv_module_wrote(rows, quoting):
    pieces = [csv_bytes([row], quoting=quoting) for row in [["x", "y"], *rows]]
    content, table = b"".join(pieces), Table(delimiter=",")
    assert [list(row.values()) for row in table.records(io.BytesIO(content))] == rows

    starts = [len(b"".join(pieces[:count])) for count in range(1, len(pieces) + 1)]
    source = table.open(io.BytesIO(content), "a.csv", seekable=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(table_boundaries, "_FIRST_LOOK_BACK", 24)
        for offset in range(0, len(content), 3):
            assert table.boundary(source, offset, len(content)) == min(s for s in starts if s >= offset)


def test_any_error_of_a_converter_has_its_line_and_can_be_skipped(put):
    path, types = put("a.csv", "n,label\n1,cat\n2,cow\n3,dog\n"), {"label": {"cat": 0, "dog": 1}.__getitem__}
    rows = iter(fl.read_csv(path, types=types))
    assert next(rows) == {"n": "1", "label": 0}
    with pytest.raises(fl.DataError, match="line 3: column 'label' holds 'cow'") as caught:
        next(rows)
    assert isinstance(caught.value.__cause__, KeyError)
    assert [row["label"] for row in fl.read_csv(path, types=types, on_error="skip")] == [0, 1]


@pytest.mark.parametrize("delimiter", ";|\t")
def test_a_guessed_delimiter_alone_does_not_make_a_title_of_the_header(put, delimiter):
    rows = [delimiter.join(letters) for letters in ("abc", "def", "ghi")]
    path = put("a.csv", "\n".join(["tags", *rows]))
    with pytest.raises(fl.DataError, match="'tags' may be the header"):
        list(fl.read_csv(path))
    assert list(fl.read_csv(path, delimiter="~")) == [{"tags": row} for row in rows]
    assert [row["a"] for row in fl.read_csv(path, delimiter=delimiter)] == ["d", "g"]
