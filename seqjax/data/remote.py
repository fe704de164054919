"""Reading parts of shards in an object store, through a bounded cache on the local disk."""

import collections
import contextlib
import functools
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec

from seqjax import console

_BLOCK = 1 << 14
"""A few training rows. A request for this much takes no longer than one for a single row."""

READERS = ThreadPoolExecutor(64, "seqjax-remote")
"""A batch's rows are fetched side by side, as each request spends its time waiting."""


class BlockCache:
    """Keeps the blocks that were used last, in one unnamed file. The storage client retries."""

    def __init__(self, limit_bytes: int):
        self.capacity = max(1, limit_bytes // _BLOCK)
        self._slots: collections.OrderedDict[tuple[str, int], tuple[int, int]]
        self._slots = collections.OrderedDict()  # (file, block) -> (offset here, size)
        self._file = tempfile.TemporaryFile(prefix="seqjax-", buffering=0)  # noqa: SIM115
        self._lock = threading.Lock()
        self._has_room = True

    def read(self, url: str, digest: str, start: int, size: int) -> bytes:
        """`digest` names the contents, which outlasts a folder being prepared again."""
        numbers = range(start // _BLOCK, (start + size - 1) // _BLOCK + 1)
        blocks = {number: self._get((digest, number)) for number in numbers}
        if missing := [number for number, block in blocks.items() if block is None]:
            store, path = fsspec.core.url_to_fs(url)
            data = store.cat_file(path, start=missing[0] * _BLOCK, end=(missing[-1] + 1) * _BLOCK)
            for number in missing:
                blocks[number] = block = data[(at := (number - missing[0]) * _BLOCK) : at + _BLOCK]
                self._put((digest, number), block)
        return b"".join(block or b"" for block in blocks.values())[start % _BLOCK :][:size]

    def _get(self, key: tuple[str, int]) -> bytes | None:
        with self._lock:
            if key not in self._slots:
                return None
            self._slots.move_to_end(key)
            offset, size = self._slots[key]
            return os.pread(self._file.fileno(), size, offset)

    def _put(self, key: tuple[str, int], block: bytes) -> None:
        with self._lock:
            if key in self._slots or not self._has_room:
                return
            is_full = len(self._slots) >= self.capacity
            offset = self._slots.popitem(last=False)[1][0] if is_full else len(self._slots) * _BLOCK
            with contextlib.suppress(OSError):
                if os.pwrite(self._file.fileno(), block, offset) == len(block):
                    self._slots[key] = (offset, len(block))
                    return
            self._has_room = False
            console.notice(
                f"{tempfile.gettempdir()} is full, so no more of the remote data is cached. Lower "
                "performance.data_cache_gib, or set TMPDIR to a larger disk."
            )


@functools.cache
def shared_cache(limit_gib: float) -> BlockCache:
    return BlockCache(int(limit_gib * 2**30))
