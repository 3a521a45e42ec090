"""Reads an archive's arrays, and checks each against what it should be."""

import io
import math
import tokenize
import zipfile
from typing import Any, BinaryIO

import numpy as np

from .._inputs import MAX_LENGTH

_MOST_AXES = 32
# Limits in bytes, as (a, b) in a + b * the size of the file.
_MOST_INFLATED = 2**16, 32
_MOST_CLAIMED = 2**29, 256

# What zipfile and NumPy raise on a malformed header, which NumPy parses as Python source.
_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
)


class Fields:
    """An archive's arrays. Faults raise BadZipFile, and stated sizes are checked before use."""

    def __init__(self, file: BinaryIO, max_bytes: int | None) -> None:
        size = file.seek(0, io.SEEK_END)
        most_inflated, most_claimed = (x + y * size for x, y in (_MOST_INFLATED, _MOST_CLAIMED))
        self._max_bytes = most_claimed if max_bytes is None else max_bytes
        try:
            self._archive = zipfile.ZipFile(file)
        except _MALFORMED as error:
            raise zipfile.BadZipFile(f"its directory cannot be read: {error}") from None
        self._members = {member.filename: member for member in self._archive.infolist()}
        self._inflated = sum(member.file_size for member in self._members.values())
        self._may_inflate = self._inflated <= most_inflated

    def __contains__(self, name: str) -> bool:
        return f"{name}.npy" in self._members

    @staticmethod
    def require(condition: Any, complaint: str) -> None:
        if not np.all(condition):
            raise zipfile.BadZipFile(complaint)

    def claim(self, name: str, size: int) -> None:
        """Call this before allocating `size` bytes that `name` asks for but holds no data for."""
        self.require(
            size <= self._max_bytes,
            f"its {name} asks for {size:,} bytes, out of proportion to the file. If you trust it, "
            f"pass max_bytes={size} to load",
        )

    def require_all_listed(self) -> None:
        """No checksum covers a zip's directory, so damage there could hide an optional array."""
        for name in self._stored("fields").flat:
            self.require(name in self, f"it has no {name}")

    def array(self, name: str, dtype: Any, shape: tuple[int | None, ...]) -> np.ndarray:
        """The array `name`, checked against `dtype` and `shape`, in which None is any size."""
        array = self._stored(name)
        sizes = (n in (None, m) for n, m in zip(shape, array.shape, strict=True))
        fits = array.dtype == dtype and array.ndim == len(shape) and all(sizes)
        self.require(fits, f"its {name} is {array.dtype}{list(array.shape)}")
        return array

    def text(self, name: str) -> str:
        return str(self._stored(name))

    def number(self, name: str) -> int:
        number = int(self.array(name, np.int64, ()))
        self.require(0 <= number <= MAX_LENGTH, f"its {name} is {number}")
        return number

    def sizes(self, name: str, fewest: int = 2) -> tuple[int, ...]:
        sizes = self.array(name, np.int64, (None,))
        self.require(
            fewest <= len(sizes) <= _MOST_AXES and ((sizes >= 0) & (sizes <= MAX_LENGTH)).all(),
            f"its {name} is {sizes}",
        )
        return tuple(map(int, sizes))

    def _stored(self, name: str) -> np.ndarray:
        self.require(name in self, f"it has no {name}")
        try:
            array = _parsed(self._contents(self._members[f"{name}.npy"]))
        except _MALFORMED as error:
            raise zipfile.BadZipFile(f"its {name} cannot be read: {error}") from None
        if array.size == 0:
            # Its other axes cost the file nothing, but planning still makes arrays along them.
            self.claim(name, 64 * array.itemsize * math.prod(max(n, 1) for n in array.shape))
        return array

    def _contents(self, member: zipfile.ZipInfo) -> bytes:
        # zipfile puts no bound on what the other methods inflate to.
        self.require(
            member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED),
            "it is compressed otherwise than by deflate: store it without compression",
        )
        self.require(
            self._may_inflate,
            f"its arrays claim {self._inflated:,} bytes, out of proportion to the file. If it was "
            "compressed after it was saved, store it without compression",
        )
        with self._archive.open(member) as stream:
            # Reading it all verifies its checksum. Given no size, zipfile inflates past the end.
            return stream.read(member.file_size)


def _parsed(contents: bytes) -> np.ndarray:
    """An .npy file's array. `np.load` would allocate whatever the header asks for."""
    stream, npy = io.BytesIO(contents), np.lib.format
    is_first_version = npy.read_magic(stream) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream, max_header_size=1024)
    held = len(contents) - stream.tell()
    if math.prod(shape) * dtype.itemsize != held or not dtype.itemsize:
        raise ValueError(f"its header claims {dtype}{list(shape)}, but it has {held} bytes")
    flat = np.frombuffer(contents, dtype, offset=stream.tell())
    return flat.reshape(shape, order="F" if is_fortran else "C")
