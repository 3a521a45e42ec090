"""Compiling kernels at run time, and keeping them on disk. None of this needs a GPU."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from nvrtc_calls import requests_of
from oracle import coin_flips

import jax_sparse_attn as jsa
from jax_sparse_attn._backends.compiled import disk_cache, kernel_images, nvrtc

DATA = bytes(range(256)) * 4000
needs_nvrtc = pytest.mark.skipif(nvrtc.version() is None, reason="NVRTC is not installed")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JSA_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def was_made(key="key"):
    make = mock.Mock(return_value=DATA)
    assert disk_cache.cached(key, make) == DATA
    return make.called


def test_an_entry_is_made_once_in_a_private_folder(folder):
    assert [was_made(), was_made(), was_made("another")] == [True, False, True]
    assert folder.stat().st_mode & 0o777 == 0o700


def replace_with_a_pipe(path):
    path.unlink()
    os.mkfifo(path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path: path.write_bytes(b""),
        lambda path: path.chmod(0o666),
        replace_with_a_pipe,
    ],
)
def test_an_entry_that_is_damaged_or_that_others_may_write_is_made_again(folder, damage):
    was_made()
    damage(*folder.iterdir())
    assert [was_made(), was_made()] == [True, False]


def test_another_users_entry_is_not_loaded(monkeypatch):
    was_made()
    real = os.fstat
    monkeypatch.setattr(os, "fstat", lambda x: mock.Mock(st_uid=54321, st_mode=real(x).st_mode))
    assert was_made()


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def write_some(path, data):
        with path.open("wb") as file:
            file.write(data[:10])
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_some)
    assert [was_made(), was_made()] == [True, True]
    assert not [*folder.iterdir()]


def test_a_folder_that_cannot_be_written_only_costs_a_compilation(folder):
    folder.write_text("a file is in its way")
    assert [was_made(), was_made()] == [True, True]


def test_many_writers_at_once_leave_one_whole_entry(folder):
    with ThreadPoolExecutor(16) as pool:
        made = [*pool.map(was_made, [f"{n // 16}" for n in range(160)])]
    assert sum(made) >= 10 == len([*folder.iterdir()])
    assert not any(was_made(f"{n}") for n in range(10))


def on_rows(length, softcap=9.0):
    pattern = jsa.CSRPattern.from_dense(coin_flips(0, (length, length), 0.01))

    def attend(q, table):
        def score_mod(s, b, h, i, j):
            return s + table[i - j + length] + table[j]

        return jsa.attention(q, q, q, pattern, softcap=softcap, score_mod=score_mod)

    shapes = (length, 2, 16), (2 * length,)
    return requests_of(attend, *(jax.ShapeDtypeStruct(x, np.float32) for x in shapes))[0]


@needs_nvrtc
def test_a_kernel_is_compiled_once_for_all_lengths_and_processes():
    with mock.patch.object(nvrtc, "compile_kernel", wraps=nvrtc.compile_kernel) as spy:
        ((image, name),) = kernel_images.images(*on_rows(300))
        assert image.startswith(b"\x7fELF")
        assert b"gather_kernel" in name
        assert name in image
        kernel_images._started.cache_clear()
        assert kernel_images.images(*on_rows(400)) == [(image, name)]
        assert spy.call_count == 1
        assert kernel_images.images(*on_rows(300, softcap=8.0)) != [(image, name)]


@needs_nvrtc
def test_beside_a_gpu_lowering_starts_the_compilation(monkeypatch):
    monkeypatch.setattr(nvrtc, "local_gpus", lambda: [mock.Mock(compute_capability="9.0")])
    monkeypatch.setattr(kernel_images, "cuda_module", lambda: mock.Mock(architectures="80, 90a"))
    request = on_rows(300, softcap=7.0)
    started = kernel_images._started.cache_info().currsize
    assert kernel_images.images(*request)[0][0].startswith(b"\x7fELF")
    assert kernel_images._started.cache_info().currsize == started


@pytest.mark.parametrize("name", ["rows_forward,float32,8>(); //,0", "../x,float32,8,0"])
def test_a_stored_call_cannot_bring_its_own_source(name):
    with pytest.raises((ValueError, KeyError)):
        kernel_images.Job.of(on_rows(300)[0], name, 90)


@pytest.mark.parametrize("version", [None, (13, 0)], ids=["none", "newer than the driver"])
def test_without_a_usable_nvrtc_a_gpu_runs_plain_xla_and_says_so_once(monkeypatch, version):
    def lowered(**keywords):
        gradient = jax.grad(lambda q: jsa.attention(q, q, q, **keywords).sum())
        traced = jax.jit(gradient).trace(jax.ShapeDtypeStruct((200, 2, 16), np.float32))
        return traced.lower(lowering_platforms=("cuda",)).as_text()

    monkeypatch.setattr(nvrtc, "version", lambda: version)
    monkeypatch.setattr(nvrtc, "_driver_version", lambda: 12)
    monkeypatch.setattr(nvrtc, "local_gpus", lambda: ["a GPU"])
    nvrtc.is_missing_on_a_gpu.cache_clear()
    jax.clear_caches()
    try:
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            texts = [lowered(), lowered(softcap=7.0), lowered(softcap=6.0)]
    finally:
        nvrtc.is_missing_on_a_gpu.cache_clear()
    assert ["jsa_tile_forward" in x for x in texts] == [True, False, False]
    assert ["pip install" in str(x.message) for x in seen] == [True]
