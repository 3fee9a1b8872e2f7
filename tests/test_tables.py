import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gmdist import GmdistError
from gmdist.arrays import read_numbers
from gmdist.csv_table import read_csv

CLEAN = [[1.5, -2], [1e6, 0.25]]


@pytest.mark.parametrize(
    "text",
    [
        "1.5,-2\n1e6,0.25",
        "\ufeffa,b\r\n1.5,-2\r\n1000000,.25\r\n",
        "a;b\n1,5;-2\n\n;\n1,0E+06;0,25\n",
        "1.5\t-2\n1e6\t0.25\n",
        "# made by numpy\n 1.5   -2\n1e6 0.25\n",
        'sep=,\n"a, x","b"\n"1,5","−2"\n"1000000","0,25"\n',
        ",0,1\n0,1.5,-2\n1,1e6,0.25\n",
        "a, b,\n1.5, -2,\n1e6, 0.25,\n",
    ],
)
def test_files_as_people_save_them(text, tmp_path):
    (tmp_path / "x.csv").write_bytes(text.encode())
    np.testing.assert_array_equal(read_numbers(tmp_path / "x.csv"), CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,5\n2,25\n", "may be two numbers or one with a decimal comma"),
        ("a;b\n1.234,5;2\n", "line 2, column 'a'"),
        ("a\tb\n1,234\t2\n", "thousands separator"),
        ("a,b\n1.5,\n2,3\n", "line 2, column 'b' is blank"),
        ("x\n1.5\n\n2.5\n3.5\n", "line 3 is blank"),
        ("x\n\n1.5\n2.5\n", "line 2 is blank"),
        ("nan\n1.5\n2.5\n", "line 1, column 1: 'nan'"),
        ("1.5\n#N/A\n2.5\n", "line 2, column 1: '#N/A'"),
        ("1.5,2\n3\n", "line 2 has 1 fields"),
        ("0,1\n1.5,2.5\n", "column numbers or data"),
        ("a,b\n", "no rows"),
    ],
)
def test_ambiguous_and_broken_files_name_the_cause(text, message, tmp_path):
    (tmp_path / "x.csv").write_text(text)
    with pytest.raises(GmdistError, match=message):
        read_numbers(tmp_path / "x.csv")


@given(st.integers(1, 3), st.sampled_from([",.", ";,", "\t.", "\t,"]), st.booleans(), st.integers(0, 99))
def test_what_pandas_writes_is_read_or_refused_but_never_misread(tmp_path_factory, columns, marks, header, seed):
    values, path = (
        np.random.default_rng(seed).standard_normal((4, columns)),
        tmp_path_factory.mktemp("t") / "x.csv",
    )
    pd.DataFrame(values).add_prefix("x").to_csv(path, sep=marks[0], decimal=marks[1], header=header, index=False)
    if columns == 1 and marks[1] == "," and not header:
        with pytest.raises(GmdistError, match="decimal comma"):
            read_numbers(path)
    else:
        np.testing.assert_array_equal(read_numbers(path), values)


def test_a_broken_npy_file_is_named(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(100))
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes()[:200])
    with pytest.raises(GmdistError, match=r"x\.npy: cannot be read"):
        read_numbers(tmp_path / "x.npy")


FIELDS = ["1.5", "-2", "3e-2", "", "1,5", "1,234", "1.234", "nan", "1_0", "x", "#", '"4"', " 5 ", "−1", "0x1", "1e999"]


@settings(max_examples=300)
@given(st.sampled_from(",;\t |"), st.integers(1, 2), st.booleans(), st.sampled_from(FIELDS[:3]), st.data())
def test_a_long_file_reads_as_its_whole_table_does(tmp_path_factory, mark, columns, header, usual, data):
    rows = [["a", "b"][:columns]] * header + [[usual] * columns for _ in range(25)]
    for line in data.draw(st.lists(st.sampled_from([0, 1, 18, 19, 20, 23, -1]), max_size=2)):
        rows[line] = data.draw(st.lists(st.sampled_from(FIELDS), min_size=columns, max_size=columns + 1))
    path = tmp_path_factory.getbasetemp() / "long.csv"
    path.write_text("".join(mark.join(row) + "\n" for row in rows))

    def outcome(read):
        try:
            return read().tolist()
        except GmdistError as error:
            return str(error)

    assert outcome(lambda: read_numbers(path)) == outcome(lambda: read_csv(path).numbers())
