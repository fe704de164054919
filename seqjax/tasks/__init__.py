"""Tasks: how records are encoded, batched, scored and predicted."""

from seqjax.tasks.lm import LanguageModelling
from seqjax.tasks.task import Task

TASKS: dict[str, type[Task]] = {"lm": LanguageModelling}
