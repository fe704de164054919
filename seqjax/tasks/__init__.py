"""Tasks: how records are encoded, batched, scored and predicted."""

from seqjax.tasks.classify import Classification
from seqjax.tasks.label import Labelling
from seqjax.tasks.lm import LanguageModelling
from seqjax.tasks.seq2seq import Seq2Seq
from seqjax.tasks.similarity import Similarity
from seqjax.tasks.tag_text import TagText
from seqjax.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "lm": LanguageModelling,
    "seq2seq": Seq2Seq,
    "tag-text": TagText,
    "classify": Classification,
    "label": Labelling,
    "similarity": Similarity,
}
