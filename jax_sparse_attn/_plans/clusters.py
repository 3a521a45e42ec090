"""Orders a graph's queries and keys into compact clusters, whose edges fill few tiles.

Each node gets a few coordinates: its distances from landmarks, by breadth-first search, averaged
over its neighbours. Recursive inertial bisection then sorts the nodes into tiles. Queries and keys
are the two sides of a bipartite graph, so the matrix need be neither symmetric nor square.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._numpy import Ints, expand_ranges
from ..masks._boxes import TILE
from .entry_tiles import Orders
from .rows import ENTRIES_PER_STEP, RowLists, compress, entries_of

Points = NDArray[np.floating[Any]]  # [nodes, coordinates]

_PROBES = 64
_LANDMARKS = 8
# A graph much longer than it is wide needs fewer landmarks, and each search takes many hops.
_LANDMARKS_IF_THIN = 3
# How many of each node's edges are sampled: for the searches, and for each round of averaging.
_EDGES_SEARCHED, _EDGES_AVERAGED = 4, (8, 128)
# A node with this many times the mean degree is a hub. Through it, all nodes would seem close.
_HUB = 8
# This many of a cluster's nodes are sampled to choose the axis along which it is bisected.
_NODES_FOR_AN_AXIS = 128
# Bisection goes on within a tile, since the CPU's kernels skip a tile's empty cells.
_SMALLEST_CLUSTER = 16


def shared_keys(by_query: RowLists, by_key: RowLists) -> float:
    """For two queries that share a key, estimates the fraction of one's other keys that both have.

    It is near a half on a mesh, and the density in a random graph.
    """
    rng, fractions = np.random.default_rng(0), []
    edges = rng.integers(by_key.offsets[-1], size=_PROBES)
    keys = by_key.offsets.searchsorted(edges, "right") - 1
    siblings = rng.integers(by_key.offsets[keys], by_key.offsets[keys + 1])
    for pair in by_key.indices[np.stack([edges, siblings], axis=1)[edges != siblings]]:
        owners, listed = entries_of(by_query, pair)
        in_both = np.count_nonzero(np.diff(np.sort(listed)) == 0)
        fractions.append((in_both - 1) / max(int(owners.searchsorted(1)) - 1, 1))
    return float(np.mean(fractions)) if fractions else 0.0


def clustered_orders(by_query: RowLists, by_key: RowLists) -> Orders:
    """The orders for one matrix. Sampling has a fixed seed, so equal lists get equal orders."""
    rng = np.random.default_rng(0)
    sides = queries, keys = _Side(by_query, 0), _Side(by_key, len(by_query.offsets) - 1)
    both_ways = (queries, keys), (keys, queries)
    ends = [own.sample(other, own.nodes, _EDGES_SEARCHED, rng) for own, other in both_ways]
    graph = _undirected(np.concatenate(ends, axis=1))
    components = _components(graph)
    points = _landmark_distances(graph, components)
    # Distances count whole hops, and one hop may span many tiles. Averages tell those apart.
    for count in _EDGES_AVERAGED:
        for own, other in both_ways:
            own.average(other, points, count, rng)
    # Hubs and isolated nodes come last, together.
    components[np.diff(graph.offsets) == 0] = len(components)
    by_side = [_bisect(points[side.nodes], components[side.nodes]) for side in sides]
    return by_side[0], by_side[1]


class _Side:
    """One side of the bipartite graph, the queries or the keys, numbered from `first` on."""

    def __init__(self, lists: RowLists, first: int) -> None:
        self._lists, self._first, self._degrees = lists, first, np.diff(lists.offsets)
        self._mean_degree = self._degrees[self._degrees > 0].mean()
        # The appended False is what padding, index -1, looks up.
        self._is_usable = np.append(
            (self._degrees > 0) & (self._degrees <= _HUB * self._mean_degree), False
        )
        self.nodes = first + np.arange(len(self._degrees))

    def sample(self, other: "_Side", nodes: Ints, count: int, rng: np.random.Generator) -> Ints:
        """`[count, nodes]`: neighbours from all along each list, or the node itself if unusable."""
        rows = nodes - self._first
        strides = self._degrees[rows] / count
        firsts = self._lists.offsets[rows] + strides * rng.random(len(rows))
        # Node by node, so that the lists are read in order.
        entries = (firsts[:, None] + strides[:, None] * np.arange(count)).astype(np.intp)
        found = self._lists.indices.take(entries, mode="clip").T.astype(np.intp, order="C")
        is_usable = self._is_usable[rows] & other._is_usable.take(found)
        return np.where(is_usable, other._first + found, nodes)

    def average(self, other: "_Side", points: Points, most: int, rng: np.random.Generator) -> None:
        """Moves each node to the mean of a sample of its neighbours."""
        count = min(most, round(self._mean_degree))
        step = ENTRIES_PER_STEP // count
        for start in range(0, len(self.nodes), step):
            nodes = self.nodes[start : start + step]
            points[nodes] = points.take(self.sample(other, nodes, count, rng), axis=0).mean(axis=0)


def _undirected(ends: Ints) -> RowLists:
    """The undirected graph, without loops, in which node x has the neighbours `ends[:, x]`."""
    starts = np.broadcast_to(np.arange(ends.shape[1]), ends.shape)
    edges = np.stack([starts[starts != ends], ends[starts != ends]], dtype=np.int32)
    return compress(edges.ravel(), edges[::-1].ravel(), ends.shape[1])


def _components(graph: RowLists) -> Ints:
    """Each node's connected component, named by its first node: by hooking and pointer jumping."""
    roots = np.arange(len(graph.offsets) - 1)
    later, earlier = roots.repeat(np.diff(graph.offsets)), graph.indices.astype(np.intp)
    while (is_open := later > earlier).any():
        later, earlier = later[is_open], earlier[is_open]
        np.minimum.at(roots, later, earlier)
        while not np.array_equal(jumped := roots[roots], roots):
            roots = jumped
        ends = roots[later], roots[earlier]
        later, earlier = np.maximum(*ends), np.minimum(*ends)
    return roots


def _landmark_distances(graph: RowLists, components: Ints) -> Points:
    """`[nodes, landmarks]`. A component's next landmark is its node farthest from all earlier."""
    nodes = np.arange(len(components))
    roots = np.flatnonzero(components == nodes)
    distances = [nearest := _distances(graph, roots)]
    is_thin = nearest.max() > 2 * np.sqrt(len(nodes))
    for _ in range((_LANDMARKS_IF_THIN if is_thin else _LANDMARKS) - 1):
        farthest = np.zeros(len(nodes), np.int64)
        np.maximum.at(farthest, components, nearest << 32 | nodes)
        distances.append(_distances(graph, farthest[roots] & 0xFFFFFFFF))
        nearest = np.minimum(nearest, distances[-1])
    return np.stack(distances, axis=1, dtype=np.float32)


def _distances(graph: RowLists, frontier: Ints) -> Ints:
    """Each node's distance in hops from the nearest node of `frontier`, by breadth-first search."""
    distances, hops = np.full(len(graph.offsets) - 1, -1), 0
    while len(frontier):
        distances[frontier], hops = hops, hops + 1
        reached = entries_of(graph, frontier)[1]
        reached = reached[distances.take(reached) < 0]
        # A node that is reached several times keeps one mark, which removes its copies.
        distances[reached] = marks = np.arange(len(reached))
        frontier = reached[distances.take(reached) == marks]
    return distances


def _bisect(points: Points, groups: Ints) -> Ints:
    """Orders the nodes by group, and bisects each group recursively, at a tile's edge if it can."""
    order = np.argsort(groups, kind="stable")
    bounds = np.flatnonzero(np.diff(groups[order], prepend=-1, append=-1))
    while True:
        starts, stops = bounds[:-1], bounds[1:]
        unit = np.where(starts // TILE < (stops - 1) // TILE, TILE, _SMALLEST_CLUSTER)
        middles = (starts + stops + unit) // (2 * unit) * unit
        if not (is_split := (starts < middles) & (middles < stops)).any():
            return order
        starts, sizes = starts[is_split], (stops - starts)[is_split]
        count = min(int(sizes.mean()), _NODES_FOR_AN_AXIS)
        sample = order[starts[:, None] + np.arange(count) * sizes[:, None] // count]
        axes = _principal_axes(points.take(sample, axis=0))
        cluster, places = expand_ranges(starts, sizes)
        nodes = order[places]
        along = np.einsum("nc,nc->n", points.take(nodes, axis=0), axes.take(cluster, axis=0))
        order[places] = nodes[np.argsort(cluster * (float(np.ptp(along)) + 1) + along)]
        bounds = np.sort(np.concatenate([bounds, middles[is_split]]))


def _principal_axes(clusters: Points) -> Points:
    """The principal axis of each of `[clusters, nodes, coordinates]`, by power iteration."""
    centred = clusters - clusters.mean(axis=1, keepdims=True)
    power = centred.mT @ centred
    for _ in range(4):
        power /= np.einsum("nii->n", power)[:, None, None] + np.finfo(np.float32).tiny
        power = power @ power
    axes: Points = power[np.arange(len(power)), np.einsum("nii->ni", power).argmax(axis=1)]
    return axes
