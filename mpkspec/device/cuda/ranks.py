"""The GPUs of a model's ranks, driven as one. This is all that differs where they share a card.

Every rank gets the same allocations, and rank 0's address stands for them all.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import permutations
from typing import Any

import numpy as np

from mpkspec.device.cuda.driver import Device
from mpkspec.errors import RunError
from mpkspec.ir.values import Array

_OR_SHARE = "`--share-gpu` runs the ranks on one GPU, which tests the model but gains nothing"


@dataclass(frozen=True)
class Function:
    """A kernel, loaded on each card."""

    modules: list[Any]
    handles: list[Any]
    threads: int
    shared_bytes: int = 0
    cluster: int = 1  # blocks


def require_gpus(first: Device, ranks: int) -> None:
    if (count := first.gpu_count()) < ranks:
        raise RunError(
            f"{ranks} ranks need {ranks} GPUs, but CUDA sees {count}; "
            f"lower `--tensor-parallel`, or check CUDA_VISIBLE_DEVICES. {_OR_SHARE}"
        )


def connect(cards: Sequence[Device]) -> None:
    """Access is granted one way at a time. One cubin must serve them all."""
    if os.environ.get("CUDA_LAUNCH_BLOCKING", "0") not in ("", "0"):
        raise RunError("the GPUs' kernels must run at the same time; unset CUDA_LAUNCH_BLOCKING")
    for own, peer in permutations(cards, 2):
        if replace(own.gpu, name="", sms=0) != replace(peer.gpu, name="", sms=0):
            problem = "are not of one architecture"
        elif not own.has_access_to(peer):
            problem = "have no peer access"
        elif not own.has_atomics_on(peer):
            problem = "have no native peer atomics"
        else:
            continue
        advice = "choose GPUs that are alike and joined by NVLink, with CUDA_VISIBLE_DEVICES"
        raise RunError(f"{own} and {peer} {problem}; {advice}")
    for own, peer in permutations(cards, 2):
        own.map_memory_of(peer)


class Ranks:
    def __init__(self, devices: Sequence[Device]) -> None:
        """A device for each rank: all the same one, or all different and connected."""
        self.devices, self.cards, self.first = devices, list(dict.fromkeys(devices)), devices[0]
        self.on_a_card = len(devices) // len(self.cards)
        self.gpu = min((card.gpu for card in self.cards), key=lambda gpu: gpu.sms)
        self.has_watchdog = any(card.has_watchdog for card in self.cards)
        self.most_prefetch_bytes = min(card.most_prefetch_bytes for card in self.cards)
        self._twins: dict[int, tuple[int, Sequence[int]]] = {}  # the size, and each rank's address

    def __len__(self) -> int:
        return len(self.devices)

    def activate(self) -> None:
        """For the calling thread. Between calls here, rank 0's card is the current one."""
        self.first.activate()

    def _in_turn(self, devices: Sequence[Device]) -> Iterator[tuple[int, Device]]:
        try:
            for number, device in enumerate(devices):
                if len(self.cards) > 1:
                    device.activate()
                yield number, device
        finally:
            if len(self.cards) > 1:
                self.activate()

    def each(self) -> Iterator[tuple[int, Device]]:
        """Each rank, while its device is the current one."""
        return self._in_turn(self.devices)

    def close(self) -> None:
        if len(self.cards) > 1:
            with suppress(RunError):
                self.synchronize()  # a kernel that was left running may still write to a peer
        for card in self.cards:
            card.close()

    # ---- Memory

    def free_bytes(self) -> int:
        """That every rank can still have."""
        return min(card.free_bytes() for _, card in self._in_turn(self.cards)) // self.on_a_card

    def allocate(self, size_bytes: int) -> int:
        addresses = []
        with ExitStack() as undo:
            for _, device in self.each():
                addresses.append(device.allocate(size_bytes))
                undo.callback(device.free, addresses[-1])
            undo.pop_all()
        return self.adopt(addresses, size_bytes)

    def adopt(self, addresses: Sequence[int], size_bytes: int) -> int:
        """Takes an allocation that each rank's device has made."""
        self._twins[addresses[0]] = size_bytes, addresses
        return addresses[0]

    def on_rank(self, address: int, rank: int) -> int:
        """A null pointer, or one to the host's memory, is the same for all."""
        for start, (size_bytes, addresses) in self._twins.items() if rank else ():
            if start <= address < start + max(size_bytes, 1):
                return addresses[rank] + address - start
        return address

    def allocate_on_host(self, count: int, dtype: Any) -> Array:
        return self.first.allocate_on_host(count, dtype)

    def free(self, address: int) -> None:
        if address not in self._twins:
            return self.first.free(address)
        _, addresses = self._twins.pop(address)
        for rank, device in self.each():
            device.free(addresses[rank])
        return None

    def fill(self, address: int, size_bytes: int, byte: int) -> None:
        for rank, device in self.each():
            device.fill(self.on_rank(address, rank), size_bytes, byte)

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        for rank, device in self.each():
            device.copy(self.on_rank(target, rank), self.on_rank(source, rank), size_bytes)

    def write(self, address: int, data: Array) -> None:
        for rank, device in self.each():
            device.write(self.on_rank(address, rank), data)

    def upload(self, data: Array) -> int:
        self.write(address := self.allocate(data.nbytes), data)
        return address

    def read(self, address: int, into: Array) -> Array:
        """Rank 0's."""
        return self.first.read(address, into)

    def read_all(self, address: int, shape: Sequence[int], dtype: Any) -> Array:
        """[ranks, *shape]"""
        data = np.empty((len(self), *shape), dtype)
        for rank, device in self.each() if data.size else ():
            device.read(self.on_rank(address, rank), data[rank])
        return data

    # ---- Kernels

    def load(
        self, image: bytes, name: str, threads: int, shared_bytes: int, cluster: int
    ) -> Function:
        function = Function([], [], threads, shared_bytes, cluster)
        for _, card in self._in_turn(self.cards):
            function.modules.append(module := card.load_module(image))
            function.handles.append(card.function(module, name, shared_bytes))
        return function

    def beside(self, function: Function, name: str, threads: int) -> Function:
        """Another kernel of the same modules."""
        handles = [
            card.function(function.modules[n], name) for n, card in self._in_turn(self.cards)
        ]
        return Function(function.modules, handles, threads)

    def unload(self, function: Function) -> None:
        for number, card in self._in_turn(self.cards):
            card.free(int(function.modules[number]))

    def launch(
        self, function: Function, sms: int, records: Array, cooperative: bool = True
    ) -> None:
        """Takes a Launch record for each rank. A card's kernel runs the first of those it gets."""
        if len(self.cards) > 1:  # a kernel writes to its peers at once, so theirs must be filled
            self.synchronize()
        shape = sms * self.on_a_card, function.threads
        for number, card in self._in_turn(self.cards):
            own = [np.roll(records, -number) if number else records]
            handle, shared_bytes = function.handles[number], function.shared_bytes
            card.launch(handle, *shape, own, shared_bytes, cooperative, function.cluster)

    def is_busy(self) -> bool:
        return sum(card.is_busy() for _, card in self._in_turn(self.cards)) > 0

    def synchronize(self) -> None:
        """Waits for every card, even after one has failed. The others end by their deadlines."""
        failures = []
        for _, card in self._in_turn(self.cards):
            try:
                card.synchronize()
            except RunError as error:
                failures.append(error)
        if failures:
            raise failures[0]
