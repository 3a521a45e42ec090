"""The public functions, and the .npz file around an object's arrays."""

import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .._packed.matrix import PackedMatrix
from .._patterns.indices import is_traced
from .._patterns.pattern import Pattern
from .fields import Fields
from .packed import packed_arrays, packed_from
from .patterns import KINDS, pattern_arrays, pattern_from

_FORMAT, _VERSION = "jax_sparse_attn", 1


def save(path: str | os.PathLike[str], pattern_or_packed: Pattern | PackedMatrix) -> None:
    """Writes a pattern or a packed matrix to exactly `path`, as an .npz file with no pickle.

    A reader finds the earlier file or the whole new one, even if this is interrupted.
    """
    if not isinstance(pattern_or_packed, (Pattern, PackedMatrix)):
        raise TypeError(
            "save takes a path, then a pattern or a PackedMatrix, got "
            f"{type(pattern_or_packed).__name__}. For a mask, save "
            "BlockPattern.from_mask(mask, shape)"
        )
    if is_traced(pattern_or_packed):
        raise TypeError("what is traced cannot be saved: return it from jit first")
    host: Any = jax.device_get(pattern_or_packed)
    arrays = pattern_arrays(host) if isinstance(host, Pattern) else packed_arrays(host)

    target = Path(path).resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, format=_FORMAT, version=_VERSION, fields=[*arrays], **arrays)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def load(path: str | os.PathLike[str]) -> Any:
    """The pattern or packed matrix that `save` wrote to `path`, planned anew.

    A file that is damaged, foreign or of a newer format raises a ValueError that says which.
    """
    with open(path, "rb") as file:
        start = file.read(2)
        if not b"PK".startswith(start):
            raise ValueError(f"{path} was not written by jax_sparse_attn.save: it is no .npz file")
        try:
            with zipfile.ZipFile(file) as archive:
                return _read(path, Fields(archive))
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None


def _read(path: Any, fields: Fields) -> Any:
    if "format" not in fields or fields.text("format") != _FORMAT:
        raise ValueError(f"{path} was not written by jax_sparse_attn.save")
    if (version := fields.number("version")) > _VERSION:
        raise ValueError(
            f"{path} has the newer format version {version}, and this jax_sparse_attn reads up to "
            f"{_VERSION}: upgrade it"
        )
    fields.require_all_listed()
    kind = fields.text("kind")
    fields.require(kind in (*KINDS, "packed"), f"its kind is {kind!r}")
    return packed_from(fields) if kind == "packed" else pattern_from(fields)
