"""Evaluates a graph value by value in float64, with no fusion, tasks, cache or shared buffers."""

import numpy as np

from mpkspec.ir import expr
from mpkspec.ir.functions import BINARY, UNARY


def _attend(node, q, k, v):
    tokens, dim = len(q), node.cache.head_dim
    q, k, v = (x.reshape(tokens, -1, dim) for x in (q, k, v))
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    weights = np.tril(np.exp(np.einsum("ihd,jhd->hij", q, k) * node.scale))
    return np.einsum("hij,jhd->ihd", weights / weights.sum(2, keepdims=True), v).reshape(tokens, -1)


def logits(graph, weights, tokens):
    def tensor(node):
        return weights.read(node.tensor, 0, node.tensor.shape[0]).astype(np.float64)

    def in_groups(x, group):
        return x.reshape(len(x), -1, group)

    done = {}
    rules = {
        expr.Constant: lambda n: n.number,
        expr.Position: lambda n: np.arange(len(tokens))[:, None],
        expr.Read: lambda n: done[graph.definitions[n.value]],
        expr.Vector: lambda n: np.resize(tensor(n), n.width),
        expr.Lookup: lambda n: tensor(n)[tokens],
        expr.Unary: lambda n, x: UNARY[n.function](x),
        expr.Binary: lambda n, x, y: BINARY[n.function](x, y),
        expr.Mean: lambda n, x: in_groups(x, n.group).mean(2).repeat(n.group, axis=1),
        expr.Swap: lambda n, x: np.roll(in_groups(x, n.group), n.distance, 2).reshape(x.shape),
        expr.Dot: lambda n, x: x @ tensor(n).T,
        expr.Attend: _attend,
    }
    for node in expr.walk(*graph.definitions.values()):
        done[node] = rules[type(node)](node, *(done[arg] for arg in node.args))
    return done[graph.definitions[graph.logits]]
