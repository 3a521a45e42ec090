"""save and load. Releases wrote the files in `saved/`, which must open for ever."""

import copy
import io
import json
import os
import pickle
import re
import stat
import tempfile
import tracemalloc
import zipfile
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from oracle import coin_flips, make_inputs, normal
from saved import cases
from saved.cases import BIAS, LISTS, MATRIX, PACKED, PATTERNS, SHAPE
from saved.cases import FOLDER as SAVED
from test_shortcuts import assert_keep_each_pair_once

import jax_sparse_attn as jsa
from jax_sparse_attn import BlockPattern, CSRPattern, TopKPattern, masks

FIXTURES = {
    name: PATTERNS[name][0] for name in ("block", "block_lists", "block_dynamic", "csr", "top_k")
} | {
    name: partial(jsa.pack, PACKED[name][0], **PACKED[name][1])
    for name in ("packed", "packed_int8")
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
    "column-major": lambda: CSRPattern(
        np.tile(cases.INDPTR, (2, 1)), np.stack([LISTS.ravel()] * 2, axis=1).T, SHAPE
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


@pytest.mark.parametrize(("queries", "version"), [(8, 1), (2**13, 2)])
def test_only_what_older_releases_would_misread_is_of_a_newer_version(queries, version, tmp_path):
    pattern = TopKPattern([np.arange(1000)], 1000, groups=np.zeros(queries, int), dynamic=True)
    jsa.save(tmp_path / "x.npz", pattern)
    with np.load(tmp_path / "x.npz") as arrays:
        assert (arrays["version"], "groups" in arrays) == (version, version == 2)
    assert jsa.load(tmp_path / "x.npz").shape == (queries, 1000)


LENGTH = 3900
STRIDED = masks.window(31) | masks.strided(29)
RULES = {
    "strided": masks.causal() & STRIDED,
    "dilated": masks.strided(8) & masks.window(1500, 1500) & ~masks.prefix(3),
    "fixed": masks.causal() & (masks.chunked(100) | masks.global_tokens(range(99, LENGTH, 100))),
    "fixed, by a function": masks.chunked(100) | masks.from_function(lambda i, j: j % 100 >= 85),
    "image": masks.neighborhood((29, 130), (8, 2), start=3, edge="shift"),
    "strided, in documents": STRIDED & masks.segments(np.arange(LENGTH) // 3000),
    "strided, and causal blocks": masks.causal()
    & (masks.strided(29) | masks.blocks(np.eye(31, k=-9), 128)),
}


@cache
def reordered(name):
    return BlockPattern.from_mask(RULES[name], (LENGTH, LENGTH))


def tiles_of_parts(pattern):
    return [int(x.tiles.by_query.runs[..., 1].sum()) for x in pattern._plan.shortcuts.subplans]


def saved_and_loaded(pattern, folder):
    jsa.save(folder / "x.npz", pattern)
    return jsa.load(folder / "x.npz")


def assert_attends_as(pattern, rule):
    if subplans := jax.device_get(pattern._plan.shortcuts.subplans):  # which not every device runs
        assert_keep_each_pair_once(subplans, rule, (LENGTH, LENGTH))
    # With equal scores, each output is the mean of the kept values.
    q, v = np.zeros((LENGTH, 1, 1), np.float32), normal(0, (LENGTH, 4))
    kept = rule.to_dense((LENGTH, LENGTH))
    out = jsa.attention(q, q, v[:, None], pattern, precision="highest")
    np.testing.assert_allclose(out[:, 0], kept @ v / kept.sum(1)[:, None].clip(1), atol=1e-5)


@pytest.mark.parametrize("name", RULES)
def test_a_loaded_pattern_keeps_its_reordered_tiles(name, tmp_path):
    loaded = saved_and_loaded(reordered(name), tmp_path)
    assert tiles_of_parts(loaded) == tiles_of_parts(reordered(name)) != []
    assert_attends_as(loaded, RULES[name])


def through_nnx(pattern, _):
    module = nnx.Dict(pattern=pattern)
    assert not nnx.state(module)
    return nnx.merge(*nnx.split(module))["pattern"]


COPIES = {
    "file": saved_and_loaded,
    "pickle": lambda x, _: pickle.loads(pickle.dumps(x)),
    "deepcopy": lambda x, _: copy.deepcopy(x),
    "jit": lambda x, _: jax.jit(lambda y: y)(x),
    "reshape": lambda x, _: x.reshape((1, 1)),
    "nnx": through_nnx,
}


@pytest.mark.parametrize("way", COPIES)
def test_a_copy_keeps_its_reordered_tiles_and_saves_them(way, tmp_path):
    original = reordered("strided")
    copied = COPIES[way](original, tmp_path)
    loaded = saved_and_loaded(copied, tmp_path)
    assert tiles_of_parts(loaded) == tiles_of_parts(copied) == tiles_of_parts(original)
    assert jax.tree.structure(loaded) == jax.tree.structure(copied)


def with_hints(hints, folder):
    jsa.save(path := folder / "x.npz", reordered("strided"))
    with np.load(path) as arrays:
        changed = {**arrays, "hints": hints if isinstance(hints, str) else json.dumps(hints)}
    assert changed["version"] == 1  # A release that knows no hints reads the pairs.
    np.savez(path, **changed)
    return path


@pytest.mark.parametrize(
    ("hints", "parts"),
    [
        ([["strided", 29]], 2),
        ([["strided", 29], ["window", 40, 40]], 2),
        ([["a later kind"], ["strided", 0], ["strided", 2.5], None, ["strided", 29]], 2),
        ([["neighborhood", [30, 130], 2, 0, "wrap"], ["global_keys", [5]]], 0),
        ([["&", *[["strided", 29]] * 65]], 0),
        ([["prefix", 0]] * 6 + [["strided", 29]], 0),
        pytest.param("[" * 10**5, 0, id="deep"),
        ("no JSON", 0),
    ],
)
def test_wrong_hints_change_no_result(hints, parts, tmp_path):
    loaded = jsa.load(with_hints(hints, tmp_path))
    assert len(tiles_of_parts(loaded)) == parts
    assert_attends_as(loaded, RULES["strided"])


def test_hints_take_no_more_memory_than_is_allowed(tmp_path):
    with pytest.raises(ValueError, match="its reordering asks for"):
        jsa.load(with_hints([["strided", 29]], tmp_path), max_bytes=LENGTH)


def test_every_saved_file_is_tested():
    assert {path.stem for path in SAVED.glob("*.npz")} == {*PATTERNS, *PACKED}


@pytest.mark.parametrize("name", PATTERNS)
def test_a_releases_patterns_open_whole(name):
    pattern, expected = jsa.load(SAVED / f"{name}.npz"), PATTERNS[name][1]()
    kinds = {"block": BlockPattern, "csr": CSRPattern, "top": TopKPattern}
    assert (type(pattern), pattern.shape) == (kinds[name.partition("_")[0]], SHAPE)
    assert (pattern._stored.by_key is None) == name.endswith("dynamic")
    np.testing.assert_array_equal(pattern.coords(), expected)

    # With equal scores and one-hot values, attention shows the pairs that the new plan keeps.
    leading = (1, 1, *pattern.batch_shape)[-2:]
    counts = np.zeros((*leading, *SHAPE))
    for index, rows, columns in zip(
        np.ndindex(leading), *expected.reshape(2, np.prod(leading), -1), strict=True
    ):
        np.add.at(counts[index], (rows[rows >= 0], columns[rows >= 0]), 1)
    q, k = (np.zeros((leading[0], n, leading[1], 1), np.float32) for n in SHAPE)
    out = jsa.attention(q, k, k + np.eye(SHAPE[1], dtype=np.float32)[:, None], pattern)
    weights = counts / counts.sum(axis=-1, keepdims=True).clip(1)
    np.testing.assert_allclose(out, weights.swapaxes(1, 2), rtol=1e-3)


@pytest.mark.parametrize("name", PACKED)
def test_a_releases_packed_matrices_open_whole(name):
    packed, (w, keywords) = jsa.load(SAVED / f"{name}.npz"), PACKED[name]
    assert (packed.scales is not None) == ("quantize" in keywords)
    fullest = np.count_nonzero(w, axis=(-2, -1)).max()
    assert packed.nonzeros.shape[-1] == keywords.get("capacity", fullest)
    if "quantize" in keywords:
        w = cases.in_int8(w.astype(np.float32)).astype(w.dtype)
    np.testing.assert_array_equal(np.asarray(packed.unpack()), w, strict=True)


def from_flax_bytes(state):
    data = (SAVED / "model.msgpack").read_bytes()
    assert jax.tree.structure(serialization.msgpack_restore(data)) == jax.tree.structure(
        nnx.to_pure_dict(state)
    )
    return serialization.from_bytes(nnx.to_pure_dict(state), data)


def from_orbax(state):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(SAVED.resolve() / "model_orbax", state)


@pytest.mark.parametrize("restore", [from_flax_bytes, from_orbax])
def test_a_releases_checkpoints_open_whole(restore):
    model = cases.model(sign=-1)
    nnx.update(model, restore(nnx.state(model)))
    identity = np.eye(MATRIX.shape[1], dtype=np.float32)
    results = nnx.jit(lambda model: {name: layer(identity) for name, layer in model.items()})(model)
    np.testing.assert_array_equal(results["plain"], MATRIX.T + BIAS)
    np.testing.assert_array_equal(results["narrow"], MATRIX.T)
    np.testing.assert_allclose(results["quantized"], cases.in_int8(MATRIX).T + BIAS, atol=1e-6)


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


def assert_holds_the_matrix(path):
    np.testing.assert_array_equal(jsa.load(path).unpack(), MATRIX)


@pytest.mark.parametrize("mode", [0o600, 0o666, 0o750])
def test_saving_through_a_link_keeps_the_link_the_mode_and_the_owner(mode, tmp_path):
    file, link = tmp_path / "file", tmp_path / "link"
    link.symlink_to("file")
    jsa.save(link, jsa.pack(-MATRIX))
    file.chmod(mode)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(file, *owner)
    os.utime(file, (0, 0))
    jsa.save(link, jsa.pack(MATRIX))
    found = file.stat()
    assert (stat.S_IMODE(found.st_mode), found.st_uid, found.st_gid) == (mode, *owner)
    assert found.st_mtime > 0
    assert link.is_symlink()
    assert_holds_the_matrix(file)


def test_a_fifo_stays_and_carries_the_file(tmp_path):
    os.mkfifo(path := tmp_path / "fifo")
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # The file fits in the pipe's buffer.
    jsa.save(path, jsa.pack(MATRIX, quantize="int8"))
    assert path.is_fifo()
    with open(reader, "rb") as pipe:
        contents = pipe.read()

    reader, writer = os.pipe()
    with open(writer, "wb") as pipe:
        pipe.write(contents)
    with open(reader, "rb"):
        assert_same(jsa.load(f"/dev/fd/{reader}"), FIXTURES["packed_int8"]())


def test_a_file_with_only_a_descriptor_is_written_into(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        jsa.save(f"/dev/fd/{file.fileno()}", jsa.pack(MATRIX))
        assert os.listdir(tmp_path) == []
        assert_holds_the_matrix(f"/dev/fd/{file.fileno()}")


@pytest.mark.parametrize(
    "name", ["file/x", "missing/x", "missing/", "folder", "loop", "x" * 300], ids=lambda x: x[:9]
)
def test_a_path_that_cannot_be_written_is_named(name, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(OSError, match=re.escape(f"'{tmp_path}/{name}'")):
        jsa.save(f"{tmp_path}/{name}", jsa.pack(MATRIX))
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["file", "folder", "loop"]


@contextmanager
def not_as_root():
    """Root may write to anything."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o444, 0o777), (0o666, 0o555)])
def test_what_is_read_only_is_not_replaced(file_mode, folder_mode):
    with tempfile.TemporaryDirectory() as folder:
        path, other = Path(folder) / "x.npz", jsa.pack(-MATRIX)
        jsa.save(path, jsa.pack(MATRIX))
        path.chmod(file_mode)
        path.parent.chmod(folder_mode)
        with not_as_root(), pytest.raises(PermissionError, match=r"x\.npz"):
            jsa.save(path, other)
        assert_holds_the_matrix(path)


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
        ("csr", {"version": 3}, "newer format version 3"),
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


def header(shape, dtype="<i4"):
    stream = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        stream, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    return stream.getvalue()


def with_member(path, name, contents, method=zipfile.ZIP_STORED, **directory):
    """A copy of a good file with one member replaced, and its entry in the directory changed."""
    with zipfile.ZipFile(SAVED / "csr.npz") as good, zipfile.ZipFile(path, "w", method) as archive:
        for member in good.namelist():
            archive.writestr(member, contents if member == f"{name}.npy" else good.read(member))
        for attribute, value in directory.items():
            setattr(archive.getinfo(f"{name}.npy"), attribute, value)


def bomb(path, method=zipfile.ZIP_DEFLATED, **directory):
    with_member(path, "indices", header((2**23,)) + bytes(2**25), method, **directory)


def empty(*shape):
    return np.zeros(shape, np.int32)


LIES = {
    "entries": lambda x: with_member(x, "indices", header((2**50,))),
    "entries that fit in memory": lambda x: with_member(x, "indices", header((2**27,))),
    "length of a text": lambda x: with_member(x, "kind", header((), "<U400000000")),
    "items of no size": lambda x: with_member(x, "fields", header((2**50,), "<U0")),
    "unclosed header": lambda x: with_member(x, "indices", header((1,)).replace(b"}", b"(")),
    "size in the directory": lambda x: with_member(
        x, "indices", header((2**48,)), file_size=2**50 + 128, compress_size=2**50 + 128
    ),
    "offset in the directory": lambda x: with_member(x, "indices", b"", header_offset=2**63),
    "bomb": bomb,
    "bomb with a small size": lambda x: bomb(x, file_size=200),
    "bomb in bzip2": lambda x: bomb(x, zipfile.ZIP_BZIP2, file_size=200),
    "keys": lambda x: rewritten("csr", x, shape=[150, 2**26]),
    "keys of lists": lambda x: rewritten("top_k", x, shape=[150, 2**26]),
    "keys of blocks": lambda x: rewritten("block", x, shape=[2, 150, 2**28]),
    "axes": lambda x: rewritten("csr", x, shape=[2**30] * 10**4),
    "entries of no matrix": lambda x: rewritten(
        "csr",
        x,
        shape=[0, 1, 1],
        indptr=empty(0, 2),
        indices=empty(0, 2**40),
        places=empty(0, 2**40),
    ),
    "keys of no matrix": lambda x: rewritten(
        "block_whole",
        x,
        shape=[0, 2**29, 2**29],
        block_size=[512, 8],
        indptr=empty(0, 2**20 + 1),
        indices=empty(0, 0),
    ),
    "length of no list": lambda x: rewritten(
        "top_k", x, shape=[0, 1], indptr=empty(1), indices=empty(0), list_length=2**40
    ),
}


@pytest.mark.parametrize("lie", LIES)
def test_a_size_that_lies_is_refused_before_its_memory_is_taken(lie, tmp_path):
    LIES[lie](path := tmp_path / "x.npz")
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"x\.npz is truncated or damaged"):
            jsa.load(path)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_many_keys_open_where_they_cost_nothing_or_are_allowed(tmp_path):
    lists = rewritten("top_k", tmp_path / "lists.npz", shape=[150, 2**30], dynamic=True)
    assert jsa.load(lists, max_bytes=0).shape == (150, 2**30)
    with pytest.raises(ValueError, match="pass max_bytes=2400 to load"):
        jsa.load(SAVED / "csr.npz", max_bytes=2399)
    assert jsa.load(SAVED / "csr.npz", max_bytes=2400).shape == SHAPE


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
