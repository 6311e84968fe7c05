"""The messages between the coordinator and a host. Both ends have the same version of pagelab."""

from dataclasses import replace
from typing import NamedTuple

from pagelab.base.files import file_sha256
from pagelab.build import Patch, Spec, extension_source, keep_patch, read_patches
from pagelab.lab.rounds.round import FinishedRound, TurnCounts
from pagelab.lab.runs.facts import Survey
from pagelab.lab.study.variants import Variant
from pagelab.lab.study.workload import Workload


class RemoteVariant(NamedTuple):
    """A variant for another host to build. Its patches travel with it; other files must be there."""

    spec: Spec
    patches: list[Patch]
    traits: dict[str, object]

    @classmethod
    def of(cls, variant: Variant) -> "RemoteVariant":
        spec = variant.spec
        if not (spec.source or spec.bindir or spec.stock):
            spec = replace(spec, pg=variant.install.version)  # The host might pick another minor release.
        return cls(spec, [patch for path in spec.patches for patch in read_patches(path)], traits_of(variant))

    def local_spec(self) -> Spec:
        return replace(self.spec, patches=tuple(str(keep_patch(patch)) for patch in self.patches))


class RemoteTask(NamedTuple):
    """A task without its data, which each host loads for itself."""

    workload: Workload
    settings: list[dict[str, str]]
    survey: Survey
    turns: TurnCounts


class Assignment(NamedTuple):
    variants: dict[str, RemoteVariant]
    tasks: dict[str, RemoteTask]
    data_digests: dict[str, object]
    directory: str
    timeout_seconds: float
    seed: int
    coordinator_pid: int


class Request(NamedTuple):
    number: int
    labels: list[str]


class Answer(NamedTuple):
    finished: FinishedRound
    environment: dict[str, object]


def traits_of(variant: Variant) -> dict[str, object]:
    """Return what must be equal on all hosts. Compilers may differ, since a round stays on one host."""
    spec, install = variant.spec, variant.install
    return {
        "version": install.version,
        "source": install.build.source if install.build and spec.source else "",
        "server": file_sha256(install.bindir / "postgres") if spec.bindir else "",
        "extensions": [extension_source(each).identity for each in spec.extensions],
        "ability to relink": variant.can_relink,
    }
