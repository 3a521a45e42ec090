"""The transforms under which random calls run.

Each takes `attend(moving, fixed)`, which gives (out, lse), and the `Operands`. It returns named
results, which must equal those of the plain transform of its order.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

import jax_sparse_attn as jsa


class Operands(NamedTuple):
    moving: dict  # the arguments that are differentiated
    fixed: dict
    cotangents: tuple
    directions: dict
    others: dict  # for each argument that vmap maps, its value in another call


def forward(attend, x):
    return dict(zip(("out", "lse"), attend(x.moving, x.fixed), strict=False))


def vjp(attend, x):
    outputs, pull_back = jax.vjp(lambda moving: attend(moving, x.fixed), x.moving)
    return dict(zip(("out", "lse"), outputs, strict=False)) | pull_back(x.cotangents)[0]


def jvp(attend, x):
    outputs, tangents = jax.jvp(lambda y: attend(y, x.fixed), (x.moving,), (x.directions,))
    return dict(zip(("out", "lse"), outputs, strict=False)) | dict(
        zip(("tangent of out", "tangent of lse"), tangents, strict=False)
    )


def mapped(function, moving, fixed, others):
    """`function(moving, fixed)`, computed as the second of two calls under vmap."""

    def one(chosen):
        return function(*({k: chosen.get(k, v) for k, v in x.items()} for x in (moving, fixed)))

    own = {name: (moving | fixed)[name] for name in others}
    both = jax.tree.map(lambda *pair: jnp.stack(pair), others, own)
    return jax.tree.map(lambda y: y[1], jax.vmap(one)(both))


def vmap_of(transform, attend, x):
    def one(moving, fixed):
        return transform(attend, x._replace(moving=moving, fixed=fixed))

    return mapped(one, x.moving, x.fixed, x.others)


def vjp_of_vmap(attend, x):
    # Another call's key_mask would let this one's NaN into the gradients that the two share.
    others = {name: y for name, y in x.others.items() if name != "key_mask"}
    return vjp(partial(mapped, attend, others=others) if others else attend, x)


def checkpoint(attend, x):
    return vjp(jax.checkpoint(attend), x)


def checkpoint_in_a_scan(attend, x):
    def scanned(moving, fixed):
        layer = jax.checkpoint(lambda _: attend(moving, fixed), policy=jsa.checkpoint_policy)
        return tuple(y[0] for y in jax.lax.map(layer, jnp.zeros(1)))

    return vjp(scanned, x)


def gradient(attend, x):
    return lambda moving: jax.vjp(lambda y: attend(y, x.fixed), moving)[1](x.cotangents)[0]


# The Hessian is symmetric, so these three give the same product of it with the directions.
def jvp_of_vjp(attend, x):
    return jax.jvp(gradient(attend, x), (x.moving,), (x.directions,))[1]


def vjp_of_vjp(attend, x):
    return jax.vjp(gradient(attend, x), x.moving)[1](x.directions)[0]


def vjp_of_jvp(attend, x):
    def tangents(moving, fixed):
        return jax.jvp(lambda y: attend(y, fixed), (moving,), (x.directions,))[1]

    return gradient(tangents, x)(x.moving)


PLAIN = {"outputs": forward, "gradients": vjp, "tangents": jvp, "second": jvp_of_vjp}


class Transform(NamedTuple):
    run: Callable
    order: str  # a key of PLAIN
    share: float
    maps: bool = False
    devices: str | None = None  # what four CPU devices split: "heads", with the batch, or "tokens"

    @property
    def is_second_order(self):
        return self.order == "second"

    @property
    def has_directions(self):
        return self.order in ("tangents", "second")

    def suits(self, program):
        if program.kind.lengths and (self.is_second_order or self.devices == "heads"):
            return False
        if program.kind_name == "union" and self.devices == "tokens":
            return False
        return not (self.devices and program.on_gpu)


TRANSFORMS = {
    "forward": Transform(forward, "outputs", 16),
    "vjp": Transform(vjp, "gradients", 36),
    "jvp": Transform(jvp, "tangents", 11),
    "vmap": Transform(partial(vmap_of, forward), "outputs", 4, maps=True),
    "vmap of vjp": Transform(partial(vmap_of, vjp), "gradients", 6, maps=True),
    "vmap of jvp": Transform(partial(vmap_of, jvp), "tangents", 2, maps=True),
    "vjp of vmap": Transform(vjp_of_vmap, "gradients", 6, maps=True),
    "checkpoint": Transform(checkpoint, "gradients", 3),
    "checkpoint in a scan": Transform(checkpoint_in_a_scan, "gradients", 3),
    "jvp of vjp": Transform(jvp_of_vjp, "second", 1.5),
    "vjp of vjp": Transform(vjp_of_vjp, "second", 1),
    "vjp of jvp": Transform(vjp_of_jvp, "second", 1),
    "sharded jit": Transform(vjp, "gradients", 5, devices="heads"),
    "sequence parallel": Transform(vjp, "gradients", 1.2, devices="tokens"),
    "sequence parallel jvp": Transform(jvp, "tangents", 0.3, devices="tokens"),
}
