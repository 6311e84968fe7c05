from .layers import Layer as Layer
from .storage_probe import StorageProbe as StorageProbe
from .storage_probe import probe_storage as probe_storage
from .verdicts import Verdict as Verdict
