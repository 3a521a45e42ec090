"""Writes to a path as `open` would, except that a failure leaves the earlier file whole."""

import io
import os
import shutil
import stat
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO

FilePath = str | os.PathLike[str]
Writer = Callable[[BinaryIO], None]


def write_file(path: FilePath, write: Writer) -> None:
    """Every OSError names `path`, and never the temporary file."""
    name = os.fsdecode(path)
    try:
        if _can_be_replaced(name):
            _replace(os.path.realpath(name), write)
        else:
            # A zip's writer seeks, which a device may accept and then not do.
            write(contents := io.BytesIO())
            with open(name, "wb") as file:
                file.write(contents.getbuffer())
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), name) from None


def _can_be_replaced(path: str) -> bool:
    """Whether a rename may replace it: not a pipe, a device, a folder or an unlinked open file."""
    try:
        found = os.stat(path)
    except FileNotFoundError:
        return os.path.basename(path) not in ("", os.curdir, os.pardir)
    return stat.S_ISREG(found.st_mode) and found.st_nlink > 0


def _replace(target: str, write: Writer) -> None:
    earlier = os.stat(target) if os.path.exists(target) else None
    if earlier:
        os.close(os.open(target, os.O_WRONLY))  # A rename would replace even a read-only file.
    partial = os.path.join(os.path.dirname(target), f".{uuid.uuid4().hex}.partial")
    mode = stat.S_IMODE(earlier.st_mode) if earlier else 0o666
    try:
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    except PermissionError as error:
        raise OSError(error.errno, f"{error.strerror} in the folder of") from None
    try:
        with open(descriptor, "wb") as file:
            if earlier:
                # Only root may give a file away, and some file systems have no owners or modes.
                for owner in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
                    with suppress(OSError):
                        os.chown(partial, *owner)
                with suppress(OSError):
                    shutil.copystat(target, partial)
            write(file)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise
