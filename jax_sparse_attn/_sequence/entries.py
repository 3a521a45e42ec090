"""Brings each device only those entries of a sparse bias, or of edge features, that it uses.

They arrive sharded evenly over the devices, in the order of the pattern's value layout.
"""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._numpy import Ints, stack_padded


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Delivery:
    """From each device to the one `shift` places after it. Lists are padded with -1."""

    sent: Any  # int32 [devices, n]: places in the sender's shard
    slots: Any  # int32 [devices, n]: where the receiver keeps them
    shift: int = field(metadata={"static": True})
    receivers: tuple[int, ...] = field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Entries:
    deliveries: tuple[Delivery, ...]
    per_device: int = field(metadata={"static": True})  # how many entries a device starts with
    kept: int = field(metadata={"static": True})  # the most entries that a device ends with

    def deliver(self, mesh_axis: str, table: jax.Array) -> jax.Array:
        """Inside shard_map: from a shard `[..., N, 1, pairs]` to `[..., N, kept, width]`."""
        own = table.reshape(*table.shape[:-2], self.per_device, -1)
        kept = jnp.zeros_like(own, shape=(*own.shape[:-2], self.kept, own.shape[-1]))
        for delivery in self.deliveries:
            moved = jnp.take(own, delivery.sent, axis=-2, mode="clip")
            if delivery.shift:
                moved = send_on(mesh_axis, moved, delivery.shift, delivery.receivers)
            place = kept.at[..., delivery.slots, :]
            kept = place.add(moved, mode="drop", wrap_negative_indices=False)
        return kept


def plan_entries(used: list[Ints], count: int) -> tuple[Entries, list[Ints]]:
    """Plans the deliveries, and returns where each device then keeps the entries in `used`.

    `used` has each step's places among `count` entries, `[devices, ...]`, with -1 for padding.
    """
    devices, deliveries = len(used[0]), []
    per_device = -(-count // devices)
    needed = [
        np.unique(np.concatenate([x[device][x[device] >= 0] for x in used]))
        for device in range(devices)
    ]
    for shift in range(devices):
        slots = [
            np.flatnonzero(x // per_device == (n - shift) % devices) for n, x in enumerate(needed)
        ]
        if receivers := tuple(device for device, x in enumerate(slots) if len(x)):
            places = [x[chosen] % per_device for x, chosen in zip(needed, slots, strict=True)]
            wanted, to = (stack_padded(x, (devices,), -1).astype(np.int32) for x in (places, slots))
            deliveries.append(Delivery(np.roll(wanted, -shift, axis=0), to, shift, receivers))
    kept: list[Ints] = [np.array([*map(np.searchsorted, needed, x)], np.int32) for x in used]
    return Entries(tuple(deliveries), per_device, max(1, *map(len, needed))), kept


def send_on(mesh_axis: str, x: jax.Array, shift: int, receivers: tuple[int, ...]) -> jax.Array:
    """Each receiver gets the array of the device `shift` places before it, and the rest zeros."""
    devices = jax.lax.axis_size(mesh_axis)
    pairs = [((device - shift) % devices, device) for device in receivers]
    received: jax.Array = jax.lax.ppermute(x, mesh_axis, pairs)
    return received
