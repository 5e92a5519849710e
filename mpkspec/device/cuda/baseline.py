"""The megakernel's rival: one-row steps as CUDA graphs, with a launch for each wave of ops."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from mpkspec.device.cuda.backend import GpuExecutor
from mpkspec.device.cuda.driver import Device
from mpkspec.device.cuda.kernel import Launcher, LoadedKernel, Run
from mpkspec.emit.baseline import PerOpKernels, as_launches, build_per_op
from mpkspec.emit.tables import fetch_table, task_table
from mpkspec.errors import InputError, RunError
from mpkspec.ir.program import LONG, StepKind
from mpkspec.ir.values import Array
from mpkspec.lower.pipeline import Lowered

_GRAPH_STEPS = 4  # launches overlap from step to step within a graph, but not between graphs
_STEPS_AHEAD = 8  # of the last token heard, so that the GPU never waits for the host
_FIRST_STEPS = 2  # sent singly: time spent launching must not hide when the first token came


def launch_config(cu: Any, stream: Any, kernels: PerOpKernels, overlaps: bool) -> Any:
    """A launch that `overlaps` may start once the one before it in the stream admits it."""
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = int(overlaps)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = kernels.program.kind.sms, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernels.source.threads, 1, 1
    config.sharedMemBytes, config.hStream = kernels.source.shared_bytes, stream
    config.attrs, config.numAttrs = [attribute], 1
    return config


class StepGraphs:
    """One kind of step on the device, as a graph of one step and a graph of several."""

    def __init__(self, cuda: Device, kernels: PerOpKernels) -> None:
        self.cuda, self.kernels = cuda, kernels
        program, source = kernels.program, kernels.source
        with ExitStack() as stack:
            module = cuda.load_module(kernels.cubin.image)
            stack.callback(cuda.free, int(module))
            self._functions = {name: self._function(module, name) for name in set(kernels.launches)}
            self._request, self._first_position = (
                int(cuda.call("cuModuleGetGlobal", module, name)[0])
                for name in (b"request", b"first_position")
            )
            self.tables = {
                "tasks": cuda.upload(task_table(program, source)),
                "fetches": cuda.upload(fetch_table(program)),
                "queue_start": cuda.upload(program.tasks.queue_start.astype(np.uint32)),
            }
            for address in self.tables.values():
                stack.callback(cuda.free, address)
            self._graphs = {steps: self._capture(steps, stack) for steps in (1, _GRAPH_STEPS)}
            self.close = stack.pop_all().close

    def _function(self, module: Any, name: str) -> Any:
        function = self.cuda.function(module, name, self.kernels.source.shared_bytes)
        share = self.cuda.cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        self.cuda.call("cuFuncSetAttribute", function, share, 100)  # percent
        return function

    @property
    def blocks_an_sm(self) -> int:
        """That the driver can place, of the entry point that allows fewest."""
        shape = self.kernels.source.threads, self.kernels.source.shared_bytes
        call = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        return min(int(self.cuda.call(call, f, *shape)) for f in self._functions.values())

    def _launch_steps(self, stream: Any, steps: int) -> None:
        kernels = self.kernels
        first, later = (launch_config(self.cuda.cu, stream, kernels, on) for on in (False, True))
        queues = np.zeros(1, np.uint32)  # each launch copies it
        pointers = np.array([queues.ctypes.data], np.uint64)
        for step in range(steps):
            for wave, name in enumerate(kernels.launches):
                queues[0], config = (
                    wave * kernels.program.kind.sms,
                    later if step or wave else first,
                )
                function = self._functions[name]
                self.cuda.call("cuLaunchKernelEx", config, function, pointers.ctypes.data, 0)

    def _capture(self, steps: int, stack: ExitStack) -> Any:
        """On a stream of its own, as the default one cannot be captured."""
        cu, call = self.cuda.cu, self.cuda.call
        stream = call("cuStreamCreate", int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        stack.callback(cu.cuStreamDestroy, stream)
        call("cuStreamBeginCapture", stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        self._launch_steps(stream, steps)
        stack.callback(cu.cuGraphDestroy, graph := call("cuStreamEndCapture", stream))
        stack.callback(cu.cuGraphExecDestroy, runnable := call("cuGraphInstantiate", graph, 0))
        call("cuGraphUpload", runnable, 0)
        return runnable

    def begin(self, launch: Array) -> None:
        """Takes a Launch record, for the steps that follow."""
        self.cuda.write(self._request, launch)
        position = self.cuda.read(int(launch["sequence"]), np.empty(1, np.uint32))
        self.cuda.write(self._first_position, position)

    def replay(self, most_steps: int) -> int:
        """Returns at once, with how many steps it has queued."""
        steps = _GRAPH_STEPS if most_steps >= _GRAPH_STEPS else 1
        self.cuda.call("cuGraphLaunch", self._graphs[steps], 0)
        return steps


class GraphLauncher(Launcher):
    """Stands in for a Launcher, whose memory it shares. Steps of several rows launch as ever."""

    def __init__(self, usual: Launcher, lowered: Lowered) -> None:
        vars(self).update(vars(usual))
        self._lowered = lowered
        self._loaded: dict[tuple[str, int | None], StepGraphs] = {}
        self._running: StepGraphs | None = None
        self._steps = self._sent = 0

    def graphs(self, kind: StepKind) -> StepGraphs:
        if (key := (kind.name, self.tuning.attention_parts)) not in self._loaded:
            program = self._lowered.program(as_launches(replace(kind, tuning=self.tuning)))
            self._loaded[key] = StepGraphs(self.cuda.first, build_per_op(program, self.cuda.gpu))
        return self._loaded[key]

    def _launch(self, kernel: LoadedKernel, values: dict[str, Any], steps: int) -> None:
        if kernel.rows > 1:
            return super()._launch(kernel, values, steps)
        if values.get("traced_steps"):
            raise InputError("the baseline cannot be traced")
        graphs = self.graphs(kernel.program.kind)
        in_flight = min(self.tuning.tiles_in_flight, graphs.kernels.source.ring_slots)
        self._cancel[0], self._exits[:] = 0, 0
        graphs.begin(self._record(values | graphs.tables | {"max_steps": 1}, in_flight))
        self._running, self._steps, self._sent = graphs, steps, 0
        return self._send(_FIRST_STEPS)

    def _send(self, until: int) -> None:
        """Queues steps until there have been so many. Those past a sequence's end do nothing."""
        while self._running and self._sent < min(until, self._steps):
            most = 1 if self._sent < _FIRST_STEPS else self._steps - self._sent
            self._sent += self._running.replay(most)

    def _finish(self, kernel: LoadedKernel, run: Run) -> int:
        self.cuda.synchronize()
        running, self._running = self._running, None
        if running and self._exits["fault"].any():
            raise RunError(f"a launch of the baseline waited over {self.deadline_s:g} s for a tile")
        return super()._finish(kernel, run)

    def wait(self) -> None:
        self._send(self._steps)
        super().wait()

    def listen(self, tokens: Array) -> Iterator[list[int]]:
        """The GPU may fall idle under a slow reader. It is done once nothing more was sent."""
        heard, sent = 0, None
        while sent != self._sent:
            sent = self._sent
            for step in super().listen(tokens[heard:]):
                heard += 1
                yield step
                self.cuda.activate()  # a generator may be resumed on another thread
                self._send(heard + _STEPS_AHEAD)

    def close(self) -> None:
        self.cuda.activate()
        for graphs in self._loaded.values():
            graphs.close()


@contextmanager
def one_kernel_per_op(executor: GpuExecutor, max_length: int) -> Iterator[GraphLauncher]:
    """Within this, one-row steps run as graphs. It compiles what `max_length` tokens need."""
    usual = executor.launcher
    executor.cuda.activate()
    with closing(GraphLauncher(usual, executor.lowered)) as launcher:
        for kind in ["decode", *[LONG] * (max_length - 2 >= executor.long_from)]:
            launcher.graphs(executor.kinds[kind])
        executor.launcher = launcher
        try:
            yield launcher
        finally:
            executor.launcher = usual
