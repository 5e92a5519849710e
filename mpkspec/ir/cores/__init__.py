"""Cores: the kinds of task that an SM can run, each with room for fused expressions."""

from mpkspec.ir.cores.attention import Attention
from mpkspec.ir.cores.base import Core, Mismatch
from mpkspec.ir.cores.matmul import Product
from mpkspec.ir.cores.router import Router
from mpkspec.ir.cores.rowwise import Rowwise
from mpkspec.ir.expr import Attend, Expr, Route, is_heavy, received, walk
from mpkspec.ir.values import Value


def match(output: Value, root: Expr) -> Core:
    """The core that computes `root` in one task. Raises Mismatch, with the reason, if none can."""
    nodes = walk(root)
    heavy = [node for node in nodes if is_heavy(node)]
    routes = any(isinstance(node, Route) for node in nodes)
    if (heavy or routes) and received(root):
        raise Mismatch("what the ranks exchange is gathered once, by tasks of its own")
    if routes:
        return Router.match(output, root)
    if not heavy:
        return Rowwise.match(output, root)
    if any(isinstance(node, Attend) for node in heavy):
        if len(heavy) > 1:
            raise Mismatch("attention goes head by head, and a product divides its work otherwise")
        return Attention.match(output, root)
    return Product.match(output, root)
