from .checks import check_name as check_name
from .checks import check_registration as check_registration
from .clusters import DebianCluster as DebianCluster
from .clusters import configuration_root as configuration_root
from .clusters import registered_ports as registered_ports
from .packages import Packages as Packages
from .packages import package_build as package_build
from .registration import register as register
