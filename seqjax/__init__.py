"""seqjax: train, evaluate and run sequence models in JAX. Only the names here are public."""

from seqjax.api import load, prepare, train
from seqjax.errors import Preempted, SeqjaxError, UserError
from seqjax.version import VERSION as __version__

__all__ = ["Preempted", "SeqjaxError", "UserError", "__version__", "load", "prepare", "train"]
