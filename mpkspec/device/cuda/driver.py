"""The few CUDA driver calls that running a kernel takes. Everything goes on the default stream."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from mpkspec.device.host_memory import free_host_bytes
from mpkspec.errors import RunError
from mpkspec.ir.gpu import ARCHITECTURES, Gpu, gpu_of
from mpkspec.ir.values import Array

_OLDEST_DRIVER = 13_000  # that loads what NVRTC 13.0 builds
_CAUSES = {
    "CUDA_ERROR_OUT_OF_MEMORY": "the GPU is out of memory; `nvidia-smi` shows who holds it",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": "another process may have the GPU in exclusive mode",
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "this process is not given every SM, as can happen "
    "under MPS; ask for fewer with `--sms`",
}


class NoGpuError(RunError):
    """There is no GPU that can run a megakernel. The message says why."""


class OutOfMemoryError(RunError):
    """The driver refused an allocation. It does so with some megabytes still counted as free."""


class Card:
    """What the driver says of a visible GPU, of any age. Asking takes none of its memory."""

    def __init__(self, ordinal: int = 0) -> None:
        self.ordinal, self._error_prefix = ordinal, ""
        try:
            from cuda.bindings import driver

            self.cu = driver
            self.call("cuInit", 0)
        except ImportError:
            raise NoGpuError("cuda-bindings is not installed") from None
        except RunError as error:
            raise NoGpuError(str(error)) from None
        except (RuntimeError, OSError):
            raise NoGpuError("no NVIDIA driver was found") from None
        self._handle = self.call("cuDeviceGet", ordinal)
        self.name = self.call("cuDeviceGetName", 256, self._handle).partition(b"\0")[0].decode()
        major, minor = (self._attribute(f"COMPUTE_CAPABILITY_{p}") for p in ("MAJOR", "MINOR"))
        self.capability, self.sms = (major, minor), self._attribute("MULTIPROCESSOR_COUNT")

    def __str__(self) -> str:
        return f"GPU {self.ordinal} ({self.name})"

    def call(self, name: str, *args: Any) -> Any:
        status, *results = getattr(self.cu, name)(*args)
        if status != self.cu.CUresult.CUDA_SUCCESS:
            cause = f": {_CAUSES[status.name]}" if status.name in _CAUSES else ""
            error = OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else RunError
            raise error(f"{self._error_prefix}{name} failed with {status.name}{cause}")
        return results[0] if len(results) == 1 else results

    def _attribute(self, name: str) -> int:
        attribute = getattr(self.cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self._handle))

    def gpu_count(self) -> int:
        return int(self.call("cuDeviceGetCount"))

    def has_access_to(self, peer: "Card") -> bool:
        return bool(self.call("cuDeviceCanAccessPeer", self._handle, peer._handle))

    def has_atomics_on(self, peer: "Card") -> bool:
        """Without native ones, CUDA does not promise that a signal to the peer is atomic."""
        atomics = self.cu.CUdevice_P2PAttribute.CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
        return bool(self.call("cuDeviceGetP2PAttribute", atomics, self._handle, peer._handle))


def _supported_gpu(card: Card) -> Gpu:
    if card.capability in ARCHITECTURES:
        return gpu_of(card.name, card.capability, card.sms)
    if card.capability < min(ARCHITECTURES):
        cause = "the kernel needs the cp.async and bfloat16 tensor cores that came with 8.0"
    else:
        cause = "kernels are built only for " + ", ".join(f"{a}.{b}" for a, b in ARCHITECTURES)
    major, minor = card.capability
    raise NoGpuError(f"{card.name} has compute capability {major}.{minor}, and {cause}")


class Device(Card):
    """A GPU that can run a megakernel. Closing it frees all that was allocated through it."""

    def __init__(self, imitating: Gpu | None = None, ordinal: int = 0) -> None:
        """Given a lesser GPU, it runs the code and the ring that that one would."""
        super().__init__(ordinal)
        gpu = _supported_gpu(self)
        if (version := self.call("cuDriverGetVersion")) < _OLDEST_DRIVER:
            raise NoGpuError(f"the driver is for CUDA {version // 1000}, and the kernel needs 13")
        gpu = replace(gpu, shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        self.gpu = gpu.imitating(imitating) if imitating else gpu
        # For each SM. What L2 drops before the ring takes it would be read from memory twice.
        self.most_prefetch_bytes = self._attribute("L2_CACHE_SIZE") * 2 // 3 // gpu.sms
        self.has_watchdog = bool(self._attribute("KERNEL_EXEC_TIMEOUT"))
        self._shares_host_memory = bool(self._attribute("INTEGRATED"))
        self._context = self.call("cuDevicePrimaryCtxRetain", self._handle)
        self._owned: dict[int, tuple[str, Any]] = {}  # by address: the call that frees it
        self.activate()

    def activate(self) -> None:
        """For the calling thread."""
        self.call("cuCtxSetCurrent", self._context)

    def _own(self, handle: Any, freed_by: str) -> int:
        self._owned[int(handle)] = freed_by, handle
        return int(handle)

    def free(self, address: int) -> None:
        with suppress(RunError):  # after a fault every call fails, and the first error says most
            self.call(*self._owned.pop(address))

    def close(self) -> None:
        if self._context is not None:
            self.activate()
            for address in list(self._owned):
                self.free(address)
            self.call("cuDevicePrimaryCtxRelease", self._handle)
            self._context = None

    def map_memory_of(self, peer: "Device") -> None:
        """All of it, and what it allocates later. Another model may have done so already."""
        self.activate()
        self._error_prefix = f"on {self}, "
        (status,), result = self.cu.cuCtxEnablePeerAccess(peer._context, 0), self.cu.CUresult
        if status not in (result.CUDA_SUCCESS, result.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED):
            raise RunError(f"{self} cannot map the memory of {peer}: {status.name}")

    # ---- Memory

    def free_bytes(self) -> int:
        """Where the GPU shares the host's memory, the driver counts the page cache as taken."""
        free = int(self.call("cuMemGetInfo")[0])
        return max(free, free_host_bytes() or 0) if self._shares_host_memory else free

    def allocate(self, size_bytes: int) -> int:
        return self._own(self.call("cuMemAlloc", max(size_bytes, 1)), "cuMemFree")

    def allocate_on_host(self, count: int, dtype: Any) -> Array:
        """Pinned, and with unified addressing at the same address for every GPU as for the host."""
        size_bytes = count * np.dtype(dtype).itemsize
        flags = self.cu.CU_MEMHOSTALLOC_DEVICEMAP | self.cu.CU_MEMHOSTALLOC_PORTABLE
        pointer = self.call("cuMemHostAlloc", size_bytes, flags)
        memory = (ctypes.c_char * size_bytes).from_address(self._own(pointer, "cuMemFreeHost"))
        return np.frombuffer(memory, dtype)

    def fill(self, address: int, size_bytes: int, byte: int) -> None:
        if size_bytes:
            self.call("cuMemsetD8", address, byte, size_bytes)

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        self.call("cuMemcpyDtoD", target, source, size_bytes)
        self.synchronize()

    def write(self, address: int, data: Array) -> None:
        data = np.ascontiguousarray(data)
        if data.nbytes:
            self.call("cuMemcpyHtoD", address, data.ctypes.data, data.nbytes)

    def upload(self, data: Array) -> int:
        self.write(address := self.allocate(data.nbytes), data)
        return address

    def read(self, address: int, into: Array) -> Array:
        assert into.flags.c_contiguous
        self.call("cuMemcpyDtoH", into.ctypes.data, address, into.nbytes)
        return into

    # ---- Kernels

    def load_module(self, image: bytes) -> Any:
        self._own(module := self.call("cuModuleLoadData", image), "cuModuleUnload")
        return module

    def function(self, module: Any, name: str, shared_bytes: int = 0) -> Any:
        function = self.call("cuModuleGetFunction", module, name.encode())
        limit = self.cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.call("cuFuncSetAttribute", function, limit, shared_bytes)
        return function

    def launch(
        self,
        function: Any,
        blocks: int,
        threads: int,
        args: Sequence[Any],
        shared_bytes: int = 0,
        cooperative: bool = False,
        cluster: int = 1,
    ) -> None:
        """`args` are NumPy scalars or records. A cooperative launch has all its blocks resident."""
        values = [np.asarray(arg) for arg in args]
        pointers = np.array([value.ctypes.data for value in values], np.uint64)
        attributes, names = [], self.cu.CUlaunchAttributeID
        if cooperative:
            attributes.append(own := self.cu.CUlaunchAttribute())
            own.id, own.value.cooperative = names.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
        if cluster > 1:
            attributes.append(own := self.cu.CUlaunchAttribute())
            own.id, size = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, own.value.clusterDim
            size.x, size.y, size.z = cluster, 1, 1
        config = self.cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes = shared_bytes
        config.attrs, config.numAttrs = attributes, len(attributes)
        self.call("cuLaunchKernelEx", config, function, pointers.ctypes.data, 0)

    def is_busy(self) -> bool:
        return bool(self.cu.cuStreamQuery(0)[0] == self.cu.CUresult.CUDA_ERROR_NOT_READY)

    def synchronize(self) -> None:
        self.call("cuStreamSynchronize", 0)

    def time_ms(self, work: Callable[[], None]) -> float:
        """By the device's clock."""
        begin, end = (self.call("cuEventCreate", 0) for _ in range(2))
        self.call("cuEventRecord", begin, 0)
        work()
        self.call("cuEventRecord", end, 0)
        self.synchronize()
        elapsed_ms = float(self.call("cuEventElapsedTime", begin, end))
        for event in (begin, end):
            self.call("cuEventDestroy", event)
        return elapsed_ms
