"""A fully resolved workload: the data that it needs and the operation that is timed."""

from dataclasses import dataclass, field
from typing import Literal

from pagelab.text.sql_scripts import Statement

FileKind = Literal["sql", "pgbench", "replay"]
Kind = Literal[FileKind, "log"]
LOAD_KINDS = ("pgbench", "log")  # A sample of these holds many transactions.
LogFormat = Literal["jsonlog", "csvlog", "stderr"]
Generator = Literal["", "pgbench", "tpch"]
Point = dict[str, str]  # This maps each sweep to one of its values.


def label_of(name: str, case: str, point: Point | None = None) -> str:
    values = (f"{axis}={value}" for axis, value in (point or {}).items())
    return " ".join([f"{name}:{case}" if case else name, *values])


@dataclass(frozen=True)
class Dataset:
    """How to make a workload's data. The steps run in the order of these fields."""

    cluster: str = ""
    database: str = ""
    generator: Generator = ""
    scale: float = 0
    setup: tuple[Statement, ...] = ()
    setup_file: str = ""
    settle: bool = True
    then_crash_after: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class StatementLog:
    files: tuple[str, ...]  # The oldest comes first.
    format: LogFormat
    prefix: str
    zone: str
    digest: str
    writes: bool = False  # This and the next two are judged by its first statements.
    has_whole_seconds: bool = False
    has_only_slow_statements: bool = False
    skips_what_is_held: bool = True
    may_reach_outside: bool = False


@dataclass(frozen=True)
class Workload:
    name: str
    case: str
    kind: Kind
    dataset: Dataset
    run: tuple[Statement, ...] = ()  # Statements; for pgbench, whole scripts.
    before: tuple[Statement, ...] = ()
    check: tuple[Statement, ...] = ()
    builtin: str = ""
    clients: int = 1
    transactions: int = 1
    direct_io: bool = False
    expect_plan: str = ""
    metrics: tuple[str, ...] = ()  # Each is a column, perhaps with a suffix such as ":higher".
    measures: tuple[str, ...] = ()  # Those that --measure names.
    settings: dict[str, str] = field(default_factory=dict)
    sort_rows: int = 0  # This and the next describe the input of the workload's sort, for the forecast.
    sort_tuple_bytes: int = 0
    point: Point = field(default_factory=dict)
    is_forecast_point: bool = False
    is_counted: bool = False  # Its instructions are counted, and nothing else is measured.
    steady: bool = False
    memory: str = ""  # The value of --memory.
    log: StatementLog | None = None
    # The rest is for pgbench.
    is_sliced: bool = False  # Its clients run throughout a round. Otherwise they run in bursts.
    weights: tuple[int, ...] = ()  # A mix has one for each script.
    protocol: str = ""
    connect: bool = False
    rate: float = 0  # Transactions a second, or 0 for as many as the server can do.
    max_tries: int = 1
    variables: dict[str, str] = field(default_factory=dict)
    standby: Literal["", "async", "sync"] = ""

    @property
    def follows_the_wall_clock(self) -> bool:
        """Tell whether stopping a side would distort it, as with a schedule of arrivals or a lag."""
        return bool(self.rate or self.standby)

    @property
    def is_continuous(self) -> bool:
        """Tell whether it can keep a server busy without a break, as --steady needs."""
        return self.is_sliced or self.kind == "log"

    @property
    def label(self) -> str:
        label = label_of(self.name, self.case, self.point)
        return f"{label} (instructions)" if self.is_counted else label
