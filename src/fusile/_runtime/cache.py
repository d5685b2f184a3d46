"""Compiled kernels on disk.

The cache is only ever a shortcut: whatever is wrong with it costs a compile and nothing else. Its files are
code that will be run, so a folder that anybody else could write to is not used.
"""

from __future__ import annotations

import hashlib
import os
import threading
from contextlib import suppress
from pathlib import Path

from fusile._integers import round_up

MAX_BYTES = 256 << 20
DIGEST_BYTES = 32
BLOCK_BYTES = 4096  #: a file takes whole blocks of the disk, and many kernels fill less than half of one


class KernelCache:
    def __init__(self, root: Path, max_bytes: int = MAX_BYTES) -> None:
        self.folder = root / f"kernels-{os.getuid()}"
        self._max_bytes = max_bytes
        self._unpruned_bytes = max_bytes  # so that the first write looks at the size

    @classmethod
    def from_environment(cls) -> KernelCache:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return cls(Path(os.environ.get("FUSILE_CACHE_DIR") or Path(home, "fusile")).absolute())

    @staticmethod
    def key(identity: str, source: str) -> str:
        return hashlib.sha256(f"{identity}\0{source}".encode(errors="surrogatepass")).hexdigest()

    def read(self, key: str) -> bytes | None:
        path = f"{self.folder}/{key}"  # a `Path` and a buffered file would take longer than the reading
        try:
            if not self._is_private():
                return None
            with open(path, "rb", buffering=0) as file:
                contents = file.read()
        except OSError:
            return None
        digest, binary = contents[:DIGEST_BYTES], contents[DIGEST_BYTES:]
        if digest != _digest(key, binary):
            return None
        with suppress(OSError):
            os.utime(path)  # pruning goes by last use
        return binary

    def write(self, key: str, binary: bytes) -> None:
        draft = self.folder / f"{key}.{os.getpid()}.{threading.get_ident()}"
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self._is_private():
                return
            with open(draft, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(_digest(key, binary) + binary)
            draft.replace(self.folder / key)
            self._unpruned_bytes += round_up(DIGEST_BYTES + len(binary), BLOCK_BYTES)
            if self._unpruned_bytes > self._max_bytes // 8:
                self._prune()
        except OSError:
            with suppress(OSError):
                draft.unlink()

    def _is_private(self) -> bool:
        status = self.folder.stat()
        return status.st_uid == os.getuid() and not status.st_mode & 0o022

    def _prune(self) -> None:
        """Removes the files that were used longest ago, leaving room for the writes until the next time."""
        self._unpruned_bytes = 0
        files = []
        for entry in list(os.scandir(self.folder)):
            with suppress(OSError):  # another process may be pruning too
                status = entry.stat()
                files.append((status.st_mtime, round_up(status.st_size, BLOCK_BYTES), entry.path))
        room = self._max_bytes * 3 // 4
        for _, size, path in sorted(files, reverse=True):
            room -= size
            if room < 0:
                with suppress(OSError):
                    os.unlink(path)


def _digest(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()
