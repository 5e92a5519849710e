"""The megakernel's rival: one-row steps as CUDA graphs, with a launch for each wave of ops."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpkspec.device.commands import COUNTER_WRAP
from mpkspec.device.cuda.backend import CudaBackend
from mpkspec.device.cuda.kernel import LoadedKernel
from mpkspec.device.cuda.launcher import Launcher
from mpkspec.device.cuda.ranks import Ranks
from mpkspec.emit.baseline import PerOpKernels, as_launches, build_per_op
from mpkspec.errors import InputError, RunError
from mpkspec.ir.bucket import DECODE
from mpkspec.ir.records import EVENT_WORDS, STEP_EVENT
from mpkspec.ir.step_tables import step_record
from mpkspec.ir.values import Array

_GRAPH_STEPS = 4  # launches overlap from step to step within a graph, but not between graphs
_STEPS_AHEAD = 12  # of the last result read, so that the GPU never waits for the host
_FIRST_STEPS = 2  # sent singly: time spent launching must not hide when the first token came


def launch_config(cu: Any, stream: Any, kernels: PerOpKernels, overlaps: bool) -> Any:
    """A launch that `overlaps` may start once the one before it in the stream admits it."""
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = int(overlaps)
    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = kernels.program.bucket.sms, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernels.source.resources.threads, 1, 1
    config.sharedMemBytes, config.hStream = kernels.source.resources.shared_bytes, stream
    config.attrs, config.numAttrs = [attribute], 1
    return config


class StepGraphs:
    """One bucket's step on the device, as a graph of one step and a graph of several."""

    def __init__(self, cuda: Ranks, kernels: PerOpKernels) -> None:
        self.cuda, self.kernels = cuda.first, kernels
        with ExitStack() as stack:
            self.loaded = LoadedKernel(cuda, kernels)
            stack.callback(self.loaded.unload)
            (module,) = self.loaded.function.modules
            self._functions = {name: self._function(module, name) for name in set(kernels.launches)}
            self._request = int(self.cuda.call("cuModuleGetGlobal", module, b"request")[0])
            self._graphs = {steps: self._capture(steps, stack) for steps in (1, _GRAPH_STEPS)}
            self.close = stack.pop_all().close

    def _function(self, module: Any, name: str) -> Any:
        function = self.cuda.function(module, name, self.kernels.source.resources.shared_bytes)
        share = self.cuda.cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        self.cuda.call("cuFuncSetAttribute", function, share, 100)  # percent
        return function

    @property
    def blocks_an_sm(self) -> int:
        """That the driver can place, of the entry point that allows fewest."""
        shape = self.loaded.function.threads, self.loaded.function.shared_bytes
        call = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        return min(int(self.cuda.call(call, f, *shape)) for f in self._functions.values())

    def _launch_steps(self, stream: Any, steps: int) -> None:
        kernels = self.kernels
        first, later = (launch_config(self.cuda.cu, stream, kernels, on) for on in (False, True))
        queues = np.zeros(1, np.uint32)  # each launch copies it
        pointers = np.array([queues.ctypes.data], np.uint64)
        for step in range(steps):
            for wave, name in enumerate(kernels.launches):
                queues[0] = wave * kernels.program.bucket.sms
                config, function = later if step or wave else first, self._functions[name]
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

    def begin(self, launches: Array) -> None:
        """Takes the Launch record for the steps that follow, and plans the first."""
        self.loaded.clear()
        self.cuda.write(self._request, launches)
        self.loaded.cuda.launch(self.loaded.first_step, 1, launches, cooperative=False)

    def replay(self, most_steps: int) -> int:
        """Returns at once, with how many steps it has queued."""
        steps = _GRAPH_STEPS if most_steps >= _GRAPH_STEPS else 1
        self.cuda.call("cuGraphLaunch", self._graphs[steps], 0)
        return steps

    def progress(self) -> tuple[int, bool]:
        """Once all that is queued has run: the steps that had rows, and whether the next has."""
        program, arguments = self.kernels.program, self.loaded.arguments
        counters = self.cuda.read(arguments["events"], np.empty((1, EVENT_WORDS), np.uint32))
        record = step_record(program.bucket.rows, program.plan.decode_parts)
        tables = self.cuda.read(arguments["steps"], np.empty(2, record.dtype))
        steps = int(counters[STEP_EVENT, 0])
        return steps, bool(tables["head"]["rows"][steps % 2])


@dataclass
class _Run:
    """The graphs that stand for one launch of the megakernel."""

    graphs: StepGraphs
    next_command: int  # the number of the first that is not in `ordered`
    ordered: int = 0  # steps
    sent: int = 0


class GraphLauncher(Launcher):
    """Takes the place of a backend's Launcher. Steps of several rows launch as ever."""

    def __init__(self, backend: CudaBackend) -> None:
        vars(self).update(vars(backend.launcher))
        self._backend = backend
        self._loaded: dict[tuple[str, int | None], StepGraphs] = {}
        self._run: _Run | None = None

    def graphs(self, bucket: str) -> StepGraphs:
        if (key := (bucket, self.tuning.attention_parts)) not in self._loaded:
            own = as_launches(replace(self._backend.buckets[bucket], tuning=self.tuning))
            kernels = build_per_op(self._backend.lowered.program(own), self.cuda.gpu)
            self._loaded[key] = StepGraphs(self.cuda, kernels)
        return self._loaded[key]

    def launch(self, kernel: LoadedKernel, values: dict[str, Any]) -> None:
        bucket, rings = kernel.program.bucket, self._backend.rings
        if bucket.rows > 1:
            return super().launch(kernel, values)
        if values.get("traced_steps"):
            raise InputError("the baseline cannot be traced")
        graphs, first = self.graphs(bucket.name), rings.first_to_run()
        slots = graphs.kernels.source.resources.ring_slots
        pacing = bucket.pacing(self.tuning, slots)
        self.exits.view(np.uint8)[:] = 0
        graphs.begin(self.record(graphs.loaded.arguments | values, pacing))
        number = next(number for number, command in rings.unfinished if command is first)
        self.running, self._run = kernel, _Run(graphs, number)
        return self._send(self._run, kernel)

    def _count_orders(self, run: _Run) -> None:
        bucket = run.graphs.kernels.program.bucket.name
        for number, command in self._backend.rings.unfinished:
            if number == run.next_command and command.bucket == bucket:
                run.next_command = (number + 1) % COUNTER_WRAP
                run.ordered += command.steps

    def _send(self, run: _Run, kernel: LoadedKernel) -> None:
        """Queues the steps that the host's commands hold, up to a few past the last result read."""
        self._count_orders(run)
        steps_read = kernel.steps_read - kernel.steps_run
        until = steps_read + _STEPS_AHEAD if steps_read > 0 else _FIRST_STEPS
        while run.sent < min(until, run.ordered):
            left = run.ordered - run.sent
            # A short tail waits for the next command, with which it may fill a whole graph.
            if left < _GRAPH_STEPS and run.sent - steps_read > _FIRST_STEPS:
                break
            run.sent += run.graphs.replay(1 if run.sent < _FIRST_STEPS else left)

    def is_busy(self) -> bool:
        """The backend asks after each command, and whenever it waits for a result."""
        if not (self._run and self.running):
            return super().is_busy()
        if self._run.sent < self._run.ordered or super().is_busy():
            self._send(self._run, self.running)
        return super().is_busy()

    def finish(self) -> None:
        """A step that the device has planned must run, so this sends any that are left."""
        run, kernel, self._run = self._run, self.running, None
        if not (run and kernel):
            return super().finish()
        self.running = None
        self._count_orders(run)
        while True:
            self.cuda.synchronize()
            steps, has_more = run.graphs.progress()
            if not has_more or self.exits["fault"].any():
                break
            run.graphs.replay(run.ordered - steps)
        kernel.steps_run += steps
        if self.exits["fault"].any():
            raise RunError(f"a launch of the baseline waited over {self.deadline_s:g} s for a tile")
        return None

    def close(self) -> None:
        self.cuda.activate()
        for graphs in self._loaded.values():
            graphs.close()


@contextmanager
def one_kernel_per_op(backend: CudaBackend, max_length: int) -> Iterator[GraphLauncher]:
    """Within this, one-row steps run as graphs. It compiles what `max_length` tokens need.

    No other thread may use the model as this is entered or left.
    """
    usual = backend.launcher
    backend.activate()
    usual.finish()
    with closing(GraphLauncher(backend)) as launcher:
        for bucket in (DECODE, backend.bucket_for(1, max_length - 2).name):
            launcher.graphs(bucket)
        backend.launcher = launcher
        try:
            yield launcher
        finally:
            backend.launcher = usual
            backend.activate()
            launcher.finish()
