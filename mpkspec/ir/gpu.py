"""What the compiler needs to know of a GPU."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    sms: int
    shared_bytes: int  # that one block may have


H100 = Gpu("NVIDIA H100 SXM", "sm_90a", 132, 232_448)
