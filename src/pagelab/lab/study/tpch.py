"""TPC-H: data from tpchgen-cli, and query texts that are fetched at run time and never kept in pagelab."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from pagelab.base.processes import start_process
from pagelab.errors import PagelabError, Refused
from pagelab.server import Connection
from pagelab.text.user_files import read_user_text

_EXTRA_HINT = 'Install pagelab with its "tpch" extra'
_CHUNK_BYTES = 1 << 20

_TABLES = {
    "region": "r_regionkey int, r_name char(25), r_comment varchar(152)",
    "nation": "n_nationkey int, n_name char(25), n_regionkey int, n_comment varchar(152)",
    "supplier": """s_suppkey int, s_name char(25), s_address varchar(40), s_nationkey int, s_phone char(15),
        s_acctbal numeric(15,2), s_comment varchar(101)""",
    "customer": """c_custkey int, c_name varchar(25), c_address varchar(40), c_nationkey int,
        c_phone char(15), c_acctbal numeric(15,2), c_mktsegment char(10), c_comment varchar(117)""",
    "part": """p_partkey int, p_name varchar(55), p_mfgr char(25), p_brand char(10), p_type varchar(25),
        p_size int, p_container char(10), p_retailprice numeric(15,2), p_comment varchar(23)""",
    "partsupp": """ps_partkey int, ps_suppkey int, ps_availqty int, ps_supplycost numeric(15,2),
        ps_comment varchar(199)""",
    "orders": """o_orderkey bigint, o_custkey int, o_orderstatus char(1), o_totalprice numeric(15,2),
        o_orderdate date, o_orderpriority char(15), o_clerk char(15), o_shippriority int,
        o_comment varchar(79)""",
    "lineitem": """l_orderkey bigint, l_partkey int, l_suppkey int, l_linenumber int,
        l_quantity numeric(15,2), l_extendedprice numeric(15,2), l_discount numeric(15,2),
        l_tax numeric(15,2), l_returnflag char(1), l_linestatus char(1), l_shipdate date, l_commitdate date,
        l_receiptdate date, l_shipinstruct char(25), l_shipmode char(10), l_comment varchar(44)""",
}


def load_tables(connection: Connection, scale: float, tables: Iterable[str] = tuple(_TABLES)) -> None:
    """Create and fill the tables. The workload file creates their indexes."""
    generator = generator_program()
    for table in tables:
        command = [generator, "csv", "--scale-factor", str(scale), "--tables", table, "--stdout", "--quiet"]
        with start_process(command, stdout=subprocess.PIPE) as process, connection.transaction():
            assert process.stdout is not None
            connection.execute(f"CREATE TABLE {table} ({_TABLES[table]})")
            with connection.cursor().copy(f"COPY {table} FROM STDIN (FORMAT csv, HEADER, FREEZE)") as copy:
                while chunk := process.stdout.read(_CHUNK_BYTES):
                    copy.write(chunk)
        if process.returncode != 0:
            raise PagelabError(f"tpchgen-cli could not make the table {table}", hint="Check the scale.")


def generator_program() -> str:
    found = shutil.which("tpchgen-cli", path=Path(sys.executable).parent) or shutil.which("tpchgen-cli")
    if not found:
        raise Refused("TPC-H data needs tpchgen-cli", hint=f"{_EXTRA_HINT}.")
    return found


def query_texts(directory: str) -> dict[str, str]:
    """Return the text of each query by its case name, q1 to q22."""
    generator_program()
    numbered = _from_directory(Path(directory)) if directory else _from_duckdb()
    return {f"q{number}": numbered[number] for number in sorted(numbered)}


def _from_directory(directory: Path) -> dict[int, str]:
    matches = ((re.fullmatch(r"\D*(\d+)\.sql", path.name), path) for path in directory.glob("*.sql"))
    texts = {int(match[1]): read_user_text(path, "query file") for match, path in matches if match}
    if not texts:
        raise Refused(f'"{directory}" holds no query', hint="Name the files like 1.sql or q01.sql.")
    return texts


def _from_duckdb() -> dict[int, str]:
    package = find_spec("duckdb_extension_tpch")
    if package is None or package.origin is None or find_spec("duckdb") is None:
        hint = f"{_EXTRA_HINT}, or name a directory of your own: --workload tpch:queries=DIR"
        raise Refused("the TPC-H queries are not installed", hint=hint)
    import duckdb

    extension = Path(package.origin).parent / f"extensions/v{duckdb.__version__}/tpch.duckdb_extension"
    if not extension.exists():
        raise Refused("duckdb and duckdb-extension-tpch differ in version", hint=f"{_EXTRA_HINT}.")
    with duckdb.connect(config={"threads": 1, "autoinstall_known_extensions": False}) as connection:
        connection.load_extension(str(extension))
        return dict(connection.execute("SELECT query_nr, query FROM tpch_queries()").fetchall())
