"""Has NVRTC compile every kind of kernel, and every operation. It is too slow for `make test`."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_programs
from nvrtc_calls import requests_of
from test_routes import ROUTES, case, in_dtype

import jax_sparse_attn as jsa
from jax_sparse_attn import _cpu
from jax_sparse_attn._backends.compiled import kernel_names, program_code
from jax_sparse_attn._backends.compiled.kernel_images import Job


def requests_on(name, keywords_of, arrays, dtype=None, order=2):
    inputs, pattern, given = case(name)

    def attend(x):
        return jsa.attention(*x[0], pattern, **given, **keywords_of(x[1]))

    def gradient(x):
        out, pull_back = jax.vjp(attend, x)
        return pull_back(out)

    derivatives = gradient if order == 1 else lambda x: jax.jvp(gradient, (x,), (x,))
    return requests_of(derivatives, (in_dtype(inputs[:3], dtype or inputs[0].dtype), arrays))


@cache
def with_every_part():
    """For each kind of kernel, a request with a mask, dropout, and a sum of each kind."""

    def keywords(x):
        return {
            "score_mod": lambda s, b, h, i, j: s * x[i] + x[i - j] * x[i * j % 9] + x[j],
            "mask_mod": lambda b, h, i, j: i + j != 5,
            "dropout_rate": 0.1,
            "dropout_rng": jax.random.key(0),
        }

    routes = "tiles", "float32 tiles", "blocks of 64", "blocks of 32", "blocks of 16", "rows"
    routes += (
        "short",
        "shared top-k",
        "top-k of 32 heads",
        "top-k of 64 heads",
        "latent top-k",
        "one head's blocks",
    )
    requests = [x for name in routes for x in requests_on(name, keywords, np.ones(9, np.float32))]
    # The last request of a kind stands for it: for the row kernels, one with edge features.
    edges = lambda x: keywords(x) | {"edge_key": jnp.resize(x, 32)}  # noqa: E731
    requests += requests_on("rows", edges, np.ones(9, np.float32))
    paged = partial(jsa.paged_attention, softcap=2.0, mask_mod=keywords(None)["mask_mod"])
    cases = [(64, 32, "bfloat16"), (320, 1, "bfloat16")]
    for width, queries, stored in cases + [(64, 1, x) for x in ("float8_e4m3fn", "int8")]:
        query, pages = (
            np.zeros((2, queries, 1, width), jnp.bfloat16),
            jnp.zeros((2, 4, 1, width), stored),
        )
        latent = partial(paged, value_size=width - 16)
        requests += requests_of(latent, query, pages, None, np.zeros((2, 3), int), np.ones(2, int))
    return {x[1].partition(",")[0]: x for x in requests}


@cache
def of_random_program(seed):
    dtype, sizes = "float64" if seed % 4 == 3 else "float32", ROUTES["rows"][3]
    floats, others = random_programs.arrays_for(seed, 2, 2, sizes["T"], sizes["S"], dtype)

    def keywords(x):
        more = {"reproducible": seed % 2 == 1, "sparse_bias": jnp.zeros(())}
        return random_programs.functions(seed, x | others) | more

    with jax.enable_x64(dtype == "float64"):
        requests = requests_on("rows", keywords, floats, dtype, order=1)
    return next(x for x in requests if x[1].startswith("rows_by_key"))


@pytest.mark.parametrize("kind", kernel_names.KINDS)
def test_every_kind_of_kernel(kind):
    compiled = Job.of(*with_every_part()[kind]).compile()
    assert compiled.name in compiled.image
    # That would be ptxas saying that it runs the products one by one.
    assert "C751" not in compiled.log


@pytest.mark.parametrize("name", ["tiles", "each query's blocks", "rows"])
def test_the_largest_logit_and_the_weights_of_a_union(name):
    (q, k, v, *_), pattern, _ = case(name)
    other = jsa.TopKPattern(np.zeros((q.shape[1], 3), int), k.shape[1], dynamic=True)

    def both(q, k, v):
        largest = jsa.attention(q, k, v, pattern | other, return_max=True)
        return largest, jsa.attention_weights(q, k, pattern, pool=(24, 40))

    requests = requests_of(both, q, k, v)
    assert len(requests) == 6  # two sides and the weights, for Hopper and for the rest
    for request in requests:
        assert "C751" not in Job.of(*request).compile().log


def test_every_operation():
    requests = [*map(of_random_program, range(random_programs.COUNT))]
    bias = np.zeros((ROUTES["tiles"][3]["T"], ROUTES["tiles"][3]["S"]), jnp.bfloat16)
    requests += [x for x in requests_on("tiles", lambda x: {"bias": x}, bias) if x[2] == 90]

    def by_distance(x):
        return {"score_mod": lambda s, b, h, i, j: s + x[i - j]}

    requests += requests_on("tiles", by_distance, np.ones(9, np.float32), order=1)
    used = {x.name for program, *_ in requests for x in program_code.decode(program).operations}
    # Older JAX writes it with log.
    unreachable = set() if hasattr(jax.lax, "log2_p") else {"log2"}
    assert used == set(_cpu.operations.split()) - unreachable
    for request in requests:
        assert Job.of(*request).compile().log == ""


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx():
    program, name, _ = with_every_part()["rows_forward"]
    assert b".target sm_80" in Job.of(program, name, 9990).compile().image
