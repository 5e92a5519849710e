"""A fake card that runs the code of cuda/step, cuda/sample and cuda/draft on the host."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from mpkspec.emit.nvrtc import headers
from mpkspec.ir import records, step_tables
from mpkspec.ir.bucket import BUCKET_NAMES, ROUNDS
from mpkspec.ir.layout import MAX_SEQUENCES, round_up
from tests.fake_card import FakeCard, _at

_FLAGS = ("-std=c++20", "-O1", "-w", "-Wno-narrowing", "-fno-strict-aliasing", "-ffp-contract=off")
_STEP_ENDS = Path(__file__).with_suffix(".cpp")
_ENDED, _GAVE_UP, _DEADLOCKED = range(3)


def build(prelude, folder, body=_STEP_ENDS):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    runtime, files = Path(__file__).with_suffix(".h"), headers()
    ptx = files["base/ptx.cuh"]
    for name in re.findall(r"^STAND_IN [^(]* (\w+)\(", runtime.read_text(), re.MULTILINE):
        ptx = re.sub(rf"(INLINE \w+) {name}\(", rf"\1 replaced_{name}(", ptx)
    source = prelude.replace(" POLLS = 1;", " POLLS = 0;") + body.read_text()
    # No signaller runs here, so an arrival at its barrier does nothing.
    mbarrier = files["base/mbarrier.cuh"].replace("void arrive() {", "void arrive() { return;")
    own = {"base/ptx.cuh": ptx, "base/mbarrier.cuh": mbarrier, "source.cpp": source}
    for name, text in (files | own).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    # Fortified, longjmp refuses to change stacks.
    flags = [*_FLAGS, "-U_FORTIFY_SOURCE", "-fno-gnu-unique", "-I.", "-shared", "-fPIC"]
    flags.append(f"-DIS_ROUND={int(' VERIFIES = 1;' in prelude)}")
    command = ["g++", *flags, "-include", runtime, "source.cpp", "-o", "library.so"]
    subprocess.run(command, cwd=folder, check=True)
    return ctypes.CDLL(str(folder / "library.so"))


class SamplingCard(FakeCard):
    """It skips the model's own tasks. A kernel takes a step whenever the host looks at it, unless
    that step would wait for a mask."""

    def __init__(self, vocabulary, logits_after, folders):
        """`logits_after` takes a token. `folders` is pytest's factory."""
        super().__init__()
        self.vocabulary, self.logits_after, self._folders = vocabulary, logits_after, folders
        self._libraries, self._launch, self.given_up = {}, None, 0
        self.rounds = []  # the tables of each, with its drafts

    def allocate(self, size_bytes):
        address = super().allocate(size_bytes)
        self.owned[address][: 1 << 22] = 0xFF
        return address

    def write(self, address, data):
        self.synchronize()
        super().write(address, data)

    def read(self, address, into):
        self.synchronize()
        return super().read(address, into)

    def launch(self, function, blocks, threads, args, shared_bytes=0, cooperative=False, cluster=1):
        if not cooperative:
            return
        module, name = function
        if module not in self._libraries:
            prelude = self.owned[module].tobytes().decode().split('#include "kernel/')[0]
            rows = int(re.search(r" ROWS = (\d+);", prelude)[1])
            parts = int(re.search(r" DECODE_PARTS = (\d+);", prelude)[1])
            record = step_tables.step_record(rows, decode_parts=parts * (parts > 1))
            self._libraries[module] = build(prelude, self._folders.mktemp("host")), record
        self.launches.append(name)
        (self._library, record), self._launch, self._step = self._libraries[module], args[0], 0
        self._steps = _at(self._launch[0]["steps"], 2, record.dtype)
        assert self._library.run_first_plan(self._launch.ctypes) == _ENDED

    def _tables(self):
        tables = self._steps[self._step % 2]
        return tables, tables["output"][: tables["head"]["outputs"]]

    def _would_wait(self):
        outputs = self._tables()[1]
        for result in outputs["result"][outputs["options"] & step_tables.HAS_MASK > 0].tolist():
            dtype = step_tables.mask_record(self.vocabulary).dtype
            (memory,) = _at(self._launch[0]["option_memory"], 1, records.OPTION_MEMORY.dtype)
            masks = _at(memory["masks"], step_tables.COMMAND_SLOTS * MAX_SEQUENCES, dtype)
            command = result // (step_tables.COMMAND_STEPS * MAX_SEQUENCES)
            state = masks["state"][command * MAX_SEQUENCES + result % MAX_SEQUENCES]
            if state == step_tables.MASK_AWAITED:
                return True
        return False

    def _look_up(self, tables):
        tokens = np.full(tables["head"]["rows"], np.nan, np.float32)
        assert self._library.run_lookup(self._launch.ctypes, self._step, tokens.ctypes) == _ENDED
        assert tokens.tolist() == tables["row"]["token"][: len(tokens)].tolist()
        self.rounds.append(tables.copy())

    def _take_step(self):
        (tables, outputs), launch, outcome = self._tables(), self._launch, _ENDED
        _at(launch[0]["exits"], 1, records.EXIT.dtype)["step"] = self._step
        if has_rows := tables["head"]["rows"] > 0:
            if BUCKET_NAMES[launch[0]["bucket"]] in ROUNDS:
                self._look_up(tables)
            # What lies past the vocabulary's end must count for nothing.
            logits = np.full((len(outputs), round_up(self.vocabulary, 4)), 1e9, np.float32)
            for own, token in zip(logits, tables["row"]["token"][outputs["row"]], strict=True):
                own[: self.vocabulary] = self.logits_after(int(token))
            outcome = self._library.run_step(launch.ctypes, self._step, logits.ctypes)
        assert outcome != _DEADLOCKED, "some threads wait for others that never come"
        self._step, self.given_up = self._step + 1, self.given_up + (outcome == _GAVE_UP)
        if not has_rows or outcome == _GAVE_UP:
            self._launch = None

    def is_busy(self):
        if self._launch is not None and not self._would_wait():
            self._take_step()
        return self._launch is not None

    def synchronize(self):
        while self._launch is not None:
            self._take_step()
