"""Compiles kernels with NVRTC, which needs no GPU."""

import re
import sys

import pytest

from mpkspec import RunError
from mpkspec.emit import nvrtc
from mpkspec.emit.kernel import build_kernels
from mpkspec.emit.source import emit_source
from mpkspec.ir.gpu import H100
from mpkspec.ir.layout import TILE_BYTES
from mpkspec.lower.pipeline import lower
from mpkspec.schema.spec import shipped_specs
from tests.buckets import program_of
from tests.shapes import UNUSUAL

pytestmark = pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no NVRTC")

SMALL = 'extern "C" __global__ void fill(int* out) { *out = 1; }'


@pytest.mark.parametrize(
    ("spec", "buckets"),
    [
        ("qwen3-8b", "long rows2048"),
        ("gpt_oss", "rows32"),
        ("gpt2", "rows128"),
        (UNUSUAL, "decode"),
        pytest.param("gemma2", "decode", marks=pytest.mark.extended),
        pytest.param("llama-3.1-70b", "decode", marks=pytest.mark.extended),
        pytest.param(UNUSUAL, "rows32", marks=pytest.mark.extended),
    ],
    ids=lambda spec: getattr(spec, "stem", spec),
)
def test_specs_compile_for_hopper_without_spilling(spec, buckets):
    """Each kernel takes up to half a minute, so one of each bucket stands for the rest."""
    lowered = lower(spec, {} if spec == UNUSUAL else {"num_hidden_layers": 2})
    for kernel in build_kernels((program_of(lowered, b, H100.sms) for b in buckets.split()), H100):
        assert (
            kernel.source.resources.threads < 384 or kernel.cubin.registers == 168
        )  # as it trades them
        assert "sm_90a" in kernel.cubin.log and "warning" not in kernel.cubin.log
        assert kernel.cubin.spill_bytes == 0
        static_bytes = int(re.search(r"(\d+) bytes smem", kernel.cubin.log)[1])
        assert static_bytes + kernel.source.resources.shared_bytes <= H100.shared_bytes


@pytest.mark.parametrize("name", shipped_specs())
def test_every_bucket_of_a_shipped_spec_lowers(name):
    lowered = lower(name, {"num_hidden_layers": 2})
    for bucket in lowered.buckets(H100.sms):
        own = emit_source(lowered.program(bucket), H100).resources
        ring_bytes = own.shared_bytes - own.scratch_bytes
        assert own.ring_slots >= (9 if bucket.rows == 1 else 3) and ring_bytes >= 9 * TILE_BYTES


def test_a_spill_is_seen():
    source = """extern "C" __global__ void spill(int* data) {
      int local[300];
      for (int i = 0; i < 300; i++) local[data[i]] = i;
      *data = local[*data];
    }"""
    assert nvrtc.compile_cubin(source, H100.arch).spill_bytes >= 1200


@pytest.mark.parametrize("bucket", ["decode", "rows128"])
def test_the_code_does_not_grow_with_the_layers(bucket):
    def source(layers):
        lowered = lower("qwen3-0.6b", {"num_hidden_layers": layers})
        return emit_source(program_of(lowered, bucket, H100.sms), H100)

    assert len(set(source(3).kind_of_op)) == len(set(source(40).kind_of_op))


def test_each_cited_line_maps_to_its_step():
    listing = emit_source(program_of(lower("qwen3-0.6b"), "decode", 4), H100).listing
    lines = listing.text.split("\n")
    assert all(
        lines[number - 1].endswith(f"// {origin}") for number, origin in listing.origins.items()
    )
    first, last = listing.op_lines[3]
    assert lines[first - 1] == "namespace task_attention_0 {" and lines[last - 1] == "}"
    assert any(
        "q_norm" in listing.origins[n].span.line_text
        for n in range(first, last)
        if n in listing.origins
    )


def test_emit_keeps_a_user_s_names_out_of_the_code(cli, spec_file, tmp_path):
    text = """\
model:
  - float: {op: embed, in: tokens, weight: "a\\n#error */", rows: 9, size: 5}
  - WARPS: {op: linear, in: float, weight: "worker\\\\", size: 9}
  - __span: {op: rms_norm, in: WARPS, weight: "é;\\e", eps: 0}
  - logits: __span * WARPS
"""
    status, output, _ = cli("emit", spec_file(text, "x\n#error y\\.yaml"), "-o", tmp_path / "out")
    assert status == 0 and "0 bytes spilled" in output
    assert not any("\x1b" in path.read_text() for path in (tmp_path / "out").glob("*.txt"))
    for kind in ("decode", "prefill"):
        source = (tmp_path / "out" / f"{kind}.cu").read_text()
        assert source.isascii() and "#error" not in source
        assert (tmp_path / "out" / f"{kind}.cubin").read_bytes().startswith(b"\x7fELF")
        assert "waits e0" in (tmp_path / "out" / f"{kind}.tasks.txt").read_text()


def test_the_cache_is_keyed_on_all_that_matters(tmp_path, monkeypatch):
    monkeypatch.setenv("MPKSPEC_CACHE", str(tmp_path))
    first = nvrtc.compile_cubin(SMALL, "sm_90a")
    again = nvrtc.compile_cubin(SMALL, "sm_90a")
    assert (first.cached, again.cached, again.image, again.log) == (
        False,
        True,
        first.image,
        first.log,
    )
    assert not nvrtc.compile_cubin(SMALL + " ", "sm_90a").cached
    assert not nvrtc.compile_cubin(SMALL, "sm_90").cached
    library, _ = nvrtc._library()
    monkeypatch.setattr(nvrtc, "_library", lambda: (library, (99, 0)))
    assert not nvrtc.compile_cubin(SMALL, "sm_90a").cached
    for included, unused, is_cached in (
        ("int a;", "", False),
        ("int b;", "", False),
        ("int b;", "int c;", True),
    ):
        headers = {"base/a.cuh": included, "base/b.cuh": unused}
        monkeypatch.setattr(nvrtc, "headers", headers.copy)
        assert nvrtc.compile_cubin(f'#include "base/a.cuh"\n{SMALL}', "sm_90a").cached == is_cached


def test_a_damaged_entry_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("MPKSPEC_CACHE", str(tmp_path))
    image = nvrtc.compile_cubin(SMALL, "sm_90a").image
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    again = nvrtc.compile_cubin(SMALL, "sm_90a")
    assert not again.cached and again.image == image


def test_a_compile_error_carries_the_log():
    with pytest.raises(RunError, match="undefined"):
        nvrtc.compile_cubin(SMALL.replace("1", "missing"), "sm_90a")


def test_emit_takes_other_kinds_of_step(cli, last_token_wins, tmp_path):
    assert cli("emit", last_token_wins, "--kind", "batch8", "-o", tmp_path / "out")[0] == 0
    written = {path.name for path in (tmp_path / "out").glob("*.*")}
    assert {"batch8.cubin", "batch8.ops.txt"} <= written and "decode.cu" not in written
    status, _, errors = cli("emit", last_token_wins, "--kind", "long", "-o", tmp_path / "out")
    assert status == 2 and "`long`" in errors and "rows128" in errors
