from .inspection import Probe as Probe
from .inspection import probe_storage as probe_storage
from .layers import Layer as Layer
from .verdicts import Verdict as Verdict
