import gc
import importlib.metadata
import os
import sys
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field

# Set before JAX starts: test processes share one GPU, and some tests need several CPU devices.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# The suite's time goes to compiling small programs, on one process for each core.
if "XLA_FLAGS" not in os.environ:
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
        "--xla_llvm_disable_expensive_passes=true --xla_gpu_autotune_level=0"
    )
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones abort on this flag.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax
import pytest

import jax_sparse_attn as jsa
from jax_sparse_attn import _cpu

jax.config.update("jax_numpy_rank_promotion", "raise")
# Lowering would record pytest's deep stack for every operation.
jax.config.update("jax_traceback_in_locations_limit", 0)
# Tracing makes many small objects that JAX keeps, and the collector would walk them over and over.
gc.set_threshold(100_000)

HAS_GPU = jax.default_backend() == "gpu"
if os.environ.get("JSA_TEST_GPU") and not HAS_GPU:
    raise RuntimeError("JSA_TEST_GPU is set, but JAX found no GPU")


@dataclass(frozen=True)
class Backend:
    platform: str
    keyword: str | None = None
    environment: dict = field(default_factory=dict)

    def attention(self, *arguments, **keywords):
        return jsa.attention(*arguments, backend=self.keyword, **keywords)


BACKENDS = {
    f"cpu_{name}": Backend("cpu", environment={"JSA_CPU_KERNELS": name})
    for name in _cpu.instruction_sets()
}
BACKENDS["xla"] = Backend(jax.default_backend(), keyword="xla")
if HAS_GPU:
    BACKENDS["cuda_native"] = Backend("gpu", environment={"JSA_CUDA_KERNELS": "auto"})
    BACKENDS["cuda_mma"] = Backend("gpu", environment={"JSA_CUDA_KERNELS": "mma"})


def activate(name, monkeypatch):
    chosen = BACKENDS[name]
    for variable, value in chosen.environment.items():
        monkeypatch.setenv(variable, value)
    with jax.default_device(jax.devices(chosen.platform)[0]):
        yield chosen


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Every set of kernels that this machine can run."""
    yield from activate(request.param, monkeypatch)


def pytest_addoption(parser):
    parser.addoption(
        "--half",
        choices=["first", "second", "both"],
        default="both" if HAS_GPU or os.environ.get("JSA_TEST_ALL") else "first",
        help="which of the cases of the slow tests to run",
    )


def pytest_collection_modifyitems(config, items):
    """Keeps the suite short. `.ci/run` runs both halves."""
    items[:] = [x for x in items if backend_of(x) not in NEAR_TWINS or tells_twins_apart(x)]
    left_out = set() if os.environ.get("JSA_TEST_ALL") else beyond_the_sample(items)
    items[:] = [item for item in items if item not in left_out]
    # Tests that are asked for by name or by -k run whole.
    if not (config.option.keyword or any("::" in x for x in config.args)):
        left_out = other_half(items, config.getoption("--half"))
        config.hook.pytest_deselected(items=[*left_out])
        items[:] = [item for item in items if item not in left_out]


def pytest_sessionfinish():
    gc.freeze()  # pytest's last collections would walk all that JAX has cached, for seconds


def backend_of(item):
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    return parameters.get("backend", parameters.get("lowering"))


def beyond_the_sample(items):
    """Plain XLA has one path for all dtypes and sizes, and is slow to compile. It and the older
    instruction sets, which share their source with the newest, take a third of a long list.
    """
    sampled, left_out = defaultdict(list), set()
    for item in items:
        if backend_of(item) == "xla" and item.get_closest_marker("kernels_only"):
            left_out.add(item)
        elif backend_of(item) in NEAR_TWINS and "packed" not in item.nodeid:
            sampled[item.function, backend_of(item)].append(item)
        elif backend_of(item) in {"xla", "cpu_baseline", "cpu_avx2"} - {DEFAULT_KERNELS[0]}:
            if item.path.name == "test_packed.py" and backend_of(item) == "cpu_avx2":
                continue  # its expansion is its own
            sampled[item.function, backend_of(item)].append(item)
    for cases in sampled.values():
        left_out.update(set(cases) - set(cases[::3]) if len(cases) > 5 else ())
    return left_out


def other_half(items, half):
    """A test's cases are dealt out to the halves, and so are a file's tests of one case."""
    slow = [x for x in items if x.path.name not in QUICK and half != "both"]
    sizes, hands, left_out = Counter(x.function for x in slow), defaultdict(list), set()
    for item in slow:
        hands[item.function if sizes[item.function] > 1 else item.path].append(item)

    for cases in hands.values():
        shuffled = sorted(cases, key=lambda x: zlib.crc32(x.name.encode()))
        left_out.update(shuffled[half == "first" :: 2])
    return left_out


QUICK = {f"test_{name}.py" for name in "build errors explain files package reference".split()}
DEFAULT_KERNELS = [next(iter(BACKENDS)), *(["cuda_native"] if HAS_GPU else [])]
# These differ from another set, which is tested, only in packed products and in using AMX.
NEAR_TWINS = {"cpu_avx512bf16", "cpu_avx512", "cpu_emulated_amx"} - {DEFAULT_KERNELS[0]}


def tells_twins_apart(item):
    if "packed" in item.nodeid:
        return True
    has_tiles = "conforms" in item.name and "bfloat16" in item.name
    has_tiles |= item.originalname == "test_every_kernel_of_second_order"
    return has_tiles and backend_of(item) != "cpu_avx512bf16"


@pytest.fixture(params=DEFAULT_KERNELS)
def kernels(request, monkeypatch):
    """What users get on each platform."""
    yield from activate(request.param, monkeypatch)


@pytest.fixture(params=[*DEFAULT_KERNELS, "xla"])
def lowering(request, monkeypatch):
    """One set of kernels for each way of lowering, for tests of what lies above the kernels."""
    yield from activate(request.param, monkeypatch)


@pytest.fixture(autouse=True, scope="module")
def _without_earlier_programs():
    """Each compiled program maps memory, and Linux allows a process only 65,530 mappings."""
    with open("/proc/self/maps" if sys.platform == "linux" else os.devnull) as mappings:
        if sum(1 for _ in mappings) > 30_000:
            jax.clear_caches()


@pytest.fixture
def on_the_cpu():
    """On a GPU, the expected values would be multiplied in TF32."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield
