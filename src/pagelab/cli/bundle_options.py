"""The options with which `run` repeats a bundle, and the question that it asks first."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from pagelab.cli.show import show_notice
from pagelab.errors import Refused

if TYPE_CHECKING:
    from pagelab.lab import Repetition


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class BundleOptions:
    """How to repeat a bundle.

    Args:
        yes: Repeat a bundle without asking. It compiles its author's patches and runs their SQL.
        sources: For a bundle, your clone of PostgreSQL; by default the current directory. Repeatable.
        setup: For a bundle that lacks its data, a psql script or a dump of yours.
        from_cluster: For a bundle that lacks its data, a stopped cluster or base backup of yours.
        database: The database in that data, if it has several.
    """

    yes: bool = False
    sources: Annotated[list[Path] | None, Parameter(name="--source")] = None
    setup: Path | None = None
    from_cluster: Path | None = None
    database: str | None = None

    def refuse_if_given(self, study: Path) -> None:
        if self.sources or self.setup or self.from_cluster or self.database:
            raise Refused(
                f'"{study}" is not a bundle',
                detail="--source, --setup, --from-cluster and --database are for bundles.",
                hint="Leave them out. A study file has its own keys for them.",
            )

    def confirmed(self, path: Path, **options: Any) -> "Repetition":
        """Show what the bundle will do, and return it only if the user agrees."""
        from pagelab.lab import Repetition, read_bundle
        from pagelab.report import repetition_plan

        options |= {"setup": self.setup, "from_cluster": self.from_cluster, "database": self.database}
        repetition = Repetition(read_bundle(path), sources=self.sources or (), **options)
        show_notice(repetition_plan(repetition))
        if self.yes:
            return repetition
        if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
            raise Refused(
                "the bundle was not run, since there is no terminal to ask on",
                hint="Read what it will do, then run the command again with --yes.",
            )
        sys.stderr.write("Run it? [y/N] ")
        sys.stderr.flush()
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise Refused("the bundle was not run")
        return repetition


NO_BUNDLE_OPTIONS = BundleOptions()
