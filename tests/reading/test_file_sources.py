"""Folders, tables with logs, workbooks, JSON lines and files with no header give the rows that their writers meant."""

import datetime
import io
import json
import os
import string
import struct
import sys
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from data_support import assert_same, columns, encoded, read, table, whole
from deltalake import DeltaTable, write_deltalake

import polyak
from polyak import InputError
from polyak.features.load import restore_encoding
from polyak.io.files import content

FRAME = table(60)
SMALL = pl.DataFrame({"x": [0.5, 1.5, 4.0], "y": [1.0, 0.0, 2.0]})

pytestmark = pytest.mark.filterwarnings("ignore::polyak.errors.UnusualValueWarning")


@pytest.fixture
def write(tmp_path):
    def write(name, data, encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(data, pl.DataFrame):
            data.write_parquet(path)
        else:
            path.write_bytes(data.encode(encoding) if isinstance(data, str) else data)
        return path

    return write


@pytest.mark.parametrize("pattern", ["", "/*", "/**", "/**/*"])
def test_a_folder_gives_its_committed_parts_and_names_the_rest(write, tmp_path, pattern):
    for name in ["_k=1/part-00000.snappy.parquet", "_k=2/000001_0", "_temporary/0/part-00002.parquet"]:
        write(f"t/{name}", SMALL)
    write("t/_k=1/part-00003.parquet", b"")
    write("t/_k=2/000002_0._COPYING_", SMALL)
    write("t/_SUCCESS", b"")
    write("t/README", "Exported nightly")
    dataset = read(f"{tmp_path}/t{pattern}")
    assert columns(dataset) == {"x": [0.5, 1.5, 4.0] * 2, "_k": [1] * 3 + [2] * 3}
    assert "'README'" in dataset.notes[0] and "'part-00003.parquet'" in dataset.notes[0]


def test_side_files_are_data_only_where_nothing_else_is(write, tmp_path):
    write("t/rows.json", SMALL.write_ndjson())
    assert_same(read(tmp_path / "t"), read(SMALL))
    write("t/0.part", SMALL[:2].write_csv())
    dataset = read(tmp_path / "t")
    assert dataset.source.size == 2 and "'rows.json'" in dataset.notes[0]
    assert read(str(write("_drafts/_a.csv", SMALL.write_csv())).replace("a.csv", "*")).source.size == 3


def test_links_are_followed_but_repeat_no_rows(write, tmp_path):
    write("t/monday/a.parquet", SMALL)
    (tmp_path / "t/tuesday").symlink_to(write("archive/a.parquet", SMALL).parent)
    (tmp_path / "t/latest").symlink_to("tuesday")
    (tmp_path / "t/monday/up").symlink_to("..")
    assert read(tmp_path / "t").source.size == 6
    (tmp_path / "t/wednesday").symlink_to("unmounted")
    with pytest.raises(InputError, match="wednesday"):
        read(tmp_path / "t")


def test_a_delta_table_gives_its_current_rows(tmp_path):
    frame = FRAME.with_columns(tags=pl.concat_list("count"), part=pl.col("count") % 3)
    write_deltalake(tmp_path, frame.with_columns(price=0.0), partition_by=["part"])
    write_deltalake(tmp_path, frame, mode="overwrite")
    DeltaTable(tmp_path).delete("count < 1000")
    found, expected = (columns(read(data, drop=["tags"])) for data in (tmp_path, frame.filter(pl.col("count") >= 1000)))
    assert list(found) == list(expected)
    np.testing.assert_allclose(*(sorted(zip(*side.values(), strict=True)) for side in (found, expected)))
    for inside in (tmp_path / "part=1", f"{tmp_path}/*/*.parquet"):
        with pytest.raises(InputError, match="Delta table"):
            read(inside)


def test_a_deletion_vector_hides_its_rows(tmp_path):
    write_deltalake(tmp_path, SMALL, configuration={"delta.enableDeletionVectors": "true"})
    bitmap = struct.pack("<IQIIIHHIHH", 1681511377, 1, 0, 12346, 1, 0, 1, 16, 0, 2)  # rows 0 and 2, by Delta's protocol
    z85 = string.digits + string.ascii_letters + ".-:+=^!/*?&<>()[]{}@%$#"
    inline = "".join(z85[word // 85**k % 85] for word in struct.unpack(">9I", bitmap) for k in (4, 3, 2, 1, 0))
    vector = {"storageType": "i", "pathOrInlineDv": inline, "sizeInBytes": len(bitmap), "cardinality": 2}
    (log,) = (tmp_path / "_delta_log").glob("*.json")
    actions = list(map(json.loads, log.read_text().splitlines()))
    next(action["add"] for action in actions if "add" in action)["deletionVector"] = vector
    log.write_text("\n".join(map(json.dumps, actions)))
    assert_same(read(tmp_path), read(SMALL[1]))


@pytest.mark.parametrize("inside", ["", "/data", "/data/*.parquet"])
def test_an_iceberg_table_is_refused_by_name(write, tmp_path, inside):
    write("data/a.parquet", SMALL)
    write("metadata/00001-ab.metadata.json", "{}")
    with pytest.raises(InputError, match="Iceberg"):
        read(f"{tmp_path}{inside}")


@pytest.mark.parametrize("save", ["to_parquet", "to_feather"])
def test_a_stored_index_is_a_column_only_when_named(tmp_path, save):
    getattr(SMALL.to_pandas().set_axis(pd.Index([7, 3, 3], name="shop")), save)(tmp_path / "a")
    dataset = read(tmp_path / "a")
    assert dataset.encoding.names() == ["x"] and "'shop'" in dataset.notes[0]
    assert columns(read(tmp_path / "a", numeric=["shop"]))["shop"] == [7, 3, 3]


@pytest.mark.parametrize("kind", [pa.month_day_nano_interval(), pa.list_view(pa.int8()), pa.list_(pa.int8())], ids=str)
def test_only_the_columns_in_use_need_a_usable_type(tmp_path, kind):
    odd = SMALL.to_arrow().append_column("odd", pa.array([(1, 2, 3)] * 3, kind))
    with pa.ipc.new_file(tmp_path / "a", odd.schema) as file:
        file.write_table(odd)
    for data in (odd, tmp_path / "a"):
        assert_same(read(data, drop=["odd"]), read(SMALL))
        assert encoded(read(SMALL).encoding, data).tolist() == [[0.5], [1.5], [4.0]]
        with pytest.raises(InputError, match=r"'odd'.*drop"):
            read(data)


def test_timestamps_that_polars_cannot_take_as_they_are(tmp_path):
    days = np.array([-200_000, 0, 2_000_000])
    for zone, options in [("-03:30", {}), (None, {"use_deprecated_int96_timestamps": True, "store_schema": False})]:
        when = pa.array(days * 86_400_000_000, pa.timestamp("us", zone))
        pq.write_table(pa.table({"when": when, "y": days}), tmp_path / "a", **options)
        assert columns(read(tmp_path / "a"))["when"] == days.tolist()


def test_json_lines_may_leave_out_keys_and_hold_what_python_writes(write, monkeypatch):
    monkeypatch.setattr(content, "CHUNK_BYTES", 1 << 16)
    rows = [{"x": k % 7, "y": k % 3, "log": [1] if k % 2 else {"a": "b"}} for k in range(3000)]
    rows += [{"y": 1, "x": float("nan"), "late": "u"}, {"late": "v", "y": 0}]
    dataset = read(write("a", "\n".join(map(json.dumps, rows))), drop=["log"])
    assert_same(dataset, read(pd.DataFrame(rows), drop=["log"]))
    assert encoded(dataset.encoding, write("b", "{}\n\n" + json.dumps(rows[0]))).shape[0] == 2
    with pytest.raises(InputError, match=r"row 2 of .*c is not"):
        read(write("c", '{"x": 1, "y": 2}\n{"x": 1,\n'))


def test_a_workbook_with_a_title_a_total_and_other_sheets(tmp_path):
    frame = pl.DataFrame({"code": ["007", "010", "007"], "dose": [1e-12, 0.1 + 0.2, 1.234], "y": [1, 5, 2]})
    frame = frame.with_columns(day=pl.Series([datetime.date(2024, 1, k) for k in (1, 2, 3)]))
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"default_date_format": "dd/mm/yy"}) as book:
        book.add_worksheet("Cover").write(0, 0, "Confidential")
        sheet = book.add_worksheet("Trial")
        for k, row in enumerate([["Doses"], [], frame.columns, *frame.rows(), ["Total", None, 8]], 1):
            sheet.write_row(k, 1, row)
        book.add_worksheet("Codes").write(0, 0, "text")
    dataset = read(tmp_path / "a.xlsx")
    assert columns(dataset) == {name: pytest.approx(v, rel=1e-15) for name, v in columns(read(frame)).items()}
    assert "'Codes'" in dataset.notes[0] and "is a total" in " ".join(dataset.notes)


def workbook(path, cells, formats, **options):
    with xlsxwriter.Workbook(path, options) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["x", "z", "y"])
        for k, (cell, form) in enumerate(zip(cells, formats, strict=True), 1):
            sheet.write(k, 0, cell, book.add_format({"num_format": form}))
            sheet.write_row(k, 1, [k * k, k / 3])
    return path


@pytest.mark.parametrize("date_1904", [False, True])
@pytest.mark.parametrize(
    ("cells", "formats", "expected"),
    [
        ([0.5, 0.25, 0], ["hh:mm"] * 3, [43200, 21600, 0]),
        ([0.001, 0.002, 1.5], ["mm:ss"] * 3, [86.4, 172.8, 129600]),
        ([0.5, 70, 0.25], ["[h]:mm", "[h]:mm", "h:mm"], [43200, 6048000, 21600]),
        ([0.5, 1.25, 0], ["[h]:mm", "[h]:mm", "General"], [43200, 108000, 0]),
        ([0.5, 1.5, "-"], ["[h]:mm"] * 3, [43200, 129600, 86400]),
        ([1e-12, 3e-12, "-"], ["General"] * 3, [1e-12, 3e-12, 2e-12]),
    ],
)
def test_times_in_a_workbook_are_seconds_and_numbers_keep_their_digits(tmp_path, cells, formats, expected, date_1904):
    path = workbook(tmp_path / "a.xlsx", cells, formats, date_1904=date_1904)
    assert columns(read(path))["x"] == pytest.approx(expected, rel=1e-12, abs=0)


@pytest.mark.parametrize("form", ["yyyy-mm-dd", "[h]:mm"])
def test_serial_numbers_among_the_dates_of_a_workbook_are_refused(tmp_path, form):
    path = workbook(tmp_path / "a.xlsx", [45000, 45001, 45002], [form, "General", form])
    with pytest.raises(InputError, match=r"'45001' in row 2 .* one format"):
        read(path)
    assert list(columns(read(path, drop=["x"]))) == ["z"]


@pytest.mark.parametrize("header", [None, False])
def test_a_file_with_no_header_predicts_with_or_without_its_target(write, header):
    dataset = read(write("a", "1,,u,8\n0,2.5,v,7\n1,3.5,u,9\n"), "column_1", header=header, drop=["column_4"])
    assert whole(dataset).y.tolist() == [1, 0, 1]
    encoding = restore_encoding(json.loads(json.dumps(dataset.encoding.to_state())))
    for text in ["0,4,v,7\n", "4,v,7\n", "column_3,column_2\nv,4\n"]:
        assert encoded(encoding, write("b", text)).tolist() == [[4, 0, 0, 1]]
    with pytest.raises(InputError, match="fit's files had 4"):
        encoded(encoding, write("b", "4,v\n"))


def test_numbers_in_the_first_row_are_names_only_where_they_look_it(write):
    encoding = read(np.eye(2), [0, 1]).encoding
    for top, rows in [("a,b", 1), ("0,1", 1), ("2023,2024", 1), ("3,1", 2), ("0.5,1", 2)]:
        assert len(encoded(encoding, write("a", f"{top}\n1.5,2.5\n"))) == rows
    with pytest.raises(InputError, match="`header`"):
        encoded(encoding, write("a", "0,1\n1,1\n"))
    assert len(encoded(encoding, write("a", "0,1\n1,1\n"), header=False)) == 2
    assert read(write("a", "2023,2024\n1,2\n3,5\n"), "2024").encoding.names() == ["2023"]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_the_layout_of_the_fit_holds_for_new_files(write, tmp_path, encoding):
    text = FRAME.write_csv(separator="^")
    polyak.fit(write("a", text, encoding), target="y", encoding=encoding, separator="^").save(tmp_path / "model")
    encoder = polyak.load(tmp_path / "model").encoding
    expected = encoded(encoder, FRAME)
    np.testing.assert_array_equal(encoded(encoder, write("b", text, encoding)), expected)
    np.testing.assert_array_equal(encoded(encoder, write("b", FRAME.write_csv()), encoding="utf-8"), expected)
    with pytest.raises(InputError, match="`encoding`"):
        read(tmp_path / "a", separator="^")


@pytest.mark.parametrize("option", [{"separator": ";"}, {"encoding": "latin-1"}, {"header": False}], ids=str)
def test_a_layout_is_refused_where_it_has_no_effect(write, option):
    for data, target in [(SMALL, "y"), (write("a", SMALL), "y"), (np.eye(2), [0, 1])]:
        with pytest.raises(InputError, match="no effect"):
            read(data, target, **option)


@pytest.mark.parametrize("option", [{"separator": "::"}, {"encoding": "klingon"}, {"encoding": "zip"}], ids=str)
def test_an_impossible_layout_is_refused(write, option):
    with pytest.raises(InputError, match=f"`{min(option)}` must"):
        read(write("a", SMALL.write_csv()), **option)


def test_quotes_in_a_tsv_are_text_unless_they_enclose_a_value(write):
    titles = ['"Heroes', "Low", 'Maxi 12"', '"Live" in Berlin']
    rows = "".join(f"{title}\t{k}\n" for k, title in enumerate([*titles, '"Low"'] * 3))
    assert_same(read(write("a", "c\ty\n" + rows)), read({"c": [*titles, "Low"] * 3, "y": range(15)}))
    frame = pl.DataFrame({"y": [1, 2, 3], "c": ["a\nb", "c\td", 'e"']})
    assert_same(read(write("b", frame.write_csv(separator="\t"))), read(frame))


@pytest.mark.parametrize("text", ["x\n\n1\n\n", 'x\r\n""\r\n1\r\n""\r\n', "x\nNA\n1,0\n \n"])
def test_a_single_column_keeps_its_gaps(write, text):
    assert encoded(read(SMALL).encoding, write("a", text)).tolist() == [[2], [1], [2]]


def test_a_level_called_total_is_predicted_like_any_other(write):
    encoding = read({"brand": ["Esso", "Total"], "x": [1.5, 9], "y": [0, 1]}).encoding
    assert encoded(encoding, write("a", "brand,x\nEsso,1\nEsso,2\nTotal,3\n"))[-1].tolist() == [3, 0, 1]


@pytest.mark.parametrize("order", [["code", "n", "y"], ["n", "code", "y"], ["y", "n", "code"]])
def test_leading_zeros_count_however_late_they_come(write, order):
    frame = pl.DataFrame({"code": ["94103"] * 999 + ["00501"], "n": [1, 20] * 500, "y": range(1000)})[order]
    assert read(write("a", frame.write_csv())).encoding.names() == ["n", "code=00501", "code=94103"]


def test_a_model_of_a_matrix_never_guesses_where_indices_start(write):
    encoding = read(np.eye(3), [0, 1, 2]).encoding
    assert encoded(encoding, write("a", "0 0:5 1:6\n")).tolist() == [[5, 6, 0]]
    assert encoded(encoding, write("a", "0 1:5 3:6\n")).tolist() == [[5, 0, 6]]
    with pytest.raises(InputError, match="may start at 0 or at 1"):
        encoded(encoding, write("a", "0 1:5 2:6\n"))


def zipped(*names):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in names:
            archive.writestr(name, SMALL.write_csv())
    return buffer.getvalue()


def with_directory_byte(archive, offset, value):
    at = archive.index(b"PK\x01\x02") + offset
    return archive[:at] + bytes([value]) + archive[at + 1 :]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (with_directory_byte(zipped("a.csv"), 8, 1), "encrypted"),
        (with_directory_byte(zipped("a.csv"), 10, 9), "not supported"),
        (zipped("a.csv", "b.csv"), "archive of 2 files"),
        (zipped("[Content_Types].xml", "word/document.xml"), "not a workbook"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600), "encrypted, damaged"),
        (b"SQLite format 3\0", "not UTF-8 text, Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_says_why(write, data, message):
    with pytest.raises(InputError, match=message):
        read(write("a", data))


def test_a_zip_on_a_pipe(monkeypatch):
    source, sink = os.pipe()
    os.write(sink, zipped("a.csv"))
    os.close(sink)
    with os.fdopen(source) as pipe:
        monkeypatch.setattr(sys, "stdin", pipe)
        assert_same(read("-"), read(SMALL))


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_codes_in_the_names_of_folders_keep_their_zeros(kind, tmp_path):
    for k, store in enumerate(["007", "7", "120"]):
        (folder := tmp_path / f"store={store}").mkdir()
        getattr(pl.DataFrame({"y": k + np.sin(np.arange(30))}), f"write_{kind}")(folder / f"part.{kind}")
    model = polyak.fit(tmp_path, target="y")
    assert model.names == ["store=7", "store=120"]
    np.testing.assert_allclose(model.coef, [1, 2])
