"""Reads an archive's arrays, and checks each against what it should be."""

import io
import zipfile
from typing import Any

import numpy as np

from .._inputs import MAX_LENGTH


class Fields:
    """Every complaint is a BadZipFile."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def __contains__(self, name: str) -> bool:
        return f"{name}.npy" in self._archive.namelist()

    @staticmethod
    def require(condition: Any, complaint: str) -> None:
        if not np.all(condition):
            raise zipfile.BadZipFile(complaint)

    def require_all_listed(self) -> None:
        """No checksum covers a zip's directory, so damage there could hide an optional array."""
        for name in self._stored("fields").flat:
            self.require(name in self, f"it has no {name}")

    def array(self, name: str, dtype: Any, shape: tuple[int | None, ...]) -> np.ndarray:
        """None in `shape` is any size."""
        array = self._stored(name)
        sizes = (n in (None, m) for n, m in zip(shape, array.shape, strict=True))
        fits = array.dtype == dtype and array.ndim == len(shape) and all(sizes)
        self.require(fits, f"its {name} is {array.dtype}{list(array.shape)}")
        return array

    def text(self, name: str) -> str:
        return str(self._stored(name))

    def number(self, name: str) -> int:
        return int(self.array(name, np.int64, ()))

    def sizes(self, name: str, fewest: int = 2) -> tuple[int, ...]:
        sizes = self.array(name, np.int64, (None,))
        self.require(
            len(sizes) >= fewest and ((sizes >= 0) & (sizes <= MAX_LENGTH)).all(),
            f"its {name} is {sizes}",
        )
        return tuple(map(int, sizes))

    def _stored(self, name: str) -> np.ndarray:
        self.require(name in self, f"it has no {name}")
        try:
            # Read whole first, which verifies its checksum.
            return np.lib.format.read_array(io.BytesIO(self._archive.read(f"{name}.npy")))
        except (ValueError, RuntimeError) as error:
            raise zipfile.BadZipFile(f"its {name} cannot be read: {error}") from None
