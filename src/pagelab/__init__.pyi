from .advice import advise as advise
from .build import ensure_build as ensure_build
from .convert import check_conversion as check_conversion
from .convert import convert_cluster as convert_cluster
from .errors import PagelabError as PagelabError
from .errors import Refused as Refused
from .lab import bisect as bisect
from .lab import compare as compare
from .lab import read_run as read_run
from .lab import run_study as run_study
from .lab import series as series
from .probe import probe_storage as probe_storage
from .progress import Notice as Notice
from .progress import Step as Step
from .registry.builds import list_builds as list_builds
from .registry.clusters import build_for as build_for
from .regress import check_build as check_build
from .report import format_advice as format_advice
from .report import format_run as format_run
from .report import save_picture as save_picture
from .server import create_cluster as create_cluster

__version__: str
