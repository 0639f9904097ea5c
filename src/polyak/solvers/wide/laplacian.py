"""An approximate Cholesky factor of the Hessian over two categories, for groups that are poorly connected.

With the signs of one category reversed, that Hessian is a graph's Laplacian, in which a ridge is an edge to the ground.
Eliminating a vertex joins all its neighbours, which can fill the graph. Joining them by a random tree that has those
weights on average never adds an edge, and gives a good preconditioner for any graph (Kyng & Sachdeva 2016; Gao, Kyng &
Spielman 2023).
"""

from typing import Any, NamedTuple

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.lanes import spread
from polyak.engine.machine import uniform
from polyak.objective.quads import QUAD, load_quad, store_quad

_END = -1
_ROOM = 4  # entries of the factor for each edge, which is nearly always enough


class _Graph(NamedTuple):
    """Each edge is in the linked list of whichever of its vertices is eliminated first."""

    heads: np.ndarray
    nexts: np.ndarray
    ends: np.ndarray
    weights: np.ndarray


class LaplacianFactor(NamedTuple):
    """The columns for the second category, once the first has been eliminated. The last vertex is the ground."""

    order: np.ndarray  # the level of each vertex
    starts: np.ndarray
    neighbours: np.ndarray
    shares: np.ndarray  # of a vertex's weight that each neighbour has
    inverses: np.ndarray  # of those weights; 0 for the last vertex of a group that has no ground

    @classmethod
    def of(cls, pairs: Any, first_ridge: np.ndarray, second_ridge: np.ndarray) -> "LaplacianFactor":
        """`pairs` is a CSR matrix of the weights between the first category's levels and the second's."""
        skipped, size = pairs.shape
        degrees = np.bincount(pairs.indices, minlength=size)
        order = np.argsort(degrees + np.random.default_rng(0).random(size))  # a chain in its own order would drift
        ridges = np.r_[first_ridge, second_ridge[order]]
        room = _ROOM * (pairs.nnz - np.count_nonzero(np.diff(pairs.indptr)) + np.count_nonzero(ridges)) + size
        while True:
            graph = _graph(pairs, skipped + np.argsort(order).astype(np.int32), ridges)
            factor = cls(order, np.zeros(size + 1, np.int64), np.empty(room, np.int32), np.empty(room), np.zeros(size))
            edges, met = np.full((2, len(graph.heads)), _END)
            if _eliminate(graph, factor, edges, met, np.empty(len(graph.heads))):
                return factor
            room *= 2

    def solve(self, table: np.ndarray) -> np.ndarray:
        work, out = np.zeros((len(table) + 1, table.shape[1])), np.empty(table.shape)
        table.take(self.order, axis=0, out=work[:-1])
        _substitute(self, work)
        out[self.order] = work[:-1]
        return out


def _graph(pairs: Any, vertices: np.ndarray, ridges: np.ndarray) -> _Graph:
    grounded, ground = np.flatnonzero(ridges).astype(np.int32), np.int32(len(ridges))
    owners = np.r_[np.arange(pairs.shape[0], dtype=np.int32).repeat(np.diff(pairs.indptr)), grounded]
    ends = np.r_[vertices[pairs.indices], np.full(len(grounded), ground)]
    graph = _Graph(np.full(ground + 1, _END, np.int32), owners, ends, np.r_[pairs.data, ridges[grounded]])
    _thread_lists(graph)
    return graph


@kernel
def _thread_lists(graph: _Graph) -> None:
    """`nexts` arrives holding the owner of each edge."""
    for edge in range(len(graph.nexts)):
        owner = graph.nexts[edge]
        graph.nexts[edge], graph.heads[owner] = graph.heads[owner], edge


@kernel
def _eliminate(graph: _Graph, factor: LaplacianFactor, edges: np.ndarray, met: np.ndarray, above: np.ndarray) -> bool:
    """Fill in the factor, and say whether it had room. The other three are scratch space, one value a vertex."""
    heads, nexts, ends, weights = graph
    skipped = len(heads) - 1 - len(factor.order)
    for vertex in range(len(heads) - 1):
        count = _distinct_edges(graph, vertex, edges, met)
        _sort_by_weight(edges, count, weights)
        total = 0.0
        for j in range(count - 1, -1, -1):
            above[j] = total
            total += weights[edges[j]]
        column = vertex - skipped
        if column >= 0:
            start = factor.starts[column]
            if start + count > len(factor.shares):
                return False
            factor.starts[column + 1], factor.inverses[column] = start + count, 1 / total if count else 0.0
            for j in range(count):
                factor.neighbours[start + j] = ends[edges[j]] - skipped
                factor.shares[start + j] = weights[edges[j]] / total
        for j in range(count - 1):  # each edge moves on to join its end to a heavier one's, which is drawn by weight
            edge, drawn = edges[j], uniform(vertex * len(heads) + j) * above[j]
            low, high = j + 1, count - 1
            while low < high:
                middle = (low + high) // 2
                low, high = (low, middle) if above[middle] <= drawn else (middle + 1, high)
            owner, ends[edge] = min(ends[edge], ends[edges[low]]), max(ends[edge], ends[edges[low]])
            weights[edge] *= above[j] / total
            nexts[edge], heads[owner] = heads[owner], edge
    return True


@inline
def _distinct_edges(graph: _Graph, vertex: int, edges: np.ndarray, met: np.ndarray) -> int:
    """List a vertex's edges, merging those to the same neighbour, and count them."""
    count, edge = 0, graph.heads[vertex]
    while edge != _END:
        earlier = met[graph.ends[edge]]
        if earlier != _END:
            graph.weights[earlier] += graph.weights[edge]
        elif graph.weights[edge] > 0:
            met[graph.ends[edge]] = edges[count] = edge
            count += 1
        edge = graph.nexts[edge]
    for j in range(count):
        met[graph.ends[edges[j]]] = _END
    return count


@inline
def _sort_by_weight(edges: np.ndarray, count: int, weights: np.ndarray) -> None:
    """Shell's sort needs no memory, and most lists are very short."""
    gap = count
    while gap > 1:
        gap = max(1, gap // 3)
        for j in range(gap, count):
            edge, k = edges[j], j
            while k >= gap and weights[edges[k - gap]] > weights[edge]:
                edges[k] = edges[k - gap]
                k -= gap
            edges[k] = edge


@kernel
def _substitute(factor: LaplacianFactor, work: np.ndarray) -> None:
    size, width, starts = len(factor.order), work.shape[1], factor.starts
    for c in range(0, width, QUAD):
        for vertex in range(size):
            value = load_quad(work, vertex * width + c)
            for k in range(starts[vertex], starts[vertex + 1]):
                at = factor.neighbours[k] * width + c
                store_quad(work, at, load_quad(work, at) + spread(factor.shares[k]) * value)
        store_quad(work, size * width + c, spread(0.0))
        for vertex in range(size - 1, -1, -1):
            value = spread(factor.inverses[vertex]) * load_quad(work, vertex * width + c)
            for k in range(starts[vertex], starts[vertex + 1]):
                value += spread(factor.shares[k]) * load_quad(work, factor.neighbours[k] * width + c)
            store_quad(work, vertex * width + c, value)
