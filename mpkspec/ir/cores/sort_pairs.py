"""Experts in a batch, each read once however many rows chose it. See cuda/batch_experts.cuh."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mpkspec.ir.cores.base import Access, Core, DeviceBody, Stream
from mpkspec.ir.cores.batch import BatchProduct
from mpkspec.ir.cores.lanes import Laned
from mpkspec.ir.expr import Expr
from mpkspec.ir.expr_cuda import Line, TaskPrinter
from mpkspec.ir.expr_numpy import Memory
from mpkspec.ir.layout import ceil_div
from mpkspec.ir.values import Value

_JOB_BYTES = 256 << 10  # enough to outweigh the start of a job


@dataclass(frozen=True, eq=False)
class ListExperts(Core):
    """Lists for the loaders those that some slots of a route hold. NumPy has no loaders."""

    name, unit = "router", "route"

    output: Value
    route: Value
    slots: tuple[int, ...]

    @property
    def slot_bits(self) -> int:
        """As a signed 32-bit number, like the rest of a Shape."""
        return sum(-(1 << 31) if slot == 31 else 1 << slot for slot in self.slots)

    def list_accesses(self) -> Iterator[Access]:
        yield Access("read", self.route)
        yield Access("write", self.output)

    def run(self, memory: Memory, first: int, last: int) -> None:
        memory.write(self.output, 0, memory.read(self.route, 0, self.route.size)[:, self.slots])

    def scratch_bytes(self, rows: int) -> int:
        return 32 * 4

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        buffers = printer.activations(self.route, self.output)
        call = Line(f"list_experts<Shape>(worker, {buffers});")
        return DeviceBody({"slots": self.slot_bits}, [call])


@dataclass(frozen=True, eq=False)
class BatchExperts(Laned[BatchProduct]):
    """The same product in each of the listed slots, of which `inner` is the first."""

    name = "product"

    products: tuple[BatchProduct, ...]
    listing: ListExperts
    expected_experts: float

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(root for product in self.products for root in product.expressions)

    def shared_accesses(self) -> Iterator[Access]:
        yield Access("read", self.listing.output)
        yield from dict.fromkeys(a for product in self.products for a in product.list_accesses())

    def run(self, memory: Memory, first: int, last: int) -> None:
        for product in self.products:
            Laned.run(replace(self, inner=product), memory, first, last)

    def stream(self, rows: int) -> Stream:
        one = self.inner.stream(rows)
        return replace(
            one,
            expert=self.inner.expert,
            splits=self.lanes,
            count=self.inner.units,
            input=self.listing.output,
            job_blocks=one.group * ceil_div(_JOB_BYTES, one.group * one.unit_bytes),
            copies=self.expected_experts,
        )

    def scratch_bytes(self, rows: int) -> int:
        return self.inner.scratch_bytes(rows) + 4 * rows

    def cuda(self, printer: TaskPrinter) -> DeviceBody:
        """Every slot's code is the first's, so the others give only their operands."""
        printers = [printer, *(replace(printer, operands={}) for _ in self.products[1:])]
        for product, own in zip(self.products, printers, strict=True):
            body = product.cuda(own)
            buffers = own.activations(self.listing.route, self.listing.output)
        assert len({len(own.operands) for own in printers}) == 1
        printer.more_operands = [operand for own in printers[1:] for operand in own.operands]
        shape = body.shape | {
            "job_blocks": self.stream(1).job_blocks,
            "operands": len(printer.operands),
            "slots": self.listing.slot_bits,
            "blocks": self.inner.units,
            "lanes": self.lanes,
        }
        call = Line(f"batch_experts<Shape>(worker, output, {buffers});")
        return DeviceBody(shape, [*body.lines[:-1], call])
