"""Cores: the kinds of task that an SM can run, each with room for fused expressions."""

from mpkspec.ir.cores.attention import Attention
from mpkspec.ir.cores.base import Core, Mismatch
from mpkspec.ir.cores.product import Product
from mpkspec.ir.cores.rowwise import Rowwise
from mpkspec.ir.expr import Attend, Expr, is_heavy, walk
from mpkspec.ir.values import Value


def match(output: Value, root: Expr) -> Core:
    """The core that computes `root` in one task. Raises Mismatch, with the reason, if none can."""
    heavy = [node for node in walk(root) if is_heavy(node)]
    if not heavy:
        return Rowwise.match(output, root)
    if any(isinstance(node, Attend) for node in heavy):
        if len(heavy) > 1:
            raise Mismatch("attention goes head by head, and a product divides its work otherwise")
        return Attention.match(output, root)
    return Product.match(output, root)
