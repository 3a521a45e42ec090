"""Keeps compiled kernels between runs. A missing or damaged entry costs only a compilation."""

import contextlib
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    shared = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("JSA_CACHE_DIR") or Path(shared, "jax_sparse_attn"))


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The stored result of `make`. `key` must cover all that the result depends on."""
    path = folder() / hashlib.sha256(key.encode()).hexdigest()
    with contextlib.suppress(OSError):
        if (found := _read(path)) is not None:
            return found
    data = make()
    with contextlib.suppress(OSError):
        _write(path, data)
    return data


def _read(path: Path) -> bytes | None:
    # Without blocking, in case it is a pipe.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        status = os.fstat(file.fileno())
        # It holds code, so nobody else may have written it.
        is_own = status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022
        if not (is_own and stat.S_ISREG(status.st_mode)):
            return None
        digest, data = file.read(_DIGEST_BYTES), file.read()
    return data if digest == _digest(path, data) else None


def _write(path: Path, data: bytes) -> None:
    """Writes a draft and renames it, so that no other process sees a half-written file."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as work:
        draft = Path(work, path.name)
        draft.write_bytes(_digest(path, data) + data)
        draft.chmod(0o644)
        draft.replace(path)


def _digest(path: Path, data: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + data).digest()
