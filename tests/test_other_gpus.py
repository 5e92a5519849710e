"""GPUs other than Hopper: their profiles, and their kernels as far as NVRTC can judge them."""

import re
import sys
from dataclasses import replace

import pytest

from mpkspec import InputError
from mpkspec.device.cuda.driver import Device, NoGpuError
from mpkspec.emit.kernel import build_kernels
from mpkspec.emit.nvrtc import compile_cubin
from mpkspec.emit.source import emit_source, support_source
from mpkspec.ir.gpu import ARCHITECTURES, CARDS, H100
from mpkspec.lower.pipeline import lower
from mpkspec.schema.spec import shipped_specs
from tests import buckets

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no NVRTC")


def program_of(spec, bucket, gpu):
    return buckets.program_of(lower(spec, {"num_hidden_layers": 1}), bucket, gpu.sms)


@pytest.mark.parametrize(
    ("card", "arch", "spec", "bucket"),
    [
        ("a100", "sm_80", "smollm2-135m", "decode"),
        ("rtx3090", "sm_86", "smollm2-135m", "rows2048"),
        ("rtx4090", "sm_89", "olmoe", "rows32"),
        ("b200", "sm_100a", "smollm2-135m", "rows128"),
        ("rtx5090", "sm_120a", "smollm2-135m", "long"),
    ],
)
def test_each_architecture_compiles_without_spilling(card, arch, spec, bucket):
    """ptxas refuses any instruction that the architecture lacks."""
    gpu = CARDS[card]
    (kernel,) = build_kernels([program_of(spec, bucket, gpu)], gpu)
    source, cubin = kernel.source, kernel.cubin
    assert f"'{arch}'" in cubin.log and "warning" not in cubin.log
    assert cubin.spill_bytes == 0 and cubin.registers <= 168
    assert source.resources.threads < 384 or cubin.registers == 168  # as it trades them
    static_bytes = int(re.search(r"(\d+) bytes smem", cubin.log)[1])
    assert static_bytes + source.resources.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize("arch", [arch for arch, *_ in ARCHITECTURES.values()])
def test_nvrtc_builds_for_every_architecture(arch):
    assert f"'{arch}'" in compile_cubin(support_source(), arch).log


@pytest.mark.parametrize("name", shipped_specs())
def test_every_bucket_has_a_ring_in_99_kib(name):
    lowered, gpu = lower(name, {"num_hidden_layers": 2}), CARDS["rtx3090"]
    for bucket in lowered.buckets(gpu.sms):
        assert emit_source(lowered.program(bucket), gpu).resources.ring_slots >= 2


def test_a_step_that_cannot_fit_is_refused():
    small = replace(CARDS["rtx3090"], shared_bytes=64 * 1024)
    with pytest.raises(InputError, match=r"rows128 step does not fit in the 64 KiB.*yaml:\d+"):
        build_kernels([program_of("llama-3.2-1b", "rows128", small)], small)


def test_an_h100_imitates_another_card_with_the_same_source():
    card = CARDS["rtx3090"]
    program, imitation = program_of("smollm2-135m", "rows2048", card), H100.imitating(card)
    own, imitated = (emit_source(program, gpu).listing.text for gpu in (card, imitation))
    assert imitation.arch == "sm_90a" and imitated == own != emit_source(program, H100).listing.text
    for lesser, greater in (("rtx5090", "a100"), ("b200", "h100")):
        with pytest.raises(InputError, match="cannot run the code of"):
            CARDS[lesser].imitating(CARDS[greater])


@pytest.fixture
def open_card(monkeypatch):
    """Opens a Device over a driver that reports a card of 82 SMs with 6 MiB of L2."""

    def open_(major, minor, integrated=False):
        attributes = {
            "COMPUTE_CAPABILITY_MAJOR": major,
            "COMPUTE_CAPABILITY_MINOR": minor,
            "MULTIPROCESSOR_COUNT": 82,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 101_376,
            "L2_CACHE_SIZE": 6 << 20,
            "INTEGRATED": int(integrated),
        }
        answers = {"cuDeviceGetName": b"Some card\0", "cuDriverGetVersion": 13_000}
        answers["cuMemGetInfo"] = 3 << 30, 128 << 30
        monkeypatch.setattr(Device, "call", lambda _, name, *args: answers.get(name))
        monkeypatch.setattr(Device, "_attribute", lambda _, name: attributes.get(name, 0))
        return Device()

    return open_


def test_a_device_takes_the_profile_of_its_capability(open_card):
    device = open_card(8, 6)
    assert device.gpu == replace(CARDS["rtx3090"], name="Some card")
    assert 0 < device.most_prefetch_bytes * 82 < 6 << 20


@pytest.mark.parametrize(("integrated", "free_gib"), [(False, 3), (True, 100)])
def test_a_card_that_shares_the_host_s_memory_may_take_the_page_cache(
    open_card, monkeypatch, integrated, free_gib
):
    monkeypatch.setattr(
        "mpkspec.device.cuda.driver.free_host_bytes", lambda: 100 << 30, raising=False
    )
    assert open_card(12, 0, integrated).free_bytes() == free_gib << 30


@pytest.mark.parametrize(
    ("capability", "cause"), [((7, 5), r"7\.5.*cp\.async"), ((13, 0), r"13\.0.*only for 8\.0")]
)
def test_other_devices_are_refused_with_the_cause(open_card, capability, cause):
    with pytest.raises(NoGpuError, match=f"Some card has compute capability {cause}"):
        open_card(*capability)


def test_emit_builds_for_a_named_card(cli, last_token_wins, tmp_path):
    command = "emit", last_token_wins, "--kind", "decode", "-o", tmp_path / "out", "--gpu"
    status, output, _ = cli(*command, "rtx4090")
    assert status == 0 and "5 tiles in the ring" in output
    assert "HAS_BULK_COPIES = 0" in (tmp_path / "out" / "decode.cu").read_text()
    status, _, errors = cli(*command, "rtx409")
    assert status == 2 and "rtx4090 (sm_89)" in errors
