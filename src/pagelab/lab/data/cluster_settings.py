"""The settings that copies of the user's cluster inherit: those that decide what its queries mean and cost.

They are listed explicitly, because any other setting might refer to the original's paths, peers or commands.
"""

import re
from pathlib import Path

from pagelab.base.units import exact_size
from pagelab.convert import find_config_file, last_start
from pagelab.pgdata.config_files import read_settings
from pagelab.pgdata.control import read_format

_AFFECTS_RESULTS = re.compile(
    r"array_nulls|backslash_quote|bytea_output|datestyle|default_text_search_config|default_toast_compression"
    r"|default_transaction_isolation|extra_float_digits|intervalstyle|search_path|standard_conforming_strings"
    r"|timezone|timezone_abbreviations|transform_null_equals|xmlbinary|xmloption"
)
_AFFECTS_COST = re.compile(
    r"enable_\w+|\w+_cost|geqo\w*|jit|\w+_collapse_limit|constraint_exclusion|cursor_tuple_fraction"
    r"|default_statistics_target|effective_cache_size|plan_cache_mode|recursive_worktable_factor"
    r"|work_mem|maintenance_work_mem|hash_mem_multiplier|temp_buffers|gin_pending_list_limit"
    r"|m(in|ax)_parallel_\w+|max_worker_processes|parallel_leader_participation|\w+_io_concurrency"
    r"|max_(pred_)?locks_per_transaction|deadlock_timeout"
    r"|commit_delay|commit_siblings|full_page_writes|synchronous_commit|wal_compression|wal_log_hints"
)
_COUNTED_IN_BLOCKS = re.compile(r"effective_cache_size|temp_buffers|min_parallel_\w+_scan_size")


def configured_settings(directory: Path) -> dict[str, str]:
    """Return all that the cluster's configuration files and its last command line set."""
    config_file = find_config_file(directory)
    found = read_settings(config_file) if config_file else {}
    return found | read_settings(directory / "postgresql.auto.conf") | last_start(directory).settings


def settings_of_cluster(directory: Path) -> dict[str, str]:
    """Return the inherited settings. Block counts become byte sizes, as a copy's block size may differ."""
    inherited = {}
    for name, value in configured_settings(directory).items():
        if _COUNTED_IN_BLOCKS.fullmatch(name) and value.isdigit() and int(value):
            inherited[name] = exact_size(int(value) * read_format(directory).block_size)
        elif "." in name or _AFFECTS_RESULTS.fullmatch(name) or _AFFECTS_COST.fullmatch(name):
            inherited[name] = value
    return inherited


def server_settings_of(directory: Path) -> dict[str, str]:
    """Return the inherited built-in settings, which a run checks and records like its other settings."""
    return {name: value for name, value in settings_of_cluster(directory).items() if "." not in name}


def session_settings_of(directory: Path) -> dict[str, str]:
    """Return the inherited settings that can change a query's result, including custom ones."""
    inherited = settings_of_cluster(directory).items()
    return {name: value for name, value in inherited if "." in name or _AFFECTS_RESULTS.fullmatch(name)}
