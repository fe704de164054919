"""Finding the tokenizer that a user names."""

from seqjax import files
from seqjax.errors import UserError, suggest
from seqjax.text import hub
from seqjax.text.characters import CharacterTokenizer
from seqjax.text.sentence_piece import SentencePieceTokenizer
from seqjax.text.tokenizer import Tokenizer
from seqjax.text.tokenizer_json import JsonTokenizer

TRAINED_KINDS = ("sentencepiece", "char")
"""Specs that ask for a tokenizer learned from the input."""

HUB_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja")

_KINDS: dict[str, type[Tokenizer]] = {
    cls.kind: cls for cls in (SentencePieceTokenizer, CharacterTokenizer, JsonTokenizer)
}


def stored_tokenizer(folder: files.Path) -> Tokenizer:
    """The tokenizer that `Tokenizer.save` put in prepared data, a run or an export."""
    info = files.read_json(folder / "tokenizer" / "info.json")
    cls = _KINDS[info["kind"]]
    path = folder / "tokenizer" / cls.file_name
    damaged = UserError(f"{path} is missing or damaged. Restore it from a copy of the folder.")
    try:
        tokenizer = cls(path.read_bytes(), **info["options"])
    except Exception as error:
        raise damaged from error
    if "source" in info:
        tokenizer = tokenizer.with_source(stored_tokenizer(folder / "tokenizer" / "source"))
    if tokenizer.fingerprint != info["fingerprint"]:
        raise damaged
    return tokenizer


def open_tokenizer(spec: str) -> Tokenizer:
    """An existing tokenizer: a file, a folder of a model or of prepared data, or a hub id."""
    path = files.resolve(spec)
    if not path.exists():
        if not hub.is_hub_id(spec):
            raise UserError(
                f'the tokenizer "{spec}" is no file, folder or hub id (owner/name), and no kind '
                f"that can be trained. {suggest(spec, TRAINED_KINDS)}"
            )
        path = hub.download(spec, HUB_FILES)
    if not path.is_dir():
        return _from_file(path)
    if (path / "tokenizer" / "info.json").exists():
        return stored_tokenizer(path)
    for name in ("tokenizer.json", "tokenizer.model"):
        if (path / name).exists():
            return _from_file(path / name)
    raise UserError(f"{spec} holds neither tokenizer.json nor tokenizer.model.")


def _from_file(path: files.Path) -> Tokenizer:
    try:
        if path.suffix.lower() == ".json":
            return JsonTokenizer.from_file(path)
        return SentencePieceTokenizer(path.read_bytes())
    except UserError:
        raise
    except Exception as error:  # tokenizers 0.x raises plain Exceptions.
        raise UserError(
            f"{path} is neither a SentencePiece .model nor a tokenizer.json: {error}"
        ) from error
