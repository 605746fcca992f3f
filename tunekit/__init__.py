"""An autotuner for Triton kernels. The names below are the public interface."""

from tunekit.api import Interrupted, NoWinnerError, occupancy, tune
from tunekit.core.config import Config
from tunekit.core.errors import InputError, TunekitError
from tunekit.core.trial import Trial
from tunekit.core.version import VERSION as __version__
from tunekit.store.study import Study, load

__all__ = [
    "Config",
    "InputError",
    "Interrupted",
    "NoWinnerError",
    "Study",
    "Trial",
    "TunekitError",
    "__version__",
    "load",
    "occupancy",
    "tune",
]
