"""save and load. The files in `saved/` are of format version 1, and must open for ever."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import coin_flips, make_inputs, normal

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

SAVED = Path(__file__).parent / "saved"
SHAPE = (150, 300)
ROWS, COLUMNS = np.ogrid[: SHAPE[0], : SHAPE[1]]
LISTS = (ROWS * [7, 3, 3, 11] + [0, 5, 5, 9]) % 301 - 1
MATRIX = np.float32((ROWS[:9] * COLUMNS) % 5 - 2) * (COLUMNS % 3 > 0) / 4
NESTED = masks.per_head([masks.window(20, 3), masks.strided(7)])

# With no random numbers, whose streams may change.
FIXTURES = {
    "block": lambda: BlockPattern.from_mask(NESTED, SHAPE, (16, 32)),
    "block_lists": lambda: BlockPattern.from_indices(LISTS[:5] % 11 - 1, 32, SHAPE),
    "block_dynamic": lambda: BlockPattern.from_layout(
        np.eye(3, 5), 64, mask=masks.causal(), shape=SHAPE, dynamic=True
    ),
    "csr": lambda: CSRPattern.from_coo(LISTS[:, 0] % 150, LISTS[:, 3], SHAPE),
    "top_k": lambda: TopKPattern(LISTS, SHAPE[1]),
    "packed": lambda: jsa.pack(
        np.stack([MATRIX, MATRIX[::-1] * (COLUMNS < 99)]).astype(jnp.bfloat16)
    ),
    "packed_int8": lambda: jsa.pack(MATRIX, quantize="int8"),
}
OTHERS = {
    "whole blocks": lambda: BlockPattern.from_layout(
        coin_flips(0, (2, 19, 38), 0.1), 8, shape=SHAPE
    ),
    "emptied blocks": lambda: BlockPattern.from_layout(
        np.ones((3, 5)), 64, mask=masks.window(9), shape=SHAPE
    ),
    "large blocks": lambda: BlockPattern.from_dense(coin_flips(0, SHAPE), 256),
    "one-row blocks": lambda: BlockPattern.from_dense(coin_flips(0, SHAPE, 0.01), (1, 8)),
    "no blocks": lambda: BlockPattern.from_mask(~masks.full(), SHAPE),
    "no matrices": lambda: BlockPattern.from_dense(np.ones((0, *SHAPE))),
    "dynamic layout": lambda: BlockPattern.from_layout(
        coin_flips(0, (2, 5, 10)), 32, shape=SHAPE, dynamic=True
    ),
    "ragged graphs": lambda: CSRPattern.from_dense(coin_flips(0, (2, *SHAPE), 0.2)),
    "no edges": lambda: CSRPattern.from_dense(np.zeros(SHAPE)),
    "traced garbage": lambda: jax.jit(lambda *x: CSRPattern(*x, SHAPE))(
        np.arange(151) * 3 + 5, LISTS.ravel() * 2
    ),
    "traced top-k": lambda: jax.jit(lambda x: TopKPattern(x, SHAPE[1]))(LISTS),
    "float16": lambda: jsa.pack(MATRIX.astype(np.float16), capacity=5000),
    "overflowed": lambda: jax.jit(lambda x: jsa.pack(x, capacity=9))(MATRIX),
    "empty matrix": lambda: jsa.pack(np.ones((3, 0), np.float32)),
}


def assert_same(loaded, original):
    assert type(loaded) is type(original)
    assert repr(loaded) == repr(original)
    if isinstance(original, jsa.PackedMatrix):
        for a, b in zip(jax.tree.leaves(loaded), jax.tree.leaves(original), strict=True):
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
        return
    np.testing.assert_array_equal(loaded.coords(), original.coords())
    assert jax.tree.structure(loaded) == jax.tree.structure(original)
    if 0 not in original.batch_shape:
        arrays = make_inputs("float32", *SHAPE, batch=(), D=4)[:3]
        np.testing.assert_allclose(
            jsa.attention(*arrays, loaded), jsa.attention(*arrays, original), atol=1e-6
        )


@pytest.mark.parametrize("name", FIXTURES | OTHERS)
def test_round_trip(name, tmp_path):
    original = (FIXTURES | OTHERS)[name]()
    jsa.save(tmp_path / "no suffix", original)
    assert os.listdir(tmp_path) == ["no suffix"]
    assert_same(jsa.load(str(tmp_path / "no suffix")), original)


@pytest.mark.parametrize("name", FIXTURES)
def test_files_of_version_1_open(name):
    assert_same(jsa.load(SAVED / f"{name}.npz"), FIXTURES[name]())


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    path = tmp_path / "weights.npz"
    jsa.save(path, jsa.pack(MATRIX))
    before = path.read_bytes()

    def fill_the_disk(file, **_):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match=r"No space left.*weights\.npz"):
        jsa.save(path, jsa.pack(-MATRIX))
    assert (os.listdir(tmp_path), path.read_bytes()) == (["weights.npz"], before)


def test_what_cannot_be_saved(tmp_path):
    with pytest.raises(TypeError, match=r"BlockPattern\.from_mask"):
        jsa.save(tmp_path / "x", masks.causal())
    with pytest.raises(TypeError, match="traced"):
        jax.jit(lambda x: jsa.save(tmp_path / "x", x))(jsa.pack(MATRIX))


def rewritten(name, path, **changes):
    arrays = {**np.load(SAVED / f"{name}.npz"), **changes}
    np.savez_compressed(path, **{name: x for name, x in arrays.items() if x is not None})
    return path


def test_a_compressed_copy_opens(tmp_path):
    assert_same(jsa.load(rewritten("csr", tmp_path / "x.npz")), FIXTURES["csr"]())


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("csr", {"version": 2}, "newer format version 2"),
        ("csr", {"format": None}, "not written by"),
        ("csr", {"kind": "mesh"}, "damaged: its kind is 'mesh'"),
        ("csr", {"indices": None}, "damaged: it has no indices"),
        ("csr", {"indices": np.array([{}])}, "damaged: its indices cannot be read"),
        ("csr", {"shape": [150, 9]}, "indices are out of range"),
        ("csr", {"places": np.zeros(150, np.int32)}, "places repeat"),
        ("top_k", {"list_length": 3}, "not all 3 long"),
        ("block", {"block_size": [16, 33]}, "block_size"),
        ("packed", {"shape": [2, 9, 200]}, "its bitmap is"),
        ("packed", {"nonzeros": np.ones((2, 5), np.uint16)}, "more nonzeros than it has"),
    ],
)
def test_wrong_contents_are_named(name, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        jsa.load(rewritten(name, tmp_path / "x.npz", **changes))


def test_foreign_and_missing_files(tmp_path):
    np.save(tmp_path / "array.npy", normal(0, 3))
    with pytest.raises(ValueError, match="not written by"):
        jsa.load(tmp_path / "array.npy")
    with pytest.raises(FileNotFoundError):
        jsa.load(tmp_path / "missing.npz")


@pytest.mark.parametrize("name", ["csr", "packed"])
def test_a_cut_or_flipped_file_never_gives_other_contents(name, tmp_path):
    data, path = (SAVED / f"{name}.npz").read_bytes(), tmp_path / "x.npz"
    expected = jax.tree.leaves(jax.device_get(FIXTURES[name]()))
    for at in range(0, len(data), 7):
        path.write_bytes(data[:at])
        with pytest.raises(ValueError, match="truncated"):
            jsa.load(path)
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            loaded = jsa.load(path)
        except ValueError:
            continue
        for a, b in zip(jax.tree.leaves(loaded), expected, strict=True):
            np.testing.assert_array_equal(a, b)
