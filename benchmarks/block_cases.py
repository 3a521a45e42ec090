"""The block-sparse workloads, each stated twice: as our mask, and in the terms that peers take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jax_sparse_attn import masks

# Written with operators alone, so that it takes NumPy arrays and PyTorch tensors.
Rule = Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Case:
    shape: tuple[int, int, int, int]  # batch, length, heads, head size
    mask: masks.Mask
    block: int = 128
    causal: bool = False
    window: int | None = None  # keys, the query's own included
    documents: tuple[int, ...] | None = None  # their lengths
    rule: Rule | None = None
    layout: np.ndarray | None = None  # [heads, blocks, blocks]; never with any of the above

    @property
    def document_ids(self) -> np.ndarray | None:
        return None if self.documents is None else _ids(self.documents)

    def keeps(self, i: Any, j: Any, document_ids: Any) -> Any:
        """Everything but the layout."""
        kept = j <= i if self.causal else i + j >= 0
        if self.window is not None:
            kept = kept & (i - j < self.window)
        if document_ids is not None:
            kept = kept & (document_ids[i] == document_ids[j])
        return kept if self.rule is None else kept & self.rule(i, j)

    def first_head(self) -> np.ndarray:
        """The kept pairs of head 0, `[length, length]`."""
        length = self.shape[1]
        if self.layout is not None:
            whole = self.layout[0].repeat(self.block, axis=0).repeat(self.block, axis=1)
            return whole[:length, :length]
        positions, ids = np.arange(length, dtype=np.int32), self.document_ids
        bands = np.array_split(positions[:, None], length // 128)
        return np.concatenate([self.keeps(rows, positions, ids) for rows in bands])


def _ids(lengths: tuple[int, ...]) -> np.ndarray:
    return np.arange(len(lengths)).repeat(lengths)


def _documents(shape: tuple[int, int, int, int], lengths: tuple[int, ...]) -> Case:
    mask = masks.causal() & masks.segments(_ids(lengths))
    return Case(shape, mask, causal=True, documents=lengths)


def _random(shape: tuple[int, int, int, int], block: int) -> Case:
    side = -(-shape[1] // block)
    layout = np.random.default_rng(0).random((shape[2], side, side)) < 0.1
    layout[:, np.arange(side), np.arange(side)] = True
    return Case(shape, masks.blocks(layout, block), block, layout=layout)


def _bigbird(shape: tuple[int, int, int, int], block: int) -> Case:
    heads, side = shape[2], -(-shape[1] // block)
    row, column = np.ogrid[:side, :side]
    at_an_end = (row % (side - 1) == 0) | (column % (side - 1) == 0)
    picks = np.random.default_rng(0).integers(0, side, (heads, side, 3))
    layout = (abs(row - column) <= 1) | at_an_end | (picks[..., None] == column).any(axis=2)
    return Case(shape, masks.blocks(layout, block), block, layout=layout)


def _window(shape: tuple[int, int, int, int], keys: int) -> Case:
    return Case(shape, masks.window(keys - 1), causal=True, window=keys)


def _fixed(shape: tuple[int, int, int, int], chunk: int, summary: int) -> Case:
    def is_summary(i: Any, j: Any) -> Any:
        return j % chunk >= chunk - summary

    mask = masks.causal() & (masks.chunked(chunk) | masks.from_function(is_summary))
    return Case(
        shape, mask, 32, True, rule=lambda i, j: (i // chunk == j // chunk) | is_summary(i, j)
    )


def _strided(shape: tuple[int, int, int, int], n: int) -> Case:
    mask = masks.causal() & (masks.window(n - 1) | masks.strided(n))
    return Case(shape, mask, 32, True, rule=lambda i, j: (i - j < n) | (i % n == j % n))


def _image(shape: tuple[int, int, int, int], width: int, radius: int) -> Case:
    def is_near(i: Any, j: Any) -> Any:
        return (abs(i // width - j // width) <= radius) & (abs(i % width - j % width) <= radius)

    return Case(shape, masks.neighborhood((shape[1] // width, width), radius), 32, rule=is_near)


CASES: dict[str, Callable[[], Case]] = {
    "full": lambda: Case((2, 8192, 16, 128), masks.full()),
    "causal": lambda: Case((2, 8192, 16, 128), masks.causal(), causal=True),
    "causal_d64": lambda: Case((2, 8192, 32, 64), masks.causal(), causal=True),
    "window": lambda: _window((2, 16384, 16, 128), 1024),
    "documents": lambda: _documents(
        (2, 16384, 16, 128), (3000, 517, 4096, 1201, 260, 2500, 777, 1990, 2043)
    ),
    "random128": lambda: _random((2, 16384, 16, 128), 128),
    "random64": lambda: _random((2, 16384, 16, 128), 64),
    "random32": lambda: _random((4, 8192, 16, 64), 32),
    "random16": lambda: _random((4, 8192, 16, 64), 16),
    "bigbird": lambda: _bigbird((8, 4096, 12, 64), 64),
    "fixed": lambda: _fixed((4, 12288, 8, 64), 128, 32),
    "strided": lambda: _strided((4, 12288, 8, 64), 128),
    "image": lambda: _image((4, 16384, 8, 64), 128, 6),
}

# The same kinds, with lengths, strides, grids and head counts that suit no tile.
VARIANTS: dict[str, Callable[[], Case]] = {
    "causal_odd": lambda: Case((3, 7000, 14, 128), masks.causal(), causal=True),
    "window_odd": lambda: _window((3, 15000, 12, 128), 1100),
    "random64_odd": lambda: _random((3, 14400, 12, 128), 64),
    "random32_odd": lambda: _random((3, 9120, 20, 64), 32),
    "random16_odd": lambda: _random((5, 7504, 14, 64), 16),
    "bigbird_odd": lambda: _bigbird((6, 5056, 14, 64), 64),
    "fixed_odd": lambda: _fixed((3, 13000, 10, 64), 160, 32),
    "strided_odd": lambda: _strided((3, 13000, 10, 64), 110),
    "image_odd": lambda: _image((3, 17100, 10, 64), 150, 5),
}
