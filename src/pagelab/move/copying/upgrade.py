"""Takes the copy through pg_upgrade, at the source's block size."""

import re
import tempfile
from pathlib import Path

from pagelab.base.accounts import server_account
from pagelab.base.processes import clean_environment, last_lines, run_process
from pagelab.base.scratch import scratch_directory
from pagelab.base.units import MB
from pagelab.build import ensure_install
from pagelab.convert import Blocked, Finding, bindir_for
from pagelab.move.copying.column_versions import drop_versions_unknown_to
from pagelab.move.preflight.plan import Plan
from pagelab.move.sessions import ALLOW_DDL
from pagelab.pgdata.config_files import settings_text
from pagelab.pgdata.control import read_control
from pagelab.pgdata.majors import major_version
from pagelab.progress import Step, report_progress
from pagelab.server import create_private_cluster, settings_for_copies

# pg_upgrade's servers listen only on a socket that no other user can open.
_RULES = "local all all trust\n"
_LOCKS = "max_locks_per_transaction"


def upgrading_bindir(plan: Plan) -> Path:
    """Return the new major version at the source's sizes, which may be the user's own installation."""
    spec = plan.new_spec
    keeps_size = plan.request.conversion.get("block_size") is None
    return ensure_install(
        spec if (spec.bindir or spec.stock) and keeps_size else plan.spec_at_old_size
    ).bindir


def upgraded(plan: Plan, old: Path) -> Path:
    """Return the upgraded cluster. It shares its files with `old`, which cannot be used again."""
    new, control, bindir = old.with_name("upgraded"), read_control(old), upgrading_bindir(plan)
    superuser = plan.source.side.control.value("SELECT rolname FROM pg_authid WHERE oid = 10")
    options = [f"--wal-segsize={control.wal_segment_bytes // MB}"]
    if control.checksum_version:
        options.append("--data-checksums")
    elif major_version(plan.major).has_checksums_by_default:
        options.append("--no-data-checksums")
    report_progress(Step(f"Upgrading the copy to PostgreSQL {plan.major}"))
    create_private_cluster(bindir, new, options, superuser)
    own = settings_text({_LOCKS: plan.source.settings[_LOCKS], ALLOW_DDL: "on"})
    for directory in (old, new):
        (directory / "postgresql.conf").write_text(own + settings_for_copies(read_control(directory)))
        (directory / "pg_hba.conf").write_text(_RULES)
    drop_versions_unknown_to(bindir, new, old)
    with scratch_directory(Path(tempfile.gettempdir())) as sockets:
        server_account().give(sockets)
        places = ["-b", bindir_for(old), "-B", bindir, "-d", old, "-D", new, "-s", sockets]
        done = run_process(
            [bindir / "pg_upgrade", *map(str, places), "-U", superuser, "--link", "--no-sync"],
            capture_output=True,
            text=True,
            cwd=old.parent,
            env=clean_environment(),
            account=server_account(),
        )
    if done.returncode != 0:
        detail = _cause(done.stdout + done.stderr, new)
        raise Blocked(
            [Finding("upgrade", "pg_upgrade failed on the copy", detail, "Mend that on the source.")]
        )
    return new


def _cause(printed: str, new: Path) -> str:
    """Quote the files that pg_upgrade refers to, since they are deleted with the copy."""
    lines = [printed.rpartition(" ok\n")[2].strip()]
    for path in new.glob("pg_upgrade_output.d/**/*.*"):
        if path.is_file() and str(path) in printed:
            text = path.read_text(errors="replace")
            lines += re.findall(r".*(?:ERROR|FATAL|error:).*", text) or [last_lines(text)]
    return "\n".join(lines)
