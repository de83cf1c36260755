"""Data files as people save them."""

import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relutail import InputError
from relutail.readers import data

VALUES = [1234.5, 0.25, -7.0, 98765.125, 3.5, 12.0]
GERMAN = ["1.234,5", "0,25", "-7", "98.765,125", "3,5", "12"]


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        file = tmp_path / "data"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return data.read(str(file), **options)

    return read


def lines(pattern, values=VALUES, end="\n"):
    return "".join(pattern.format(value, i=i) + end for i, value in enumerate(values))


@pytest.mark.parametrize(
    ("text", "column"),
    [
        (lines("{}"), None),
        (lines("  {:.9e} ", end="\r\n"), None),
        (lines("{}", end="\r"), None),
        ("\ufeffloss\n" + lines('"{}"') + "\n\n", None),
        ("loss\n" + lines("{:,}"), None),
        ("Fire losses\nloss\n" + lines("{}"), None),
        ("Fire losses\n\nloss in 1980\n" + lines("{}"), None),
        ("Fires, Denmark\n\ntown,loss\n" + lines("x,{}"), None),
        ("Fires, Denmark\ntown,loss\n" + lines("x,{}"), "loss"),
        ("# loss,id\n" + lines("{},{i}"), "loss"),
        ("tag,loss\n" + lines("# {i},{}"), None),
        (lines("{}", end=", "), None),
        (lines("{}", end=",") + "\n", None),
        (lines("{}", GERMAN, end=";"), None),
        ("loss\n" + lines('"{:,}"'), None),
        ("loss\n" + lines("{}", GERMAN), None),
        ("loss,\n" + lines("{},"), "loss"),
        ("# made by hand\n" + lines("{}\n# a remark"), None),
        ("name,loss\n" + lines("Café {i},{}"), None),
        ("name,loss\n" + lines('"a, b; c\nd",{}'), None),
        ("\ufeffLOSS ,id\n" + lines("{},{i}", end="\r\n"), "loss"),
        ("id,loss\n" + lines("{i},{}\n,\n"), "2"),
        ("id;loss\n" + lines("{i};{}", GERMAN), "loss"),
        ("id;loss\n" + lines("{i};{}", [v.replace(".", "\u00a0") for v in GERMAN]), "loss"),
        ("id\tloss\n" + lines("{i}\t{}"), "loss"),
        ("# id loss\n" + lines("{i}   {}"), "loss"),
        (lines("{i} {}", GERMAN), "2"),
        ("Fire losses, 1980\n\nid,town,loss\n" + lines("{i},x,{}"), "Loss"),
        ("Report,,\nRows,6,\n,,\nid,loss,town\n" + lines("{i},{},x"), "loss"),
        ("sep=;\nid;loss\n-;EUR\n" + lines("{i};{}"), "loss"),
        ("town,2023,2024\n" + lines("x,{i},{}"), "2024"),
        ("day,loss\n" + lines("3{i} Jan 2024,{}"), None),
        (b"town,loss\n" + lines("K\xf8ge,{}").encode("latin-1"), None),
    ],
)
def test_saved_forms_give_the_clean_numbers(read, text, column):
    assert read(text, column=column).values.ravel().tolist() == VALUES


@pytest.mark.parametrize(
    "text",
    [
        "x\n\n1\nNaN\n2\n\n",
        'x\n""\n1\nn/a\n2\n',
        "NA\n1\n\n2\n",
        "nan\n1\n\n2\n",
        "id,x\na,\nb,1\n\nc\nd,2\n",
    ],
)
def test_empty_cells_are_missing_values(read, text):
    np.testing.assert_array_equal(read(text).values.ravel(), [np.nan, 1, np.nan, 2])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1\n2\nabc\n4\n", {}, "line 3 holds 'abc'"),
        ("x\nabout 5\n2\n3\n", {}, "line 2 holds 'about 5'"),
        ("x\n#DIV/0!\n2\n3\n", {}, "line 2 holds '#DIV/0!'"),
        ("x,y\n1,oops\n2,3\n4,5\n6,7\n", {"column": "y"}, "line 2 holds 'oops'"),
        ("name,y\na,oops\nb,3\nc,5\n", {}, "line 2 holds 'oops'"),
        ("y\noops\n3\n5\n", {"column": "y"}, "line 2 holds 'oops'"),
        ("1\n2\n1_000\n", {}, "line 3"),
        ("1\n" * 60_000 + "x\n", {}, "line 60001"),
        ("1\n2\n\x1b[31mred\n", {}, r"'\\x1b\[31mred'"),
        ("x\n1\n\n-inf\n", {}, "Line 4 holds '-inf', which is infinite"),
        ("1.5\n" * 2000 + "inf\n", {}, "Line 2001 .* infinite"),
        ("56\n" * 2000 + "1.234\n", {}, "Line 2001 is ambiguous"),
        ("1\n1e999\n", {}, "Line 2 .* infinite"),
        ("a,b,c\n1,x,2\n3,y,4\n", {}, "2 numeric columns: 'a', 'c'. Choose one with --column"),
        ("1,5\n2,25\n", {}, "2 numeric columns.*--decimal"),
        ("loss\n1,234\n56\n", {}, "Line 2 is ambiguous: '1,234' is 1234 .* 1.234 .*--decimal"),
        ("loss\n56\n1.234\n", {}, "Line 3 is ambiguous"),
        ("a;b\nx;1.234\ny;5.678\n", {}, "Line 2 is ambiguous"),
        ("x\n1.5\n2,5\n", {}, "decimal marks disagree: line 3 .* line 2"),
        ("x\n1.5\n", {"decimal": ","}, "--decimal is ','"),
        ("x\n1.5\n", {"decimal": "dot"}, "decimal must be"),
        ("a,b\n1,2\n1,234.5,3\n4,5\n", {"column": "b"}, "Line 3 has 3 cells"),
        ("a b\n1 2\n3\n4 5\n", {"column": "a"}, "Line 3 has 1 cells"),
        ('a,b\n"x,1\n' + "y,2\n" * 99, {}, "Line 2 cannot be read"),
        ("a,b\nx,1\ny,2\nTotal,3\n", {}, "Line 4 looks like a row of totals"),
        (lines("{}", [*range(20), 190]), {}, "Line 21 looks like a row of totals"),
        ("id,loss\n1,2\n", {"column": "los"}, "no column 'los'.*Did you mean 'loss'"),
        ("x,x\n1,2\n", {"column": "x"}, "--column 1 or 2"),
        ("x,y\n1,2\n", {"column": "x", "vectors": True}, "Leave out"),
        ("loss\n", {}, "No column of numbers"),
        ("1.5\n2.5\n".encode("utf-16"), {}, "UTF-8"),
        ("", {}, "is empty"),
        (b"\x93NUMPY\x01\x00broken", {}, "damaged"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_or_ambiguous_files_are_refused_with_the_place(read, text, options, message):
    with pytest.raises(InputError, match=message):
        read(text, **options)


def test_decimal_settles_an_ambiguity(read):
    assert read("1,234\n5,678\n", decimal=".").values.ravel().tolist() == [1234, 5678]
    assert read("1,234\n5,678\n", decimal=",").values.ravel().tolist() == [1.234, 5.678]
    assert read("a,b\n1,5\n2,7\n", column="b", decimal=".").values.ravel().tolist() == [5, 7]
    assert read("1.234\n5.678\n").values.ravel().tolist() == [1.234, 5.678]


def test_rows_as_vectors(read):
    assert read("x,name,y\n1,a,2\n3,b,4\n", vectors=True).values.tolist() == [[1, 2], [3, 4]]


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def test_numpy_files(read):
    table = np.arange(6.0).reshape(3, 2)
    assert read(saved(np.save, table)).values.tolist() == table.tolist()
    assert read(saved(np.save, table), column="2").values.tolist() == [1, 3, 5]
    assert read(saved(np.savez, only=table)).values.shape == (3, 2)
    assert read(saved(np.savez_compressed, a=table, B=[7]), column="b").values.tolist() == [7]
    with pytest.raises(InputError, match="2 numeric arrays: 'a', 'b'"):
        read(saved(np.savez, a=table, b=table))
    with pytest.raises(InputError, match="not an array of numbers"):
        read(saved(np.save, np.array([{}], dtype=object)))


def test_a_workbook_is_refused(read):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    with pytest.raises(InputError, match="Save the numbers as CSV"):
        read(buffer.getvalue())


def test_size_limits(read, tmp_path, monkeypatch):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(data.MAX_BYTES + 1)  # sparse: it takes no room
    with pytest.raises(InputError, match="The limit is 1 GB"):
        data.read(str(tmp_path / "huge"))
    monkeypatch.setattr(data, "MAX_BYTES", 10_000)
    with pytest.raises(InputError, match="unpacked"):
        read(saved(np.savez_compressed, np.zeros(10_000)))


@settings(max_examples=120, derandomize=True, deadline=None)
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=8),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("\t", "."), (",", ",")]),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([0, 1]),
)
def test_what_pandas_writes_is_read_exactly(tmp_path_factory, values, marks, end, quoting):
    file = tmp_path_factory.getbasetemp() / "table.csv"
    table = pd.DataFrame({"name": "a b", "x": [0.5, *values], "count": 3})
    table.to_csv(file, sep=marks[0], decimal=marks[1], lineterminator=end, quoting=quoting)
    assert data.read(str(file), "x").values.ravel().tolist() == [0.5, *values]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.text('0123,.;\t "\n\n\n#ea-', max_size=40), st.sampled_from([None, "1", "2", "a"]))
def test_any_text_gives_numbers_or_a_refusal(tmp_path_factory, text, column):
    file = tmp_path_factory.getbasetemp() / "any.txt"
    file.write_text(text)
    try:
        values = data.read(str(file), column).values
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert not np.isinf(values).any()
