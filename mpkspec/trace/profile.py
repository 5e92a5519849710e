"""What the simulator knows of a GPU. The profiles are JSON files, which calibration writes."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from mpkspec.errors import InputError, suggest
from mpkspec.ir.gpu import H100, Gpu
from mpkspec.json_files import read_json_object
from mpkspec.schema import limits
from mpkspec.trace.format import Manifest
from mpkspec.trace.loading.migration import RENAMED_CORES

FOLDER = Path(__file__).with_name("profiles")
DEFAULT = "h100"

Figure = Annotated[float, Field(ge=0, le=1e9)]


class _Data(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class CoreCost(_Data):
    """A task's time when its weights are already in the ring."""

    task_ns: Figure
    tile_ns: Figure = 0
    held_tile_ns: Figure = 0  # for one that waited in registers

    @property
    def figures(self) -> tuple[float, float, float]:
        return self.task_ns, self.tile_ns, self.held_tile_ns


class ManyRows(_Data):
    """For the buckets of many rows. A figure that a Profile has too means the same."""

    bandwidth_share: float = Field(ge=0.01, le=2)  # that is left beside the loads of activations
    handoff_ns: Figure
    handoff_queues: Figure
    prefetch_worth: Figure
    # By the class of a task, the ns for one of each thing that simulation/many_rows.py counts.
    tasks: dict[str, dict[str, Figure]]


# For a profile that was fitted without it. An estimate: three reads of the host's memory in turn.
_PLAN_COST = CoreCost(task_ns=5000)
# Estimates too: each reads a page table, and then its state.
_STATE_COSTS = {"convolution": CoreCost(task_ns=700), "recurrence": CoreCost(task_ns=1200)}


class Profile(_Data):
    device: str  # as the driver names it
    sms: int = Field(ge=1, le=limits.SMS)
    shared_bytes: int = Field(ge=65_536)
    bytes_a_second: float = Field(ge=1e6, le=1e18)
    latency_ns: float = Field(ge=1, le=1e9)  # of a tile, when memory is otherwise idle
    knee: float = Field(ge=1, le=16)  # how sharply that gives way to the bandwidth's limit
    handoff_ns: Figure  # a hand-off takes this,
    handoff_queues: Figure  # and this many times as long as the bytes then in flight take to land
    counter_ns: Figure = 0  # and this more, where it is by a counter and not by polling the data
    prefetch_worth: Figure  # of a tile in L2, as look-ahead, against one in the ring
    cores: dict[str, CoreCost]
    # What a format of weights, an FP8 cache or a wide head adds to its core's cost with one row.
    extras: dict[str, CoreCost] = {}
    many_rows: ManyRows | None = None
    # Not fitted, but as published for an H100 SXM. docs/debugger.md gives the sources.
    memory_bytes: int = Field(default=80 * 10**9, ge=1)
    flops_a_second: float = Field(default=989e12, ge=1e6, le=1e21)  # dense bf16, at its peak
    link_bytes_a_second: float = Field(default=370e9, ge=1e6, le=1e18)  # out of a GPU, to all peers
    link_latency_ns: Figure = 600  # of a store, one way

    @field_validator("cores")
    @classmethod
    def _with_todays_cores(cls, cores: dict[str, CoreCost]) -> dict[str, CoreCost]:
        renamed = {new: cores[old] for old, new in RENAMED_CORES.items() if old in cores}
        others = {name: cost for name, cost in cores.items() if name not in RENAMED_CORES}
        return {"plan": _PLAN_COST} | _STATE_COSTS | renamed | others

    def extra(self, name: str | None) -> CoreCost:
        """A variant of a format, such as `int4-g64`, costs what its family does."""
        family = (name or "").partition("-")[0]
        return self.extras.get(name or "") or self.extras.get(family) or CoreCost(task_ns=0)

    def idle_handoff_ns(self, polls: bool) -> float:
        """With no bytes in flight."""
        return self.handoff_ns + (0 if polls else self.counter_ns)

    @property
    def gpu(self) -> Gpu:
        return Gpu(self.device, H100.arch, self.sms, self.shared_bytes)


def shipped_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.json"))}


def load_profile(reference: str) -> Profile:
    """A shipped profile by name, or a JSON file."""
    path = shipped_profiles().get(reference.lower())
    if path is None and not reference.lower().endswith(".json"):
        help = suggest(reference, shipped_profiles(), "profiles")
        raise InputError(f"there is no GPU profile `{reference}`; {help}")
    try:
        return Profile.model_validate(read_json_object(path or Path(reference)))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{reference}: `{'.'.join(map(str, first['loc']))}`: {first['msg']}"
        ) from None


@cache
def _shipped() -> dict[str, Profile]:
    return {name: load_profile(name) for name in shipped_profiles()}


def profile_for(manifest: Manifest) -> Profile:
    """The one that a trace was simulated with, or that of its device, or else the default."""
    with suppress(ValidationError):
        return Profile.model_validate(manifest.profile)
    profiles = _shipped()
    return next((p for p in profiles.values() if p.device == manifest.device), profiles[DEFAULT])
