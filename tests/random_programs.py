"""Seeded `score_mod` and `mask_mod` functions. Together, the first COUNT use every operation.

Operations that jump take only numbers that every backend holds exactly.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import special

COUNT = 12


@jax.custom_jvp
def sharper(x, y):
    return x * y


sharper.defjvp(lambda x, dx: (sharper(*x), 3 * dx[0] * x[1] + jnp.sin(x[0]) * dx[1]))

# Of two numbers between -1 and 1.
SMOOTH = [
    *(
        lambda x, y, f=f: f(0.8 * x)
        for f in (
            *(jnp.exp, jnp.exp2, jnp.expm1, jnp.log1p, jnp.sin, jnp.cos, jnp.tan, jnp.tanh),
            *(jnp.arcsin, jnp.arccos, jnp.arctan, jnp.sinh, jnp.cosh, jnp.arcsinh, jnp.arctanh),
            *(jnp.square, jnp.negative, special.erf, special.erfc, jax.nn.sigmoid, jax.nn.silu),
            *(jax.nn.softplus, jax.nn.gelu, jax.nn.log_sigmoid, jax.nn.mish, jax.nn.soft_sign),
        )
    ),
    *(lambda x, y, f=f: f(x + 2.5) for f in (jnp.log, jnp.sqrt, jnp.cbrt, lax.rsqrt, jnp.arccosh)),
    lambda x, y: jnp.log2(x + 2) * y - x / (y + 2),
    lambda x, y: (x + 2) ** y + (y + 2) ** -2 + x**3,
    lambda x, y: jnp.arctan2(x, y + 2) + jnp.hypot(x + 2, y),
    lambda x, y: jnp.logaddexp(x, y),
    lambda x, y: x * lax.stop_gradient(x + y),
    lambda x, y: jax.jit(jnp.multiply)(x, y) + jax.checkpoint(jnp.sin)(x),
    sharper,
    lambda x, y: jnp.stack([x, y, x * y]) @ jnp.array([0.5, -1, 2], x.dtype),
    lambda x, y: jax.nn.softmax(jnp.concatenate([x[None], jnp.stack([y, x - y])]))[1],
    lambda x, y: (jnp.outer(jnp.stack([x, y]), jnp.stack([y, 1 - x])).T[::-1] + 2).prod() / 16,
]
# Of two odd multiples of 1/16 and 1/32.
JUMPING = [
    *(lambda x, y, f=f: f(4 * x) for f in (jnp.floor, jnp.ceil, jnp.sign, jnp.abs, jax.nn.relu)),
    lambda x, y: jnp.round(8 * x) / 8 + lax.round(8 * x) / 8,
    lambda x, y: jnp.maximum(x, y) * jnp.minimum(x, y) + jnp.clip(x, -0.5, 0.25),
    lambda x, y: lax.clamp(-0.25 + 0 * x, x, 0.5 + 0 * x) + jax.nn.elu(x) + jax.nn.leaky_relu(y),
    lambda x, y: jnp.where((x < y) ^ (x >= 0.5), x, 2 * y) + (x == y) - (x != -y),
    lambda x, y: jnp.fmod(x, 0.375) + x % 0.75 + jnp.copysign(y, x),
    lambda x, y: lax.stop_gradient(x * 5.6875).astype(jnp.bfloat16) * y * jnp.isfinite(y),
    lambda x, y: lax.stop_gradient(x * 2049 / 1024).astype(jnp.float16) * y,
    lambda x, y: (100 * x).astype(np.int8) / 64 + (9 * y).astype(np.uint32) / 8,
    lambda x, y: (jnp.nextafter(*lax.stop_gradient((x, y))) > x) * y,
    lambda x, y: jnp.stack([x, y, -x]).max() + jnp.stack([x, y]).min(),
]
# Of two ints, which may be 0 or negative.
WHOLE = [
    lambda m, n: m // 3 + n % 5 - lax.rem(m, n | 1) + lax.div(m, n | 1),
    lambda m, n: (m & n) + (m | 3) - (m ^ ~n),
    lambda m, n: (m << 2) + (n >> 1) + lax.shift_right_logical(m, np.int32(29)),
    lambda m, n: abs(m) * jnp.sign(n) - jnp.minimum(m, n) + jnp.maximum(-m, n) ** 2,
    lambda m, n: jnp.bitwise_count(m).astype(m.dtype) + (m.astype(np.uint8) * np.uint8(77) // 9),
    lambda m, n: (m.astype(np.uint32) * np.uint32(0x9E3779B1) >> 28).astype(m.dtype) + n,
    lambda m, n: lax.select_n(n % 3, m, n, m - n) + jnp.stack([m > 0, n > 0]).all(),
]


def arrays_for(seed, batch, heads, positions, keys, dtype):
    """What the functions close over: the floats, and then the rest."""
    rng, tokens = np.random.default_rng(seed), max(positions, keys)
    shapes = {
        "by_head": (heads,),
        "by_query": (batch, heads, tokens),
        "by_key": (batch, tokens),
        "by_distance": (heads, 2 * tokens),
        "grid": (7, 9),
        "features": (batch, tokens, 3),
        "scalar": (),
    }
    floats = {name: rng.uniform(-1, 1, shape).astype(dtype) for name, shape in shapes.items()}
    floats["eighths"] = (rng.integers(-4, 4, (batch, tokens)) / 8).astype(dtype)
    others = {
        "numbers": rng.integers(-9, 9, (heads, tokens), np.int32),
        "documents": np.sort(rng.integers(3, size=(batch, tokens), dtype=np.int32)),
        "flags": rng.random((tokens // 16 + 1,) * 2) < 0.8,
    }
    return floats, others


def functions(seed, arrays):
    """The keywords `score_mod` and `mask_mod`."""
    a = jax.tree.map(jnp.asarray, arrays)
    tokens = a["numbers"].shape[1]

    def score_mod(score, b, h, i, j):
        rng = np.random.default_rng(seed)
        m, n = a["numbers"][h, i] - a["numbers"][0, j], (i + 2 * j) % 7 - a["numbers"][h, j]
        step = a["eighths"][b, i] - a["eighths"][b, j]
        of_pairs = [
            jnp.tanh(score),
            a["grid"][m % 7 - 7, n.clip(-9, 8)],
            (a["features"][b, i] * a["features"][b, j]).sum() / 3,
        ]
        of_any = [
            a["by_head"][h] * a["scalar"],
            a["by_query"][b, h, i],
            a["by_key"][b][j],
            a["by_distance"][h, i - j + tokens],
            jnp.take(a["by_key"][b], j - 20, fill_value=0.5),
            *of_pairs,
        ]

        def one_of(options):
            return options[rng.integers(len(options))]

        terms = [score * one_of([1, 0.5]), one_of(of_any)]
        for f in SMOOTH[seed % COUNT :: COUNT]:
            terms += [f(one_of(of_pairs), one_of(of_any)), f(one_of(of_any), one_of(of_any)) / 2]
        for f in JUMPING[seed % COUNT :: COUNT]:
            terms.append(f(step + 1 / 16, a["eighths"][0, j] + 1 / 32) * one_of(of_any))
        for f in WHOLE[seed % len(WHOLE) :: len(WHOLE)]:
            terms += [f(m, n) % 5 / 4, f(i - j, h) % 3 * one_of(of_any)]
        logit = sum(terms) / 2
        return jnp.where(m == 3, -jnp.inf, logit) if seed % 2 else logit

    def mask_mod(b, h, i, j):
        return [
            (a["documents"][b, i] == a["documents"][b, j]) | (j < 3),
            abs(i - j) < 100 + 20 * h,
            a["flags"][i // 16, j // 16],
            ((i - j) % 3 != 0) & (j <= i + 50),
            ((a["eighths"][b, i] - a["eighths"][b, j]) ** 2 < 0.3) ^ (i > 100),
        ][seed % 5]

    return {"score_mod": score_mod} | ({"mask_mod": mask_mod} if seed % 6 else {})
