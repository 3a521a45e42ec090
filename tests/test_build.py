"""The choices that a build makes, on mock machines, and sources as other platforms see them."""

import os
import platform
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from build_backend import cuda_toolchain

ROOT = Path(__file__).parent.parent


class Machine:
    """Has no CUDA program but those that a test gives it."""

    def __init__(self, root):
        self.root = root

    def _program(self, name, script):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return str(path)

    def add_gpu(self, capability, driver=580):
        self._program("bin/nvidia-smi", f"echo '{capability}, {driver}.65.06'")

    def add_nvcc(self, release, folder=".", error=None):
        codes = "sm_75 sm_80 sm_86 sm_90" + (" sm_100 sm_120" if float(release) >= 12.8 else "")
        script = f"""case $1 in
            --version) echo 'Cuda compilation tools, release {release}, V{release}.88';;
            --list-gpu-code) printf '%s\\n' {codes};;
            *) {f"echo '{error}' >&2; exit 1" if error else ""};;
        esac"""
        return self._program(f"{folder}/bin/nvcc", script)

    def install_wheels(self):
        """As pip does between the two hooks."""
        releases = {x.partition("==")[2] for x in cuda_toolchain.requirements()}
        assert len(releases) == 1
        return self.add_nvcc(releases.pop().removesuffix(".*"), "site/nvidia/cu13")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    for variable in ("JSA_CUDA", "JSA_CUDA_ARCHS", "CUDACXX", "CUDAHOSTCXX"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    (tmp_path / "site/nvidia").mkdir(parents=True)
    (tmp_path / "site/nvidia/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.delitem(sys.modules, "nvidia", raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.36"))
    return Machine(tmp_path)


def chosen(name="JSA_NVCC"):
    assert cuda_toolchain.requirements() == []
    return cuda_toolchain.cmake_defines()[name]


def test_cuda_is_built_where_there_is_an_nvcc_unless_it_is_off(machine, monkeypatch):
    assert chosen() == ""
    nvcc = machine.add_nvcc("13.0")
    assert chosen() == nvcc
    machine.add_gpu("9.0")
    monkeypatch.setenv("JSA_CUDA", "off")
    assert chosen() == ""


def test_an_old_nvcc_or_an_old_gpu_does_not_stop_a_cpu_build(machine):
    machine.add_nvcc("11.8")
    assert chosen() == ""
    machine.add_gpu("6.1", driver=470)
    assert chosen() == ""


@pytest.mark.parametrize("has_gpu", [False, True])
def test_an_old_nvcc_gives_way_to_a_download(machine, monkeypatch, has_gpu):
    machine.add_nvcc("12.4")
    if has_gpu:
        machine.add_gpu("9.0")
    else:
        monkeypatch.setenv("JSA_CUDA", "ON")
    assert "nvidia-cuda-nvcc==13.0.*" in cuda_toolchain.requirements()
    with pytest.raises(SystemExit, match=r"is version 12\.4.*isolate the build"):
        cuda_toolchain.cmake_defines()
    assert machine.install_wheels() == chosen()


def test_a_new_glibc_gets_an_nvcc_whose_headers_agree_with_it(machine, monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "2.42"))
    machine.add_gpu("9.0")
    machine.add_nvcc("13.0", error="exception specification is incompatible")
    assert "nvidia-cuda-crt==13.2.*" in cuda_toolchain.requirements()
    with pytest.raises(SystemExit, match="exception specification"):
        cuda_toolchain.cmake_defines()
    assert machine.install_wheels() == chosen()


def test_an_old_driver_is_not_given_cuda_13(machine, monkeypatch):
    machine.add_gpu("8.0", driver=570)
    with pytest.raises(SystemExit, match=r"no nvcc was found.*12\.5 to 12\.9, or driver 580"):
        chosen()
    newest = machine.add_nvcc("13.0")
    with pytest.raises(SystemExit, match="driver 570 cannot load"):
        chosen()
    machine.add_nvcc("12.6", "cuda-12.6")
    assert machine.add_nvcc("12.9", "cuda-12.9") == chosen()
    monkeypatch.setenv("CUDACXX", newest)
    assert chosen() == newest


@pytest.mark.parametrize(
    ("capability", "release", "given", "expected"),
    [
        ("8.0", "13.0", "", "80;90a"),
        ("9.0", "13.0", "", "80;90a"),
        ("8.6", "13.0", "", "80;86;90a"),
        ("12.0", "13.0", "", "80;90a;120"),
        ("12.0", "12.6", "", "80;90a"),
        ("8.0", "13.0", "100f, 9.0;sm_90a", "90a;100f"),
    ],
)
def test_architectures(machine, monkeypatch, capability, release, given, expected):
    machine.add_gpu(capability)
    machine.add_nvcc(release)
    monkeypatch.setenv("JSA_CUDA_ARCHS", given)
    assert chosen("JSA_CUDA_ARCHS") == expected


@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("JSA_CUDA", "yes"),
        ("JSA_CUDA_ARCHS", "75"),
        ("JSA_CUDA_ARCHS", "120"),
        ("JSA_CUDA_ARCHS", "hopper"),
        ("CUDACXX", "missing"),
    ],
)
def test_a_bad_variable_is_named(machine, monkeypatch, variable, value):
    machine.add_nvcc("12.6")
    monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit, match=f"{variable} .*'{value}'"):
        chosen()


@pytest.mark.parametrize(
    ("python", "oldest"), [("3.11", "==0.10.2"), ("3.14", "==0.10.2"), ("3.15", "==0.11.1")]
)
def test_each_python_builds_on_the_oldest_jaxlib_that_it_has(python, oldest):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]
    pins = [x for x in map(Requirement, listed) if x.name == "jaxlib"]
    pins = [x for x in pins if not x.marker or x.marker.evaluate({"python_version": python})]
    assert [str(x.specifier) for x in pins] == [oldest]


def test_the_cpu_kernels_compile_where_int64_t_is_long_long():
    """As on macOS, where its product with a size_t has neither type."""
    source = """
        #include <cmath>
        #include <cstdint>
        #include <cstring>
        using signed_64 = long long;
        using unsigned_64 = unsigned long long;
        #define int64_t signed_64
        #define uint64_t unsigned_64
        #include "cpu/kernels.cc"
        #include "cpu/packed/product.cc"
    """
    flags = f"-I{ROOT}", "-std=c++17", "-DJSA_ISA=baseline", "-fsyntax-only", "-xc++", "-"
    compiler = os.environ.get("CXX", "c++").split()
    done = subprocess.run([*compiler, *flags], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="Python has a GIL")
def test_importing_leaves_the_gil_off(tmp_path):
    program = "import sys, jax_sparse_attn; sys.exit(sys._is_gil_enabled())"
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 0
