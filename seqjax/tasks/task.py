"""What the trainer needs from a task."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax

from seqjax.config.schema import Config
from seqjax.data.loader import DeviceBatch
from seqjax.data.plans import Batches
from seqjax.data.prepared import Split
from seqjax.data.records import Codec, Facts
from seqjax.ops.kernels import Kernels

Params = dict[str, Any]
"""Plain nested dictionaries of arrays."""


class Scope(NamedTuple):
    """How much of a split to score, and how."""

    batch_tokens: int
    shapes: int
    most_tokens: int = 0
    """Above 0, an even sample of about this size stands for the whole."""
    limit: int | None = None
    """Only the first records."""
    stride: int | None = None
    """How far a window moves through a record that is longer than a row."""


class Scoring(NamedTuple):
    """One pass over a split, and how the summed losses and weights become named metrics."""

    batches: Batches
    metrics: Callable[[dict[str, float], dict[str, float]], dict[str, float]]


class Task(abc.ABC):
    """A batch is a dictionary of arrays [rows, ...]. Its "real" counts each row's real tokens."""

    codec: ClassVar[Codec]

    def __init__(self, config: Config, vocab_size: int, facts: Facts, kernels: Kernels):
        self.config, self.vocab_size, self.facts, self.kernels = config, vocab_size, facts, kernels

    @abc.abstractmethod
    def init(self, key: jax.Array) -> Any:
        """New parameters, each boxed with its logical axis names."""

    @abc.abstractmethod
    def training_batches(self, split: Split) -> Batches: ...

    @abc.abstractmethod
    def stand_in_batches(self) -> Batches:
        """Batches of the configured shape without any data, for planning and benchmarks."""

    @abc.abstractmethod
    def scoring(self, split: Split, scope: Scope) -> Scoring: ...

    @abc.abstractmethod
    def weights(self, batch: DeviceBatch) -> dict[str, jax.Array]:
        """What each loss is divided by, such as the number of scored tokens."""

    @abc.abstractmethod
    def losses(
        self, params: Params, batch: DeviceBatch, dropout_key: jax.Array | None
    ) -> dict[str, jax.Array]:
        """Each loss as a sum. Sums add across micro-batches and hosts; means do not."""

    @abc.abstractmethod
    def flops_per_token(self) -> float: ...

    def rank(self, metrics: dict[str, float]) -> float:
        """The checkpoint for which this is lowest is the best."""
        return metrics["loss"]
