"""PostgreSQL at any block size, and a lab that proves what a change costs.

These names, and those of `pagelab.storage` and `pagelab.forecast`, are the public API. They are imported on
first use, because every dispatched psql imports this file.
"""

from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from pagelab.advice.advisor import advise as advise
    from pagelab.build.builder import ensure_build as ensure_build
    from pagelab.convert import check_conversion as check_conversion
    from pagelab.convert import convert_cluster as convert_cluster
    from pagelab.errors import PagelabError as PagelabError
    from pagelab.errors import Refused as Refused
    from pagelab.lab.runner import bisect as bisect
    from pagelab.lab.runner import compare as compare
    from pagelab.lab.runner import read_run as read_run
    from pagelab.lab.runner import run_study as run_study
    from pagelab.lab.runner import series as series
    from pagelab.probe.inspection import probe_storage as probe_storage
    from pagelab.progress import Notice as Notice
    from pagelab.progress import Step as Step
    from pagelab.registry.builds import list_builds as list_builds
    from pagelab.registry.clusters import build_for as build_for
    from pagelab.regress.check import check_build as check_build
    from pagelab.report.advice import format_advice as format_advice
    from pagelab.report.runs.comparison import format_run as format_run
    from pagelab.report.runs.picture_file import save_picture as save_picture
    from pagelab.server.initdb import create_cluster as create_cluster

_MODULES = {
    "Notice": "progress",
    "PagelabError": "errors",
    "Refused": "errors",
    "Step": "progress",
    "advise": "advice.advisor",
    "bisect": "lab.runner",
    "build_for": "dispatch.clusters",
    "check_build": "advice.check",
    "check_conversion": "convert",
    "compare": "lab.runner",
    "convert_cluster": "convert",
    "create_cluster": "postgres.initdb",
    "ensure_build": "postgres.builder",
    "format_advice": "report.advice",
    "format_run": "report.comparison",
    "list_builds": "dispatch.builds",
    "probe_storage": "advice.probe",
    "read_run": "lab.runner",
    "run_study": "lab.runner",
    "save_picture": "report.picture_file",
    "series": "lab.runner",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'pagelab' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module(f"pagelab.{_MODULES[name]}"), name)
