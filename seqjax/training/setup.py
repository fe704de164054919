"""Making a run folder ready: its data, tokenizer and config, or the check that they still match."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seqjax import console, files
from seqjax.config import values
from seqjax.config.schema import Config
from seqjax.config.validation import validate
from seqjax.data.preparation import Request, prepare
from seqjax.data.prepared import Prepared, Split, is_prepared, open_if_prepared
from seqjax.errors import UserError
from seqjax.storage import run_folder
from seqjax.storage.checkpoints import list_checkpoints
from seqjax.storage.models import open_model
from seqjax.storage.run_folder import RUN_FILE, Description
from seqjax.tasks import TASKS
from seqjax.text.loading import TRAINED_KINDS, open_tokenizer, stored_tokenizer
from seqjax.text.tokenizer import Tokenizer

# These may differ from the model that a run starts from. Its other settings fix the weights' meaning.
_OWN_MODEL_KEYS = (
    "model.dropout",
    "model.attention_dropout",
    "model.lora_rank",
    "model.lora_alpha",
)
_TOKENIZER_KEYS = ("data.tokenizer", "data.vocab_size")


@dataclass(frozen=True)
class Job:
    """A `seqjax train` command."""

    config: Config
    chosen: frozenset[str]
    """The keys that the user overrode, which are never replaced without an error."""
    data: Sequence[str]
    valid: Sequence[str]
    folder: files.Path
    init: str | None


def establish(job: Job) -> dict[str, str]:
    """Writes what the folder lacks, and returns the prepared folders for `open_splits`."""
    folder = job.folder
    run_folder.claim(folder)
    resuming = bool(list_checkpoints(folder))  # Without a checkpoint there is nothing to lose.
    config, tokenizer, owner = job.config, None, job.init or str(folder)
    if job.init:
        # A run that resumes has its own copy of all this, and may outlive its starting model.
        start = Description.read(folder, RUN_FILE) if resuming else open_model(job.init).description
        config, tokenizer = _inherit(job, start.config), start.tokenizer
    elif resuming and config.data.tokenizer not in TRAINED_KINDS:
        tokenizer = stored_tokenizer(folder)
    validate(config)
    if resuming:
        run_folder.require_same_config(folder, config)

    train = _prepared(job, config, tokenizer, "data", job.data or _builtin_text(job), job.valid)
    if job.init and tokenizer:
        train.require_tokenizer(tokenizer, owner)
    folders = {"train": str(train.folder)}
    if job.valid and not (train.folder == folder / "data" and not is_prepared(job.valid[0])):
        valid = _prepared(job, config, train.tokenizer, "valid", job.valid, None)
        valid.require_tokenizer(train.tokenizer, str(train.folder))
        folders["valid"] = str(valid.folder)

    inputs = {f"{name} data": _identify(split) for name, split in open_splits(folders).items()}
    inputs |= {"tokenizer": train.tokenizer.fingerprint} | (
        {"--init": job.init} if job.init else {}
    )
    if resuming:
        run_folder.require_same_inputs(folder, inputs)
    Description(config, train.tokenizer, train.manifest["facts"]).write(
        folder, RUN_FILE, inputs=inputs
    )
    return folders


def open_splits(folders: dict[str, str]) -> dict[str, Split]:
    """The split "train" and, if there is any, "valid"."""
    train = Prepared(folders["train"])
    splits = {"train": train.split("train")}
    if "valid" in folders:
        splits["valid"] = Prepared(folders["valid"]).held_out()
    elif train.has("valid"):
        splits["valid"] = train.split("valid")
    return splits


def _identify(split: Split) -> str:
    return "{records:,} records, {tokens:,} tokens ({fingerprint})".format(**split.summary())


def _inherit(job: Job, start: Config) -> Config:
    """The job's config with the architecture of the model that it starts from."""
    ours, theirs = values.as_flat(job.config), values.as_flat(start)
    fixed = [key for key in ours if key.startswith("model.") and key not in _OWN_MODEL_KEYS]
    changed = [key for key in fixed if ours[key] != theirs[key]]
    for key in job.chosen.intersection(changed):
        hint = " To train on shorter rows, set batch.length." if key == "model.context" else ""
        raise UserError(
            f"{key} is {theirs[key]!r} in {job.init}, and cannot become {ours[key]!r}.{hint}"
        )
    for key in job.chosen.intersection(_TOKENIZER_KEYS):
        raise UserError(f"{key} cannot be set with --init: the tokenizer comes from {job.init}.")
    if changed:
        console.notice(f"the architecture and the tokenizer are those of {job.init}.")
    inherited: dict[str, Any] = {key: theirs[key] for key in changed}
    if "batch.length" not in job.chosen:
        # Rows stay as long as the config planned them, if the model can read that much.
        length = min(job.config.row_length, start.model.context, job.config.batch.tokens)
        inherited["batch.length"] = 0 if length == start.model.context else length
    return values.update(job.config, inherited)


def _prepared(
    job: Job,
    config: Config,
    tokenizer: Tokenizer | None,
    name: str,
    paths: Sequence[str],
    valid: Sequence[str] | None,
) -> Prepared:
    """Opens `paths` if they are prepared, or else prepares them under the run folder."""
    if prepared := open_if_prepared(paths):
        if name == "data":
            _require_settings_hold(job, prepared)
        return prepared
    data = config.data
    raw_valid = valid if valid and not is_prepared(valid[0]) else ()
    if valid is None or (valid and not raw_valid):
        data = dataclasses.replace(data, valid_fraction=0)
    codec = TASKS[config.task].codec
    request = Request(config.task, codec, data, config.seed, paths, raw_valid, tokenizer)
    return prepare(request, job.folder / name)


def _require_settings_hold(job: Job, prepared: Prepared) -> None:
    """A data setting cannot act on data that is prepared already."""
    ours, settings = values.as_flat(job.config), prepared.manifest["settings"]
    for key in sorted(job.chosen):
        section, _, name = key.partition(".")
        if key == "data.tokenizer" and ours[key] not in TRAINED_KINDS:
            prepared.require_tokenizer(open_tokenizer(ours[key]), ours[key])
        elif section == "data" and name != "builtin" and settings.get(name) != ours[key]:
            raise UserError(
                f"{key}={ours[key]!r} cannot apply: {prepared.folder} is prepared already.\n"
                "Leave it out, or give the raw files."
            )


def _builtin_text(job: Job) -> list[str]:
    from pydoc_data.topics import topics

    path = job.folder / "pydoc.jsonl"
    if not path.exists():
        documents = dict.fromkeys(text for _, text in sorted(topics.items()))
        files.write_whole(path, *(f"{json.dumps({'text': text})}\n".encode() for text in documents))
    console.notice("no --data was given, so this trains on Python's own help topics.")
    return [str(path)]
