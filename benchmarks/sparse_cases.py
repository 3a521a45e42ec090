"""The CSR and top-k workloads."""

from typing import NamedTuple

import numpy as np


class CSRCase(NamedTuple):
    """One uniformly random mask, with its diagonal, for the whole batch."""

    batch: int
    length: int
    head_size: int
    sparsity: float

    def __str__(self) -> str:
        return f"{self.batch}x{self.length}x{self.head_size}@{self.sparsity}"


class TopKCase(NamedTuple):
    """Every query has its own random keys."""

    batch: int
    heads: int
    length: int
    head_size: int
    keys: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.heads}x{self.length}x{self.head_size}k{self.keys}"


CSR_CASES = [
    CSRCase(96, 3136, 32, 0.9844),
    CSRCase(384, 196, 32, 0.75),
    *(CSRCase(192, 785, 64, sparsity) for sparsity in (0.7, 0.9, 0.97)),
    *(CSRCase(32, 1024, 128, sparsity) for sparsity in (0.9, 0.99)),
    *(CSRCase(8, 4096, 128, sparsity) for sparsity in (0.9, 0.99, 0.999)),
    CSRCase(8, 32768, 64, 0.999),
]

TOP_K_CASES = [TopKCase(12, 8, 2000, 32, 32), TopKCase(1, 16, 16384, 128, 64)]

# The shapes of xformers' SDDMM benchmark: Swin, then ViT, then its basic ones.
SDDMM_CASES = [
    CSRCase(96, 3136, 32, 0.9844),
    CSRCase(192, 784, 32, 0.9375),
    CSRCase(384, 196, 32, 0.75),
    CSRCase(768, 49, 32, 0),
    *(
        CSRCase(batch, length, 64, sparsity)
        for length in (785, 197)
        for sparsity in (0.7, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97)
        for batch in (192, 384)
    ),
    *(
        CSRCase(batch, length, head_size, sparsity)
        for batch, length in ((32, 1024), (8, 4096))
        for sparsity in (0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999)
        for head_size in (32, 128)
    ),
]


def random_pairs(case: CSRCase) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, columns and row offsets, as int32."""
    rng, length = np.random.default_rng(0), case.length
    expected = (1 - case.sparsity) * length**2
    # The gaps between kept pairs, so that no length x length array is needed.
    gaps = rng.geometric(1 - case.sparsity, int(expected + 8 * expected**0.5))
    numbers = np.cumsum(gaps) - 1
    numbers = np.sort(np.r_[numbers[numbers < length**2], np.arange(length) * (length + 1)])
    rows, columns = np.divmod(numbers[np.diff(numbers, prepend=-1) > 0], length)
    offsets = np.searchsorted(rows, np.arange(length + 1))
    return rows.astype(np.int32), columns.astype(np.int32), offsets.astype(np.int32)
