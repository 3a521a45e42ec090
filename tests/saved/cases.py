"""What each file in this folder was made from, and what it must hold, worked out in NumPy.

Run this with a release installed to write the files that are missing. It replaces none. Nothing
here is random, since random streams may change.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx, serialization

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

FOLDER = Path(__file__).parent
SHAPE = (150, 300)
ROWS, COLUMNS = np.ogrid[: SHAPE[0], : SHAPE[1]]
LISTS = (ROWS * [7, 3, 3, 11] + [0, 5, 5, 9]) % 301 - 1
MATRIX = np.float32((ROWS[:9] * COLUMNS) % 5 - 2) * (COLUMNS % 3 > 0) / 4

NESTED = masks.per_head([masks.window(20, 3), masks.strided(7)])
NESTED_KEPT = np.stack([(ROWS - 20 <= COLUMNS) & (COLUMNS <= ROWS + 3), (ROWS - COLUMNS) % 7 == 0])
LAYOUTS = np.arange(2 * 3 * 5 * 10).reshape(2, 3, 5, 10) ** 2 % 7 < 2
BLOCK_LISTS = LISTS[:5] % 11 - 1
STACKED_LISTS = np.stack([LISTS, LISTS[::-1]])[:, None]
GROUPS = np.arange(150) % 7 - 1
GRAPHS = np.stack([(ROWS * 3 + COLUMNS) % 97 == 0, (ROWS + COLUMNS * 5) % 211 == 0])
INDPTR = np.arange(151) // 2 * 3
EDGES = LISTS[:, 0] % 150, LISTS[:, 3]
PADDED_EDGES = STACKED_LISTS[..., 1] % 151 - 1, STACKED_LISTS[..., 0]
MATRICES = np.stack([MATRIX, MATRIX[::-1] * (COLUMNS < 99)])
BIAS = np.arange(9, dtype=np.float32) / 8


def entries(rows, columns):
    """What `coords()` gives."""
    rows, columns = np.broadcast_arrays(rows, columns)
    return np.where((rows >= 0) & (columns >= 0), [rows, columns], -1)


def row_major(kept):
    """The entries of each matrix of `kept`, padded to the most that any has."""
    found = np.full((2, *kept.shape[:-2], kept.sum(axis=(-2, -1)).max()), -1)
    for index in np.ndindex(kept.shape[:-2]):
        found[:, *index, : kept[index].sum()] = np.nonzero(kept[index])
    return found


def in_blocks(blocks, height, width, kept=True):
    """The pairs that `kept` keeps in blocks with these rows and columns."""
    down, across = np.indices((height, width))
    rows, columns = blocks[..., None, None]
    rows, columns = np.where(rows < 0, -1, rows * height + down), columns * width + across
    kept = np.broadcast_to(kept, (*blocks.shape[1:-1], *SHAPE))
    for index in np.ndindex(kept.shape[:-2]):
        padded = np.pad(kept[index], (0, 128))
        rows[index][~padded[rows[index], columns[index]]] = -1
    return entries(rows, columns)


def every_block(layout):
    rows, columns = np.indices(layout.shape[-2:]).reshape(2, -1)
    return entries(rows, np.where(layout.reshape(*layout.shape[:-2], -1), columns, -1))


def listed_blocks(lists):
    firsts = [[-1 if x in row[:n] else x for n, x in enumerate(row)] for row in lists.tolist()]
    return entries(ROWS[: len(lists)], firsts).reshape(2, -1)


def touched(kept, height, width):
    by_rows = np.logical_or.reduceat(kept, np.arange(0, SHAPE[0], height), axis=-2)
    return row_major(np.logical_or.reduceat(by_rows, np.arange(0, SHAPE[1], width), axis=-1))


def in_int8(w):
    scales = abs(w).max(axis=-1, keepdims=True) / np.float32(127)
    return np.round(w / scales) * scales


CSR_ENTRIES = entries(
    np.pad(np.arange(150).repeat(np.diff(INDPTR)), (0, 375), constant_values=-1), LISTS.ravel()
)
GROUPED = entries(ROWS, np.where(GROUPS[:, None] < 0, -1, LISTS[GROUPS]))

# By the name of the file: how it was made, and its `coords()`.
PATTERNS = {
    "block": (
        lambda: BlockPattern.from_mask(NESTED, SHAPE, (16, 32)),
        lambda: in_blocks(touched(NESTED_KEPT, 16, 32), 16, 32, NESTED_KEPT),
    ),
    "block_whole": (
        lambda: BlockPattern.from_layout(LAYOUTS, 32, shape=SHAPE),
        lambda: in_blocks(row_major(LAYOUTS), 32, 32),
    ),
    "block_emptied": (
        lambda: BlockPattern.from_layout(LAYOUTS[0, 0], 32, mask=masks.causal(), shape=SHAPE),
        lambda: in_blocks(row_major(LAYOUTS[0, 0]), 32, 32, COLUMNS <= ROWS),
    ),
    "block_one_row": (
        lambda: BlockPattern.from_dense(GRAPHS[1], (1, 8)),
        lambda: in_blocks(touched(GRAPHS[1], 1, 8), 1, 8, GRAPHS[1]),
    ),
    "block_dynamic": (
        lambda: BlockPattern.from_layout(
            np.eye(3, 5), 64, mask=masks.causal(), shape=SHAPE, dynamic=True
        ),
        lambda: in_blocks(every_block(np.eye(3, 5)), 64, 64, COLUMNS <= ROWS),
    ),
    "block_whole_dynamic": (
        lambda: BlockPattern.from_layout(LAYOUTS, 32, shape=SHAPE, dynamic=True),
        lambda: in_blocks(every_block(LAYOUTS), 32, 32),
    ),
    "block_lists": (
        lambda: BlockPattern.from_indices(BLOCK_LISTS, 32, SHAPE),
        lambda: in_blocks(listed_blocks(BLOCK_LISTS), 32, 32),
    ),
    "block_lists_dynamic": (
        lambda: BlockPattern.from_indices(BLOCK_LISTS[None, None], 32, SHAPE, dynamic=True),
        lambda: in_blocks(listed_blocks(BLOCK_LISTS), 32, 32)[:, None, None],
    ),
    "csr": (lambda: CSRPattern.from_coo(*EDGES, SHAPE), lambda: entries(*EDGES)),
    "csr_coo_dynamic": (
        lambda: CSRPattern.from_coo(*PADDED_EDGES, SHAPE, dynamic=True),
        lambda: entries(*PADDED_EDGES),
    ),
    "csr_rows": (lambda: CSRPattern(INDPTR, LISTS.ravel(), SHAPE), lambda: CSR_ENTRIES),
    "csr_rows_dynamic": (
        lambda: jax.jit(lambda *x: CSRPattern(*x, SHAPE))(INDPTR, LISTS.ravel()),
        lambda: CSR_ENTRIES,
    ),
    "csr_ragged": (lambda: CSRPattern.from_dense(GRAPHS), lambda: row_major(GRAPHS)),
    "top_k": (lambda: TopKPattern(LISTS, SHAPE[1]), lambda: entries(ROWS, LISTS)),
    "top_k_dynamic": (
        lambda: TopKPattern(STACKED_LISTS, SHAPE[1], dynamic=True),
        lambda: entries(ROWS, STACKED_LISTS),
    ),
    "top_k_groups": (lambda: TopKPattern(LISTS[:6], SHAPE[1], groups=GROUPS), lambda: GROUPED),
    "top_k_groups_dynamic": (
        lambda: TopKPattern(LISTS[:6], SHAPE[1], groups=GROUPS[None, None], dynamic=True),
        lambda: GROUPED[:, None, None],
    ),
}

# By the name of the file: the matrix, and the keywords of `pack`.
PACKED = {
    "packed": (MATRICES.astype(jnp.bfloat16), {}),
    "packed_float16": (MATRIX.astype(np.float16), {"capacity": 1600}),
    "packed_float32": (MATRIX[:, :70] / 3, {}),
    "packed_int8": (MATRIX, {"quantize": "int8"}),
    "packed_int8_bfloat16": (MATRICES[:, None].astype(jnp.bfloat16), {"quantize": "int8"}),
}


def model(sign=1):
    """With another sign, it has the same shapes but other values and zeros: one to restore into."""
    w = sign * MATRIX[::sign, ::sign]
    return nnx.Dict(
        plain=jsa.flax.PackedLinear(jsa.pack(w), sign * BIAS),
        narrow=jsa.flax.PackedLinear(jsa.pack(w.astype(jnp.bfloat16))),
        quantized=jsa.flax.PackedLinear(jsa.pack(w, quantize="int8"), sign * BIAS),
    )


def write_missing():
    def save(name, value):
        if not (path := FOLDER / f"{name}.npz").exists():
            jsa.save(path, value)

    for name, (make, _) in PATTERNS.items():
        save(name, make())
    for name, (w, keywords) in PACKED.items():
        save(name, jsa.pack(w, **keywords))
    state = nnx.state(model())
    if not (path := FOLDER / "model.msgpack").exists():
        path.write_bytes(serialization.to_bytes(nnx.to_pure_dict(state)))
    if not (path := FOLDER / "model_orbax").exists():
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path.resolve(), state)
        (path / "commit_success.txt").write_text("")  # It names the folder on this machine.


if __name__ == "__main__":
    write_missing()
