from .check import Check as Check
from .check import check_build as check_build
from .classification import Difference as Difference
from .classification import Rule as Rule
