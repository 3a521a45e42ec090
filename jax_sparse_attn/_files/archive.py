"""The public functions, and the .npz file around an object's arrays."""

import io
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from .._inputs import integer, is_traced
from .._packed.matrix import PackedMatrix
from .._patterns.pattern import Pattern
from .._patterns.union import PatternUnion
from .fields import Fields
from .packed import bias_arrays, bias_from, packed_arrays, packed_from
from .patterns import KINDS, pattern_arrays, pattern_from
from .writing import FilePath, write_file

_FORMAT, _VERSION = "jax_sparse_attn", 2


def save(path: FilePath, pattern_or_packed: Pattern | PackedMatrix) -> None:
    """Writes a pattern or a packed matrix to exactly `path`, as an .npz file with no pickle.

    A reader finds the earlier file or the whole new one, even if this is interrupted. The earlier
    file's permissions stay, a symbolic link is followed, and a pipe or a device is written into.
    """
    if isinstance(pattern_or_packed, PatternUnion):
        raise TypeError("a union cannot be saved: save its patterns, and join them after loading")
    if not isinstance(pattern_or_packed, (Pattern, PackedMatrix)):
        raise TypeError(
            "save takes a path, then a pattern or a PackedMatrix, got "
            f"{type(pattern_or_packed).__name__}. For a mask, save "
            "BlockPattern.from_mask(mask, shape)"
        )
    host = _on_host(pattern_or_packed)
    _write(path, pattern_arrays(host) if isinstance(host, Pattern) else packed_arrays(host))


def load(path: FilePath, *, max_bytes: int | None = None) -> Any:
    """The pattern or packed matrix that `save` wrote to `path`, planned anew.

    A file that is damaged, foreign or of a newer format raises a ValueError that says which.

    Args:
      path: the file.
      max_bytes: the most memory to take for sizes that the file states but holds no data for, such
        as keys that no query lists. By default, 512 MiB plus 256 times the size of the file.
    """
    with _opened(path, None if max_bytes is None else integer("max_bytes", max_bytes, 0)) as fields:
        kind = fields.text("kind")
        if kind == "linear":
            raise ValueError(
                f"{path} holds a layer with a bias: open it with "
                "compat.sparamx.SparseLinear.load_from_file"
            )
        if kind == "packed":
            return packed_from(fields)
        fields.claim("shape", _bytes_for_keys(fields))
        return pattern_from(fields)


def save_linear(path: FilePath, weight: PackedMatrix, bias: jax.Array | None) -> None:
    """With a bias the file has a kind of its own, so that `load` cannot drop the bias unseen."""
    arrays = packed_arrays(_on_host(weight))
    _write(
        path, arrays if bias is None else arrays | bias_arrays(_on_host(bias)) | {"kind": "linear"}
    )


def load_linear(path: FilePath) -> tuple[PackedMatrix, jax.Array | None]:
    with _opened(path) as fields:
        kind = fields.text("kind")
        if kind in KINDS:
            raise ValueError(
                f"{path} holds a pattern, not a layer: open it with jax_sparse_attn.load"
            )
        weight = packed_from(fields)
        return weight, bias_from(fields, weight.shape[-2]) if kind == "linear" else None


def _on_host(value: Any) -> Any:
    if is_traced(value):
        raise TypeError("what is traced cannot be saved: return it from jit first")
    return jax.device_get(value)


def _write(path: FilePath, arrays: dict[str, Any]) -> None:
    # The oldest version that can hold these arrays, so that older releases open all that they can.
    version = 2 if "groups" in arrays or "bias" in arrays else 1
    contents = {"format": _FORMAT, "version": version, "fields": [*arrays], **arrays}
    write_file(path, lambda file: np.savez(file, **contents))


@contextmanager
def _opened(path: FilePath, max_bytes: int | None = None) -> Iterator[Fields]:
    """The arrays of a file from `save`. Any fault in them becomes a ValueError that names it."""
    with open(path, "rb") as file:
        start = file.read(2)
        if not b"PK".startswith(start):
            raise ValueError(f"{path} was not written by jax_sparse_attn.save: it is no .npz file")
        try:
            source = file if file.seekable() else io.BytesIO(start + file.read())
            fields = Fields(source, max_bytes)
            _check_format(path, fields)
            yield fields
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OSError) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None


def _check_format(path: FilePath, fields: Fields) -> None:
    if "format" not in fields or fields.text("format") != _FORMAT:
        raise ValueError(f"{path} was not written by jax_sparse_attn.save")
    if (version := fields.number("version")) > _VERSION:
        raise ValueError(
            f"{path} has the newer format version {version}, and this jax_sparse_attn reads up to "
            f"{_VERSION}: upgrade it"
        )
    fields.require_all_listed()
    kind = fields.text("kind")
    fields.require(kind in (*KINDS, "packed", "linear"), f"its kind is {kind!r}")


def _bytes_for_keys(fields: Fields) -> int:
    """About what planning a pattern takes for its keys, beyond as many as it has queries.

    A plan made on the host has a list for each key, while the file has one only for each query.
    """
    *batch, queries, keys = fields.sizes("shape")
    is_layout = fields.text("kind") == "block" and "list_length" not in fields
    if fields.array("dynamic", bool, ()) and not is_layout:
        return 0
    has_whole_blocks = fields.text("kind") == "block" and "masks" not in fields
    # An empty batch stores no list at all, yet one matrix is planned for its shapes.
    unlisted = keys if 0 in batch else math.prod(batch) * max(keys - queries, 0)
    return unlisted * (4 if has_whole_blocks else 16)
