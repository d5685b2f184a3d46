"""Writing a user's file so that it holds either its old contents or all of the new ones."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

#: Names of files that the process has open, which would stay open on the file that was replaced.
_DESCRIPTORS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, and its permissions, once it is whole and on the disk.

    A pipe or a device has no contents to keep, so it is written directly.
    """
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    if old and (not stat.S_ISREG(old.st_mode) or os.fsdecode(path).startswith(_DESCRIPTORS)):
        with open(path, "wb") as stream:
            yield stream
        return
    if old and not os.access(path, os.W_OK):  # a rename asks only the folder for permission
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))

    target = os.path.realpath(os.fsdecode(path))  # a link stays a link
    draft = os.path.join(os.path.dirname(target), f".{os.urandom(8).hex()}.partial")
    try:
        with open(draft, "xb") as file:
            if old:
                with suppress(OSError):  # only root may give a file away
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        with suppress(OSError):
            os.unlink(draft)
