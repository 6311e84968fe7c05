"""COPY in a workload, on real servers."""

import gzip
import tracemalloc

import pytest

from pagelab.errors import Refused

TABLE = "CREATE TEMP TABLE IF NOT EXISTS t (n int, note text); TRUNCATE t;\n"
SUM = "SELECT sum(n + length(note)) AS total FROM t;\n"
ROWS = 'n,note\n100,größe\n200,"a,b"\n'


def test_files_are_read_as_people_save_them(compare, lab):
    (lab / "w").mkdir()
    saved = {
        "plain.csv": ROWS.encode(),
        "windows.csv": ROWS.partition("\n")[2].replace("\n", "\r\n").encode("utf-8-sig"),
        "wide.csv": ROWS.replace("\n", "\r\n").encode("utf-16"),
        "packed.csv.gz": gzip.compress(ROWS.rstrip().encode()),
    }
    script = TABLE + "".join(
        f"\\copy t from {name} csv {'' if 'win' in name else 'header'}\n" for name in saved
    )
    script += "\\copy t to 'plain.csv' (FORMAT binary)\n\\copy t from 'plain.csv' (FORMAT binary)\n"
    script += "COPY t FROM stdin;\n1000\tit's\n\\.\n" + SUM + "COPY t FROM stdin;\n1\tunended"
    files = {f"w/{name}": content for name, content in saved.items()}
    files["w/load.sql"] = script.replace("\n", "\r\n").encode("utf-8-sig")
    [result] = compare(files=files, metric="total").results
    assert result.on_variant.value == 2 * 4 * 308 + 1004
    assert result.on_variant.counters["copy_rows"] == 3 * 8 + 2
    assert (lab / "w/plain.csv").read_bytes() == saved["plain.csv"]


def test_a_bad_row_is_named_by_its_line(compare, lab):
    files = {
        "inline.sql": TABLE + "COPY t FROM stdin;\n1\ta\nx\tb\n\\.\n",
        "file.sql": TABLE + "\\copy t from rows.csv csv header\n",
        "rows.csv": ROWS + "3\n",
    }
    inline, file = (failure.cause for failure in compare(files=files).failures)
    assert inline == 'inline.sql:4: ERROR: invalid input syntax for type integer: "x"'
    assert file == f'file.sql:2: in line 4 of {lab}/rows.csv: ERROR: missing data for column "note"'


def test_other_data_is_another_run_and_other_loaded_data(compare, lab):
    workload = "setup = '''CREATE TABLE t (n int, note text);\n\\copy t from rows.csv csv header'''\n"
    (lab / "w.toml").write_text(workload + f"run = '''{SUM}'''\nmetric = 'total'")
    [result] = compare(files={"rows.csv": ROWS}, workloads="w.toml", out="run").results
    assert result.on_baseline.value == 308
    with pytest.raises(Refused, match="differs from this one in its workloads"):
        compare(files={"rows.csv": ROWS + "1,x\n"}, workloads="w.toml", out="run")
    assert compare(workloads="w.toml").results[0].on_baseline.value == 310


def test_a_large_file_is_streamed(compare, lab):
    with (lab / "large.txt").open("w") as file:
        file.writelines(f"{n}\t{'x' * 1000}\n" for n in range(24_000))
    script = TABLE + "\\copy t from large.txt WHERE n < 5\n"
    tracemalloc.start()
    try:
        [result] = compare(files={"load.sql": script}, ignore_rows=True).results
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.on_variant.counters["copy_bytes"] == (lab / "large.txt").stat().st_size > 1.5 * peak_bytes
