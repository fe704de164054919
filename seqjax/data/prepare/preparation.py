"""`prepare`: raw files to a prepared folder. A rerun continues, or finds nothing to do."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from seqjax import checksums, console, files
from seqjax.config.schema import SIZED_KINDS, DataConfig
from seqjax.data.prepare.codec import Codec, FileCodec, Located
from seqjax.data.prepare.corpus_statistics import CorpusStatistics
from seqjax.data.prepare.encoding import encode_splits, finished_records, write_shards
from seqjax.data.prepare.holdout import HoldOut
from seqjax.data.prepare.learning import make_tokenizer
from seqjax.data.prepare.spool import NotPlainDocuments, Spool, load_chunk
from seqjax.data.prepared import FORMAT_VERSION, JOURNAL, MANIFEST, Prepared, shard_fault
from seqjax.data.readers import sources
from seqjax.data.readers.splits import some
from seqjax.data.records import Record
from seqjax.data.shards import Encoded
from seqjax.errors import UserError
from seqjax.tokenizers.base import Tokenizer
from seqjax.tokenizers.loading import TRAINED_KINDS, stored_tokenizer

Manifest = dict[str, Any]


class DifferentData(UserError):
    def __init__(self, difference: str):
        super().__init__(f"{difference}Choose another --out.")
        self.difference = difference


@dataclass(frozen=True)
class Request:
    task: str
    codec: Codec
    data: DataConfig
    seed: int
    train: Sequence[str]
    valid: Sequence[str] = ()
    tokenizer: Tokenizer | None = None
    """If given, it is used in place of data.tokenizer."""
    to_score: bool = False
    """Whether `train` holds data to evaluate a model on, and not to train on."""

    def paths(self) -> dict[str, Sequence[str]]:
        return {"train": self.train} | ({"valid": self.valid} if self.valid else {})

    def settings(self) -> dict[str, Any]:
        """Every setting that affects the shards. The input text and a given tokenizer do too."""
        settings = settings_of(self.data) | {"task": self.task, "seed": self.seed}
        if self.tokenizer:
            settings["tokenizer"] = self.tokenizer.fingerprint
            settings["source_tokenizer"] = ""
        if not {settings["tokenizer"], settings["source_tokenizer"]} & SIZED_KINDS:
            for name in ("vocab_size", "source_vocab_size", "min_count", "lowercase"):
                del settings[name]
        return settings


def settings_of(data: DataConfig) -> dict[str, Any]:
    """The data settings that affect how raw files are prepared."""
    return {
        k: v
        for k, v in dataclasses.asdict(data).items()
        if k not in ("builtin", "weights", "aliases")
    }


def learns_tokenizer(data: DataConfig) -> bool:
    return data.tokenizer in TRAINED_KINDS or data.source_tokenizer in TRAINED_KINDS


def prepare(request: Request, out: files.PathLike) -> Prepared:
    folder = files.resolve(out)
    # This also refuses a folder with other contents, before locking leaves a lock file in it.
    is_old = (_earlier_work(folder) or {}).get("format_version") == 1
    is_pooled = is_old and isinstance(request.codec, FileCodec)
    request = _as_before_splits(request, folder) if is_pooled else _located(request)
    signature = files.fingerprint([sources.signature(paths) for paths in request.paths().values()])
    if not (request.tokenizer or learns_tokenizer(request.data)):
        request = dataclasses.replace(request, tokenizer=make_tokenizer(request.data, {}))
    with files.locked(folder, "prepare"):
        earlier = _earlier_work(folder)
        finished = (folder / MANIFEST).exists()
        if earlier:
            # A setting that is newer than the folder counts as having had its default value.
            newer = {k: v for k, v in settings_of(DataConfig()).items() if k in request.settings()}
            _require_same(folder, newer | earlier["settings"], request.settings())
        if not (earlier and finished and earlier["signature"] == signature):
            _Preparation(request, folder, earlier).run(finished, signature)
    return Prepared(folder)


def _located(request: Request) -> Request:
    """The request, with the user's paths replaced by the files that they stand for."""

    def locate(paths: Sequence[str], to_score: bool) -> Located:
        found = request.codec.find(paths, request.data) if paths else Located(())
        if to_score and (scored := found.valid or found.test):
            others = [*found.train, *(found.test if found.valid else ())]
            console.notice(
                f"going by their names, {some(scored)} is scored, and not {some(others)}. To score "
                "other files, name them."
            )
            return Located(scored)
        if paths and not found.train:
            raise UserError(
                f"{', '.join(paths)} holds only files that are named for validation and testing, "
                f"such as {found.valid[0]} and {found.test[0]}.\nName the ones to train on."
            )
        return found

    found = locate(request.train, to_score=request.to_score)
    valid = locate(request.valid, to_score=True).train
    unused = [*found.test, *found.valid]
    if found.valid and not valid and request.data.valid_fraction < 0:
        valid, unused = found.valid, [*found.test]
        console.notice(f"going by their names, these files are for validation: {some(valid)}.")
    places = set(map(files.canonical, valid))
    if unused := [file for file in unused if files.canonical(file) not in places]:
        console.notice(f"going by their names, these files are left out: {some(unused)}.")
    return dataclasses.replace(request, train=found.train, valid=valid)


def _as_before_splits(request: Request, folder: files.Path) -> Request:
    """Format version 1 read all of a folder's documents as one set, whatever their names."""
    with console.quiet():
        found = request.codec.locate(request.train, request.data)
    if others := [*found.valid, *found.test]:
        console.notice(
            f"{folder} was prepared by an earlier seqjax, which trains on these too, whatever "
            f"their names: {some(others)}. To keep them out, start anew in another folder."
        )
    return request


def _earlier_work(folder: files.Path) -> Manifest | None:
    """The manifest or journal in `folder`. None if there is neither, or if it lists no shards."""
    for name in (MANIFEST, JOURNAL):
        if name in files.visible_names(folder):
            manifest = files.read_json(folder / name)
            if not isinstance(manifest.get("splits"), dict) or "format_version" not in manifest:
                break  # Other programs have files of that name too.
            manifest = checksums.read_sealed(folder / name, FORMAT_VERSION)
            return manifest if any(manifest["splits"].values()) else None
    files.require_empty(folder, "prepared data")
    return None


def _require_same(folder: files.Path, before: dict[str, Any], now: dict[str, Any]) -> None:
    def show(value: Any) -> str:
        if isinstance(value, dict):
            return "{documents:,} documents, {characters:,} characters ({digest})".format(**value)
        return "none" if value is None else repr(value)

    changes = [
        f"  {key}: {show(before.get(key))} -> {show(now.get(key))}\n"
        for key in before | now
        if before.get(key) != now.get(key)
    ]
    if changes:
        raise DifferentData(f"{folder} holds a different data set:\n{''.join(changes)}")


def _summaries(split_stats: dict[str, CorpusStatistics]) -> dict[str, Any]:
    return {name: stats.summary() for name, stats in split_stats.items()}


class _Preparation:
    """Reads the input for its statistics and for its tokens, and writes the shards.

    Plain documents are tokenized into a spool, on all cores. If the tokenizer is given, that one
    reading gives the statistics too. Any other input is read a second time.
    """

    def __init__(self, request: Request, folder: files.Path, journal: Manifest | None):
        self._request, self._folder, self._journal = request, folder, journal
        codec = request.codec
        self._spool = Spool(folder, codec, request.data) if isinstance(codec, FileCodec) else None
        self._version = journal["format_version"] if journal else FORMAT_VERSION
        self._share = 0 if request.valid else request.data.valid_fraction
        self._chunks: dict[str, list[str]] = {}

    def run(self, finished: bool, signature: str) -> None:
        request, folder, journal = self._request, self._folder, self._journal
        split_stats = None
        if request.tokenizer and not finished and self._version == FORMAT_VERSION:
            split_stats = self._tokenize_into_spool(request.tokenizer, with_notices=True)
        split_stats = split_stats or {name: self._statistics(name) for name in request.paths()}
        if journal:  # The files were touched, which matters only if their text changed.
            _require_same(folder, journal["inputs"], _summaries(split_stats))
        if finished:
            return
        journal, tokenizer = self._continued(journal) if journal else self._begun(split_stats)
        for stats in split_stats.values():
            stats.sample.clear()
        self._write_shards(split_stats["train"], journal, tokenizer)
        written = sum(shard["characters"] for each in journal["splits"].values() for shard in each)
        if written != sum(stats.characters for stats in split_stats.values()):
            raise UserError(
                f"the input changed while it was read, so {folder} is unfinished.\n"
                "Run this again with another --out."
            )
        ending = {"signature": signature, "files": checksums.of_folder(folder, ("tokenizer",))}
        checksums.write_sealed(folder / MANIFEST, journal | ending)
        (folder / JOURNAL).unlink()
        if self._spool:
            self._spool.clear()

    def _read(self, name: str, skipped: sources.Skipped) -> Iterator[Record]:
        if not (paths := self._request.paths().get(name)):
            return iter(())
        if self._spool:
            return self._spool.records(paths, skipped)
        return self._request.codec.read(paths, self._request.data, skipped)

    def _statistics(self, name: str) -> CorpusStatistics:
        skipped, settings = sources.Skipped(), self._request.settings()
        kinds = [settings[key] for key in ("tokenizer", "source_tokenizer")]
        request, records = self._request, self._read(name, skipped)
        records = request.codec.review(records, request.tokenizer, request.data, skipped)
        stats = CorpusStatistics(records, request.seed, kinds, self._version)
        self._report(name, stats, skipped)
        return stats

    def _report(self, name: str, stats: CorpusStatistics, skipped: sources.Skipped) -> None:
        if not stats.characters:
            causes = "".join(f"\nSkipped {line}." for line in skipped.lines())
            raise UserError(
                f"there is no text in {', '.join(self._request.paths()[name])}.{causes}\n"
                "Give files that hold text. A file that is named itself is read whatever its "
                "ending."
            )
        skipped.report()

    def _tokenize_into_spool(
        self, tokenizer: Tokenizer, with_notices: bool
    ) -> dict[str, CorpusStatistics] | None:
        """None if the input is anything but plain documents."""
        if not self._spool:
            return None
        chunks, split_stats = {}, {}
        skipped = {name: sources.Skipped() for name in self._request.paths()}
        try:
            for name, paths in self._request.paths().items():
                found = self._spool.tokenize(paths, tokenizer, bool(self._share), skipped[name])
                chunks[name], split_stats[name] = found
        except NotPlainDocuments:
            self._spool.clear()
            return None
        if with_notices:
            for name, stats in split_stats.items():
                self._report(name, stats, skipped[name])
        self._chunks = chunks
        return split_stats

    def _begun(self, split_stats: dict[str, CorpusStatistics]) -> tuple[Manifest, Tokenizer]:
        request = self._request
        tokenizer = request.tokenizer or request.codec.tokenizer(split_stats, request.data)
        journal = _new_journal(request, split_stats, tokenizer)
        # Write the journal first, so that a rerun after a crash recognises the folder.
        checksums.write_sealed(self._folder / JOURNAL, journal)
        tokenizer.save(self._folder)
        return journal, tokenizer

    def _continued(self, journal: Manifest) -> tuple[Manifest, Tokenizer]:
        sizes = files.sizes(self._folder)
        for name, shards in journal["splits"].items():
            whole = itertools.takewhile(lambda shard: not shard_fault(sizes, shard), shards)
            journal["splits"][name] = list(whole)
        kept = sum(map(len, journal["splits"].values()))
        console.notice(f"continuing in {self._folder}, which keeps its {kept:,} finished shards.")
        return journal, stored_tokenizer(self._folder)

    def _write_shards(
        self, stats: CorpusStatistics, journal: Manifest, tokenizer: Tokenizer
    ) -> None:
        request, spool = self._request, self._spool
        hold_out = HoldOut(stats, self._share, request.seed)
        takes_documents = hold_out.documents is not None
        if (
            takes_documents
            and not request.tokenizer
            and spool
            and spool.is_worth_dividing(request.train)
        ):
            self._tokenize_into_spool(tokenizer, with_notices=False)
        if takes_documents and self._chunks:
            chunks = itertools.chain(
                hold_out.split_encoded(map(load_chunk, self._chunks["train"])),
                (("valid", load_chunk(path)) for path in self._chunks.get("valid", ())),
            )
            write_shards(_unwritten(chunks, journal), self._folder, journal, tokenizer, "writing")
            return
        records = itertools.chain(
            hold_out.split(self._read("train", sources.Skipped())),
            (("valid", record) for record in self._read("valid", sources.Skipped())),
        )
        encoded = encode_splits(records, journal, request.codec, tokenizer)
        write_shards(encoded, self._folder, journal, tokenizer, "tokenizing")


def _unwritten(
    chunks: Iterator[tuple[str, Encoded]], journal: Manifest
) -> Iterator[tuple[str, Encoded]]:
    to_skip = finished_records(journal)
    for split, chunk in chunks:
        count = min(to_skip[split], len(chunk.sizes))
        to_skip[split] -= count
        yield split, chunk.between(count, len(chunk.sizes))


def _new_journal(
    request: Request, split_stats: dict[str, CorpusStatistics], tokenizer: Tokenizer
) -> Manifest:
    metadata = request.codec.metadata(split_stats, request.data, tokenizer)
    if not request.to_score:
        request.codec.vet(metadata, split_stats["train"], request.data)
    return {
        "format_version": FORMAT_VERSION,
        "settings": request.settings(),
        "inputs": _summaries(split_stats),
        "tokenizer": tokenizer.fingerprint,
        "vocab_size": tokenizer.size,
        "facts": metadata,
        "limits": request.codec.limits(tokenizer, metadata),
        "splits": {"train": [], "valid": []},
    }
