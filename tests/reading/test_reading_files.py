"""Files as people save them give the frame's rows, or a message that names the cause."""

import bz2
import gzip
import io
import lzma
import subprocess
import sys
import threading
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from data_support import SHARED, assert_same, columns, encoded, read, sparse, table, whole

from polyak.errors import InputError
from polyak.features.dataset import Roles
from polyak.features.load import load, restore_encoding
from polyak.io.files import content as file_content
from polyak.io.files.paths import expand
from polyak.io.read import read_batches

FRAME = table(4000)
CSV = FRAME.write_csv()


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """Writes a file, which is then read in many chunks."""
    monkeypatch.setattr(file_content, "CHUNK_BYTES", 30_000)

    def save(content, name="data"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def written(write, **options):
    buffer = io.BytesIO()
    write(buffer, **options)
    return buffer.getvalue()


def zipped(buffer):
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data.csv", CSV)


ARCHIVES = {
    "gzip": gzip.compress(CSV.encode()),
    "zstd": pa.compress(CSV.encode(), "zstd", asbytes=True),
    "bzip2": bz2.compress(CSV.encode()),
    "xz": lzma.compress(CSV.encode()),
    "zip": written(zipped),
    "parquet": written(FRAME.write_parquet, row_group_size=1500),
    "arrow": written(FRAME.write_ipc),
    "arrow stream": written(FRAME.write_ipc_stream),
}
SPELLINGS = {
    "plain": CSV,
    "tabs": FRAME.write_csv(separator="\t"),
    "decimal commas": FRAME.write_csv(separator=";", decimal_comma=True, date_format="%d.%m.%Y"),
    "quoted decimal commas": FRAME.write_csv(decimal_comma=True),
    "all quoted": FRAME.write_csv(quote_style="always"),
    "spaces before quotes": FRAME.write_csv(quote_style="non_numeric").replace(",", ", "),
    "spaces": CSV.replace(",", " , "),
    "Windows": "\ufeff" + CSV.replace("\n", "\r\n"),
    "old Mac": CSV.replace("\n", "\r"),
    "blank columns": CSV.replace("\n", "," * 9 + "\n"),
    "JSON lines": FRAME.write_ndjson(),
    "blank rows": CSV.replace("yes\n", "yes\n\n") + "\n\n",
    "empty cells for rows": CSV.replace("yes\n", "yes\n,,,,,,\n"),
    "titles": "Sales, by city\n\nExported today,,,,,,\n" + CSV,
    "no last line end": CSV.rstrip(),
    "trailing separator": CSV.replace("\n", ",\n"),
    "NA": FRAME.write_csv(null_value="NA"),
    "question marks": FRAME.write_csv(null_value="?").replace("true", "TRUE"),
    "American dates": FRAME.write_csv(date_format="%m/%d/%Y"),
    "text in Parquet": written(FRAME.cast({"day": pl.String, "member": pl.String}).write_parquet),
}


@pytest.mark.parametrize("form", [*ARCHIVES, *SPELLINGS])
def test_every_form_gives_the_rows_of_the_frame(saved, form):
    assert_same(read(saved({**ARCHIVES, **SPELLINGS}[form])), read(FRAME))


@pytest.mark.parametrize("form", ARCHIVES)
def test_a_truncated_file_is_refused(saved, form):
    with pytest.raises(InputError, match=r"cut\b.*truncated"):
        read(saved(ARCHIVES[form][: len(ARCHIVES[form]) * 3 // 4], "cut"))


@pytest.mark.parametrize(
    ("form", "padding"),
    [
        ("gzip", 512),
        ("bzip2", 0),
        ("bzip2", 512),
        ("xz", 0),
        ("xz", 4),
        ("xz", 20_000),
        ("zstd", 0),
        ("arrow stream", 0),
    ],
)
def test_every_part_of_a_joined_file_is_read(saved, form, padding):
    assert_same(read(saved((ARCHIVES[form] + bytes(padding)) * 3)), read(pl.concat([FRAME] * 3)))


@pytest.mark.parametrize("form", ["gzip", "bzip2", "xz", "zstd", "arrow stream"])
def test_a_later_part_that_cannot_be_read_is_refused(saved, form):
    part = ARCHIVES[form]
    for later in (part[:4] + b"damaged!" * 4 + part[36:], CSV.encode()):
        with pytest.raises(InputError, match="damaged"):
            read(saved(part + later))


def test_files_that_cannot_be_joined_are_refused(saved):
    for form in ("parquet", "arrow"):
        with pytest.raises(InputError, match="joined end to end"):
            read(saved(ARCHIVES[form] * 2))
    with pytest.raises(InputError, match="columns or types differ"):
        read(saved(ARCHIVES["arrow stream"] + written(FRAME[:, ::-1].write_ipc_stream)))


@pytest.mark.parametrize("stray", ["", '5" disk,1\n'])
def test_quoted_line_breaks_across_chunks(saved, stray):
    dataset = read(saved("note,y\n" + (stray + '"one\n""two"",\nthree",2\n') * 9000))
    assert dataset.encoding.names() == ['note=5" disk'] * bool(stray) + ['note=one\n"two",\nthree']
    assert dataset.source.size == 9000 * (1 + bool(stray))


def test_dressed_numbers(saved):
    values = ["$1,234.50", "(20)", "7-", "−3", "$.125", "1 000", "1e3", "-"]
    dataset = read(saved("x;y\n" + "".join(f"{value};1\n" for value in values)))
    assert columns(dataset)["x"][:-1] == [1234.5, -20, -7, -3, 0.125, 1000, 1000]
    assert columns(read(saved("x;y\n1.234;0,5\n2.000;1\n")))["x"] == [1234, 2000]


def test_columns_that_start_empty_or_gain_gaps_and_levels_late(saved):
    late = 30_000
    frame = pl.DataFrame(
        {
            "x": [None] * late + [2.5, 3.5],
            "c": [None] * late + ["b", "a"],
            "z": [1] * late + [None, 4],
            "y": ["q"] * late + ["p", "q"],
        }
    )
    assert_same(read(saved(frame.write_csv(null_value="NA"))), read(frame))


ROWS = "a,b,y\n" + "1,u,0\n" * 20_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ROWS + "1,u\n1,u,0\n", "row 20001 of .*data has 2 fields, but the header has 3"),
        (ROWS + '1,"u,v"\n', "row 20001 of .*data has 2 fields"),
        (ROWS + "1,u,0,9\n", "row 20001 of .*data has 4 fields"),
        (ROWS + '1,"u,0\n1,u,0\n', "row 20001 of .*data opens a quote"),
        (ROWS + '1,"u,0\n1,"u",0\n', "row 20001 of .*data opens a quote"),
        (ROWS + "one,u,0\n", "'a' has 'one' in row 20001 of .*data.*categorical"),
        (ROWS + "1,u,yes\n", "'y' has 'yes' in row 20001"),
        (ROWS + "1e999,u,0\n", "'a' has inf in row 20001"),
        ("x;y\n1,234;1\n2,345;0\n", "decimals or thousands"),
        ("a,b,y\n1,1,2,3\n2,1,2,3\n3,1,2,3\n", "header of .* has 3 fields, but its rows have 4"),
        ("a,a,y\n1,2,3\n", "two columns named 'a'"),
        ("c,y\nZürich,1\n".encode("latin-1"), "not UTF-8"),
        (ROWS.encode() + "1,ü,0\n".encode("latin-1"), "not UTF-8"),
        (",".join(f"c{k}" for k in range(50_001)), "limit is 50,000"),
        ("a,y\n" + "1" * (9 << 20), "longer than the limit"),
        ('[{"a": 1, "y": 2}]\n', "JSON document"),
        ("", "is empty"),
        ("a,y\n", "no rows"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "bytes",
)
def test_faults_are_named(saved, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(content))
    assert not [thread for thread in threading.enumerate() if thread.name == "polyak-read"]


def test_a_late_change_of_type_can_be_settled_either_way(saved):
    path = saved(ROWS + "one,u,0\n")
    assert read(path, categorical=["a"]).encoding.names() == ["a=1", "a=one", "b=u"]
    assert read(path, numeric=["a"]).encoding.names() == ["a", "a=(missing)", "b=u"]


def test_lists_patterns_and_folders(saved, tmp_path):
    files = [
        saved(FRAME[:1000].write_csv(), "part0.csv"),
        saved(gzip.compress(FRAME[1000:2000, ::-1].write_csv(separator=";").encode()), "part1.csv.gz"),
        saved(written(FRAME[2000:].write_parquet), "part2.parquet"),
    ]
    saved("not data", "README.md")
    for data in (files, str(tmp_path / "part*"), tmp_path, iter(files)):
        assert_same(read(data), read(FRAME))
    progress = []
    load(files, Roles("y"), on_progress=lambda *report: progress.append(report))
    assert progress == sorted(progress)
    assert (progress[0][0], progress[-1]) == (1000, (4000, 1.0))
    with pytest.raises(InputError, match="short has no column 'city'"):
        read([files[0], saved(FRAME.drop("city").write_csv(), "short")])
    with pytest.raises(InputError, match="long has columns that earlier rows lack: 'more'"):
        read([files[0], saved(FRAME.with_columns(more=1).write_csv(), "long")])
    with pytest.raises(InputError, match="no file matches"):
        read(str(tmp_path / "*.tsv"))


def test_rotated_logs_are_read_oldest_first_and_each_skip_has_its_reason(saved, tmp_path):
    logs = ["a.csv-20241231.gz", "a.csv-20250101", "a.csv", "b.jsonl.10.gz", "b.jsonl.2.gz", "b.jsonl.1", "b.jsonl"]
    for name in [*logs, "a.csv.bak", "a.csv~", "b.jsonl.1.crc"]:
        saved("x", name)
    (tmp_path / "latest").symlink_to("a.csv")
    files, notes = expand([tmp_path])
    assert files == [str(tmp_path / name) for name in logs]
    assert notes[0].endswith("as not data: 'a.csv.bak', 'a.csv~', 'b.jsonl.1.crc'.")
    assert notes[1].endswith("as other names for files that are read: 'latest'.")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("early", "late"), [("13.5", "14,290"), ("0.5", "14,290"), ("13.125", "14,29")])
def test_a_decimal_mark_is_not_taken_from_a_file_with_another_separator(saved, early, late, order):
    files = [saved(f"x,y\n{early},1\n12,2\n", "early"), saved(f"x;y\n{late};3\n11;4\n", "late")]
    with pytest.raises(InputError, match="another separator"):
        read(files[::order])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("late", ['x,y\n"14,290",3\n11,4\n', "x;y\n14,290;3.5\n11;4\n"])
def test_a_decimal_mark_is_taken_from_files_with_the_same_separator(saved, late, order):
    files = [saved("x,y\n13.5,1\n12,2\n", "early"), saved(late, "late")]
    assert encoded(read(files[::order]).encoding, files[1]).max() == 14290


@pytest.mark.parametrize("form", ["gzip", "parquet"])
def test_standard_input(monkeypatch, form):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(ARCHIVES[form]))))
    assert_same(read("-"), read(FRAME))


def test_libraries_are_imported_only_when_needed(saved):
    script = f"""
import sys, numpy
from polyak.features.dataset import Roles
from polyak.features.load import load
load(numpy.eye(2), Roles([0, 1]))
assert "polars" not in sys.modules
load({str(saved(CSV))!r}, Roles("y"))
assert "pyarrow" not in sys.modules
load({str(saved(ARCHIVES["parquet"], "other"))!r}, Roles("y"))
assert "pandas" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_libsvm(saved):
    dataset = read(saved("# comment\n-1\n+1 3:2 1:0.5 \r\n\n-1\t2:1e1 # why\n"), None, weights=[1, 2, 3])
    block = whole(dataset)
    assert sparse(block.rows).toarray().tolist() == [[0, 0, 0], [0.5, 0, 2], [0, 10, 0]]
    assert (block.y.tolist(), block.weights.tolist()) == ([-1, 1, -1], [1, 2, 3])
    assert encoded(dataset.encoding, saved("1 1:4\n")).tolist() == [[4, 0, 0]]
    assert encoded(dataset.encoding, saved("1 2:4 9:1\n1 3:5\n")).tolist() == [[0, 4, 0], [0, 0, 5]]
    with pytest.raises(InputError, match="index 0"):
        encoded(dataset.encoding, saved("1 0:4\n"))


def test_libsvm_indices_from_zero_are_remembered(saved):
    encoding = restore_encoding(read(saved("1 0:1 2:1\n"), None).encoding.to_state())
    assert encoded(encoding, saved("1 1:7\n")).tolist() == [[0, 7, 0]]


@pytest.mark.parametrize(
    "line", ["1 2:x", "1 2", "1 -2:1", "1 2:1 2:3", "1,2 3:1", "1 qid:3 4:1", "1 2:nan", "1 999999999999:1", "3:1"]
)
def test_libsvm_faults_name_the_line(saved, line):
    with pytest.raises(InputError, match=r"line 20001 of .*data has"):
        read(saved("1 1:1\n" * 20_000 + line), None)


@pytest.mark.parametrize("options", [{"target": "y"}, {"target": [1]}, {"target": None, "drop": ["x0"]}])
def test_libsvm_refuses_what_cannot_apply(saved, options):
    with pytest.raises(InputError, match=r"names|named|own labels"):
        read(saved("1 1:1\n"), **options)


needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="the public data sets are not here")


@needs_shared
@pytest.mark.parametrize(
    ("name", "target", "separator"),
    [
        ("adult.csv.gz", "income", ","),
        ("adult-test.csv.gz", "income", ","),
        ("bank-full.csv.gz", "y", ";"),
        ("criteo-sample.csv.gz", "Label", ","),
        ("california-housing.csv.gz", "median_house_value", ","),
        ("winequality-red.csv.gz", "quality", ";"),
        ("winequality-white.csv.gz", "quality", ";"),
        ("freMTPL2freq.csv.gz", "ClaimNb", ","),
        ("beMTPL97.parquet", "nclaims", None),
    ],
)
def test_public_tables_match_pandas(name, target, separator):
    path = SHARED / name
    options = {"sep": separator, "float_precision": "round_trip", "skipinitialspace": True, "na_values": "?"}
    frame = pd.read_csv(path, **options) if separator else pd.read_parquet(path)
    assert_same(read(path, target), read(frame, target))


@needs_shared
@pytest.mark.parametrize("name", ["a9a", "a9a-test", "w8a", "imdb", "reuters-r8", "reuters-r8-test"])
def test_public_libsvm_files_match_scikit_learn(name):
    X, y = pytest.importorskip("sklearn.datasets").load_svmlight_file(SHARED / f"{name}.svm.gz")
    block = whole(read(SHARED / f"{name}.svm.gz", None))
    assert (sparse(block.rows) != X).nnz == 0
    np.testing.assert_array_equal(block.y, y)


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_the_folders_of_a_partitioned_table_are_columns(tmp_path, suffix):
    frame = FRAME.drop("day").with_columns(year=2020 + pl.col("count") % 3)
    root = tmp_path / "run=7" / "kind=trial"  # these never vary, so they are no features
    frame.write_parquet(root, partition_by=["city", "year"])
    files = sorted(root.rglob("*.parquet"))
    parts = list(map(pl.read_parquet, files))
    for file, part in zip(files, parts, strict=True):
        file.unlink()
        getattr(part.drop("city", "year"), f"write_{suffix}")(file.with_suffix(f".{suffix}"))
    for options in ({}, {"categorical": ["year"]}):
        dataset = read(root, **options)
        assert columns(dataset) == columns(read(pl.concat(parts), **options))
        np.testing.assert_array_equal(encoded(dataset.encoding, root), encoded(dataset.encoding, pl.concat(parts)))


def test_a_row_group_of_parquet_is_read_in_even_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("polyak.io.files.columnar.batch_rows", lambda _: 1900)
    FRAME.write_parquet(tmp_path / "one.parquet")
    assert [batch.frame.height for batch in read_batches(tmp_path / "one.parquet")] == [2001, 1999]


@pytest.mark.filterwarnings("ignore:levels not seen")
@pytest.mark.parametrize(("last", "rows"), [("Total,10,6", 4), ("TOTAL:,,1", 4), ("Total,2,1", 5)])
def test_a_closing_row_of_sums_is_no_observation(saved, last, rows):
    file = saved(f"firm,x,y\na,1,0\nb,2,1\na,3,2\nb,4,3\n{last}\n")
    dataset = read(file)
    assert dataset.source.size == rows
    assert "total" in dataset.notes[0]
    assert len(encoded(dataset.encoding, file)) == 5


def test_spaces_and_letters_of_other_widths_spell_the_same_level():
    spellings = ["New York", "New\u00a0York", "\uff2eew York", "m2", "m²"]
    dataset = read(pl.DataFrame({"city": spellings, "y": np.arange(5.0)}))
    assert dataset.encoding.names() == ["city=New York", "city=m2", "city=m²"]


def test_a_total_that_only_ends_a_chunk_is_an_ordinary_row(saved, monkeypatch):
    rows = "".join(f"firm{k % 7},{k % 5},{k % 3}\n" for k in range(10_000))
    start = f"firm,x,y\n{rows}Total,,1\n"
    monkeypatch.setattr(file_content, "CHUNK_BYTES", len(start) + 2)
    file = saved(start + rows)
    assert next(read_batches(file)).frame.height == 10_001
    assert read(file).source.size == 20_001
