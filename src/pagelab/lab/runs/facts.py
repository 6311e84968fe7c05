"""The stored format of everything that a run keeps besides its samples and profiles.

Each field gives the name under which it is stored, so renaming a field leaves the format as it is. A new
field needs a default, which older runs get. Any other change needs a new RUN_VERSION, and a conversion of the
older versions in `RunStore`.
"""

import json
from dataclasses import asdict
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

RUN_VERSION = 2

Counters = dict[str, int | float]  # Integers stay integers in the JSON output.
Settings = dict[str, str]


def stored_as(name: str, default: object = ...) -> Any:
    return Field(default, alias=name)


def _as_list(metric: object) -> object:
    """Format 1 has a single metric, which is an empty text if there is none."""
    return ([metric] if metric else []) if isinstance(metric, str) else metric


class Stored(BaseModel):
    model_config = ConfigDict(populate_by_name=True, defer_build=True)

    @classmethod
    def of(cls, value: Any) -> Self:
        """Copy a dataclass. This fails if it has a field that the stored format does not know."""
        fields = json.loads(json.dumps(asdict(value)))
        stored = cls.model_validate(fields)
        assert stored.model_dump(mode="json") == fields, f"{cls.__name__} must store every field"
        return stored


class StoredDataset(Stored):
    cluster: str = stored_as("cluster")
    database: str = stored_as("database")
    generator: str = stored_as("generator")
    scale: float = stored_as("scale")
    setup: list[str] = stored_as("setup")
    setup_file: str = stored_as("setup_file")
    settle: bool = stored_as("settle")
    then_crash_after: list[str] = stored_as("then_crash_after")


class StoredWorkload(Stored):
    name: str = stored_as("name")
    case: str = stored_as("case")
    kind: str = stored_as("kind")
    dataset: StoredDataset = stored_as("dataset")
    run: list[str] = stored_as("run")
    before: list[str] = stored_as("before")
    check: list[str] = stored_as("check")
    builtin: str = stored_as("builtin")
    clients: int = stored_as("clients")
    transactions: int = stored_as("transactions")
    direct_io: bool = stored_as("direct_io")
    expect_plan: str = stored_as("expect_plan")
    metrics: Annotated[list[str], BeforeValidator(_as_list)] = stored_as("metric")
    measures: list[str] = stored_as("measures", [])
    settings: Settings = stored_as("settings")
    sort_rows: int = stored_as("sort_rows", 0)
    sort_tuple_bytes: int = stored_as("sort_tuple_bytes", 0)
    point: dict[str, str] = stored_as("point", {})
    is_forecast_point: bool = stored_as("is_forecast_point", False)
    is_counted: bool = stored_as("is_counted", False)
    steady: bool = stored_as("steady", False)
    memory: str = stored_as("memory", "")
    log: dict[str, Any] | None = stored_as("log", None)
    is_sliced: bool = stored_as("is_sliced", False)
    weights: list[int] = stored_as("weights", [])
    protocol: str = stored_as("protocol", "")
    connect: bool = stored_as("connect", False)
    rate: float = stored_as("rate", 0)
    max_tries: int = stored_as("max_tries", 1)
    variables: dict[str, str] = stored_as("variables", {})
    standby: str = stored_as("standby", "")


class StoredTuning(Stored):
    given: list[Settings] = stored_as("given")
    effective: list[Settings] = stored_as("effective")
    warnings: list[str] = stored_as("warnings")


class StoredAxis(Stored):
    name: str = stored_as("name")
    values: tuple[str, ...] = stored_as("values")
    positions: tuple[int | float, ...] = stored_as("positions")
    unit: Literal["bytes", "seconds", ""] = stored_as("unit")
    is_setting: bool = stored_as("is_setting")


class StoredSeriesStep(Stored):
    variant: str = stored_as("variant")
    previous: str = stored_as("previous")
    title: str = stored_as("title")


class StoredFailure(Stored):
    variant: str = stored_as("variant")
    cause: str = stored_as("cause")
    log: str = stored_as("log")


class StoredCommit(Stored):
    commit: str = stored_as("commit")
    tree: str = stored_as("tree")
    subject: str = stored_as("subject")
    is_merge: bool = stored_as("is_merge")


class KeptFile(Stored):
    """A file in the run's directory `inputs`, where its name is its digest."""

    name: str = stored_as("name")
    digest: str = stored_as("digest")
    subject: str = stored_as("subject", "")
    is_executable: bool = stored_as("is_executable", False)


class KeptSource(Stored):
    """What source= meant: a commit that is upstream, local commits and uncommitted changes. Or a tarball."""

    repository: str = stored_as("repository", "")
    commit: str = stored_as("commit", "")
    upstream: str = stored_as("upstream", "")
    local_commits: int = stored_as("local_commits", 0)
    commits: list[KeptFile] = stored_as("commits", [])  # Several commits may be one diff.
    uncommitted: KeptFile | None = stored_as("uncommitted", None)
    left_out: list[str] = stored_as("left_out", [])
    tarball: str = stored_as("tarball", "")
    tarball_sha256: str = stored_as("tarball_sha256", "")
    problem: str = stored_as("problem", "")  # Why the local commits could not be kept.


class KeptExtension(Stored):
    name: str = stored_as("name")
    files: list[KeptFile] = stored_as("files")
    left_out: list[str] = stored_as("left_out", [])


class KeptBuild(Stored):
    source: KeptSource | None = stored_as("source", None)
    patches: list[KeptFile] = stored_as("patches", [])
    extensions: list[KeptExtension] = stored_as("extensions", [])
    problem: str = stored_as("problem", "")  # Why not all of these could be kept.


class KeptWorkload(Stored):
    file: KeptFile = stored_as("file")
    choices: str = stored_as("choices", "")  # What follows its name in --workload.


class Inputs(Stored):
    """The user's files as they were when the run began."""

    builds: list[KeptBuild] = stored_as("builds", [])  # There is one for each variant.
    workloads: list[KeptWorkload] = stored_as("workloads", [])
    problem: str = stored_as("problem", "")  # Why the workloads could not be kept.
    setup: KeptFile | None = stored_as("setup", None)
    why_no_setup: str = stored_as("why_no_setup", "")


class Observation(Stored):
    """What an operation did on one side, in an untimed run on fresh data."""

    seconds: float = stored_as("seconds")  # This includes its `before` statements.
    writes: bool = stored_as("writes")
    is_repeatable: bool = stored_as("is_repeatable", True)
    latency_seconds: float = stored_as("latency_seconds", 0)  # A client's time for each transaction.
    plan: str = stored_as("plan", "")
    counters: Counters = stored_as("counters", {})
    overridden_settings: list[str] = stored_as("overridden_settings", [])  # The workload SETs these.
    database_settings: Settings = stored_as("database_settings", {})  # ALTER DATABASE or ROLE set these.


class Survey(Stored):
    """What the untimed runs of a workload showed on all sides."""

    observations: list[Observation] = stored_as("observations")
    can_rotate: bool = stored_as("can_rotate")  # Whether the sides can swap data directories.
    warnings: list[str] = stored_as("warnings")
    recounts: list[list[Counters]] | None = stored_as("recounts", None)  # The first release made none.

    @property
    def writes(self) -> bool:
        return any(observation.writes for observation in self.observations)

    @property
    def is_repeatable(self) -> bool:
        return all(observation.is_repeatable for observation in self.observations)

    @property
    def turn_seconds(self) -> float:
        return sum(observation.seconds for observation in self.observations)


class Facts(Stored):
    """Each field is one row of the table `facts`. Mappings are by workload label, unless noted."""

    # The keys within these three are documented, as those of a study file and of the JSON output.
    study: dict[str, Any] = stored_as("study", {})
    environment: dict[str, Any] = stored_as("environment", {})
    variants: list[dict[str, Any]] = stored_as("variants", [])
    seed: int = stored_as("seed", 0)
    binaries: list[str] = stored_as("binaries", [])
    workloads: dict[str, StoredWorkload] = stored_as("workloads", {})
    cluster: str | None = stored_as("cluster", None)  # This and the next hold digests of the user's data.
    setup_file: list[str] | None = stored_as("setup_file", None)
    inputs: Inputs | None = stored_as("inputs", None)
    series: list[StoredSeriesStep] = stored_as("series", [])
    sweeps: list[StoredAxis] = stored_as("sweeps", [])
    forecasts: dict[str, list[Counters]] = stored_as("forecasts", {})
    tunings: dict[str, StoredTuning] = stored_as("tunings", {})
    surveys: dict[str, Survey] = stored_as("surveys", {})
    turn_counts: dict[str, tuple[int, int]] = stored_as("paces", {})  # Warm-up turns, then timed turns.
    failures: dict[str, StoredFailure] = stored_as("failures", {})
    warnings: dict[str, str] = stored_as("warnings", {})  # The key is the warning's topic.
    profile_warnings: list[str] = stored_as("profile_warnings", [])
    hosts: dict[str, dict[str, Any]] = stored_as("hosts", {})  # The environment, by host name.
    moments_passed: int = stored_as("moments_passed", 0)  # How many of the planned moments are over.
    looks: dict[str, list[int]] = stored_as("looks", {})  # The rounds that a workload had at each look.
    decided: list[str] = stored_as("decided", [])  # These workloads ended at their last look.
    is_complete: bool = stored_as("is_complete", False)
    # Only a bisection and its steps have the rest.
    commits: list[StoredCommit] = stored_as("commits", [])
    has_steps: bool = stored_as("has_steps", False)
    steps: dict[str, dict[str, str]] = stored_as("steps", {})  # Each has a purpose and two commits.
    skipped: dict[str, str] = stored_as("skipped", {})  # This maps a skipped commit to the reason.
    comparisons: int | None = stored_as("comparisons", None)  # How many a step's intervals are corrected for.

    def differing_input(self, new: "Facts") -> str | None:
        """Name the first input that differs. The rounds of different inputs must never be pooled."""
        inputs = {
            "binaries": (self.binaries, new.binaries),
            "workloads": (self.workloads, new.workloads),
            "commits": (self.commits, new.commits),
            "cluster": (self.cluster, new.cluster),
            "setup file": (self.setup_file, new.setup_file),
        }
        return next((name for name, (was, now) in inputs.items() if was not in (None, now)), None)
