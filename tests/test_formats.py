"""Each format's quantiser, its kernels that pack, and the header that the matmuls decode with."""

import json

import ml_dtypes
import numpy as np
import pytest

import mpkspec
from mpkspec import InputError
from mpkspec.checkpoint.random_weights import RandomWeights
from mpkspec.device.cuda.lossless_packing import SPILLS
from mpkspec.device.numpy.backend import NumpyBackend
from mpkspec.ir.cost import floor_bytes
from mpkspec.ir.formats import BF16, FORMATS, INT4, LOSSLESS, CodedFormat
from mpkspec.lower.pipeline import lower, with_format_overrides
from tests import fp8, packs
from tests.host_device import HostSupport

CODED = [name for name, format in FORMATS.items() if isinstance(format, CodedFormat)]
VIEWS = {"fused", "woven", "cut", "shallow", "experts.0", "experts.1", "experts.2"}
SHARDS = {"fused", "down", "woven", "back", "narrow"}
# Of the largest weight that shares a scale: half of the widest step, and for MXFP4 its clipping.
MOST_ERROR = {"fp8": 1 / 27.7, "int4": 1 / 14.8, "mxfp4": 1 / 4, "nvfp4": 1 / 5.6}


@pytest.fixture(scope="module")
def support(tmp_path_factory):
    return HostSupport(tmp_path_factory.mktemp("support"))


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return packs.PackReader(FORMATS.values(), tmp_path_factory.mktemp("reader"))


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    for module in ("checkpoint.weights", "device.cuda.support"):
        monkeypatch.setattr(f"mpkspec.{module}.CHUNK_ELEMENTS", 5_000)


def lowered_in(name, spec_file, text=fp8.VIEWS, ranks=1):
    return lower(spec_file(text.replace("fp8", name)), ranks=ranks)


def as_held(name, numbers):
    """The matmuls round a weight to bfloat16, but for NVFP4, whose last scale goes on the sums."""
    return numbers if name == "nvfp4" else numbers.astype(ml_dtypes.bfloat16).astype(np.float32)


@pytest.mark.parametrize("name", CODED)
def test_no_weight_moves_by_more_than_half_a_step(name):
    matrix = np.random.default_rng(0).normal(size=(130, 300)).astype(np.float32)
    matrix[:, 128:] /= 8
    format = FORMATS[name].fitted(lambda: np.abs(matrix).max())
    errors = np.abs(format.decode(format.encode("w", matrix)) - matrix)
    starts = [np.arange(0, side, own) for side, own in zip(matrix.shape, format.group, strict=True)]
    worst, largest = (
        np.maximum.reduceat(np.maximum.reduceat(x, starts[0], 0), starts[1], 1)
        for x in (errors, np.abs(matrix))
    )
    assert (worst <= largest * MOST_ERROR[name.partition("-")[0]]).all()


@pytest.mark.parametrize("source", ["bfloat16", "float16", "random", "ranks"])
@pytest.mark.parametrize("name", FORMATS)
def test_the_header_reads_what_the_kernels_pack(support, reader, spec_file, name, source):
    """The kernels quantise too, so this also holds them to `encode`."""
    is_divided = source == "ranks"
    lowered = lowered_in(name, spec_file, fp8.SHARDS if is_divided else fp8.VIEWS, 1 + is_divided)
    if source == "random":
        weights = RandomWeights(5, has_tails=True)
    else:
        dtype = np.float16 if source == "float16" else ml_dtypes.bfloat16
        weights = packs.uneven(lowered.graph, dtype)
    seen = set()
    for own, found, expected in reader.each_copy(support, lowered.plan, weights, int(is_divided)):
        assert np.array_equal(found, as_held(name, expected)), own
        seen.add(own)
    assert seen >= (SHARDS if is_divided else VIEWS - {"cut"} if name == "fp8" else VIEWS)


@pytest.mark.parametrize("name", [format.name for format in INT4.values()])
def test_one_row_does_not_round_int4(support, reader, spec_file, name):
    lowered = lowered_in(name, spec_file)
    weights = packs.uneven(lowered.graph)
    for _, found, expected in reader.each_copy(support, lowered.plan, weights, in_parts=True):
        np.testing.assert_allclose(found, expected, rtol=2**-18, atol=0)


@pytest.mark.parametrize("number", [np.nan, -np.inf, 3e38])
@pytest.mark.parametrize("name", ["fp8-row", "int4", "mxfp4", "nvfp4"])
def test_weights_that_cannot_be_quantised(support, spec_file, name, number):
    lowered, weights = lowered_in(name, spec_file), fp8.Spoilt(number)
    words = f"`shallow.weight`.*{'must be under' if number == 3e38 else 'a NaN or an infinity'}"
    with pytest.raises(InputError, match=words):
        support.load_weights(lowered.plan, weights)
    with pytest.raises(InputError, match=words):
        weights.read(lowered.graph.tensors["shallow.weight"], 0, 200)


def test_lossless_gives_back_every_bit(support, reader, spec_file):
    lowered = lowered_in("lossless", spec_file)
    weights = packs.awkward(lowered.graph)
    weights.tensors["fused.weight"][5, :3] = np.inf, -np.inf, np.nan
    for own, found, expected in reader.each_copy(support, lowered.plan, weights):
        assert np.array_equal(found.view(np.uint32), expected.view(np.uint32)), own
    base = support.load_weights(lowered.plan, weights)
    strips = sum(p.bytes for p in lowered.plan.weight_offsets if p.format is LOSSLESS) / 1568
    assert 0.1 < support.device.read(base, np.empty(1, SPILLS))["count"][0] / strips < 0.7


def test_heavy_tails_keep_the_variance(spec_file):
    tensor = lower(spec_file(fp8.VIEWS)).graph.tensors["fused.weight"]
    even, heavy = (
        RandomWeights(0, own).rows(tensor, 0, 272).astype(float) for own in (False, True)
    )
    assert heavy.std() == pytest.approx(even.std(), rel=0.05)
    assert np.abs(heavy).max() > 7 * np.abs(even).max()
    assert np.abs(heavy).max() <= RandomWeights(0, has_tails=True).largest(tensor)


def test_lossless_changes_no_logit(tiny_spec):
    logits = []
    for weights, name in (
        ("random:heavy:1", None),
        ("random:heavy:1", "lossless"),
        ("random:1", None),
    ):
        with mpkspec.load(tiny_spec, weights, "cpu", quantize=name) as model:
            logits.append(model.logits([1, 2, 3]))
    assert np.array_equal(*logits[:2]) and not np.array_equal(*logits[1:])


@pytest.mark.parametrize(
    ("name", "bits", "head_bits"),
    [
        ("int4", 4 + 20 / 128, 16),
        ("int4-g32+head", 4 + 20 / 32, 4 + 20 / 32),
        ("mxfp4", 4.25, 16),
        ("nvfp4+head", 4.5, 4.5),
        ("lossless", 12.25, 12.25),
    ],
)
def test_the_floor_counts_a_format_s_bits(name, bits, head_bits):
    plain, own = (
        lower("qwen3-8b", with_format_overrides("num_hidden_layers=1", n)) for n in (None, name)
    )
    layer, head = 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288), 4096 * 151936
    saved = (layer * (16 - bits) + head * (16 - head_bits)) / 8
    assert floor_bytes(plain.used, 7) - floor_bytes(own.used, 7) == saved


def test_a_tied_head_stays_as_it_is(cli):
    status, text, errors = cli("check", "qwen3-0.6b", "--quantize", "int4+head", "--json")
    assert status == 0 and "is also the embedding" in errors
    assert json.loads(text)["quantize"]["not_quantized"] == {"model.embed_tokens.weight": 1}


@pytest.mark.parametrize(
    ("spec", "layers", "most_gb"), [("gpt-oss-20b", 24, 15), ("gpt-oss-120b", 36, 70)]
)
def test_gpt_oss_holds_only_its_experts_in_mxfp4(spec, layers, most_gb):
    lowered = lower(spec, "num_hidden_layers=1")
    formats = {
        p.format.name
        for p in lowered.plan.weight_offsets
        if p.tensors[0].copies[1:] and p.is_matrix
    }
    others = {p.format for p in lowered.plan.weight_offsets if not p.tensors[0].copies[1:]}
    assert (formats, others) == ({"mxfp4"}, {BF16})
    tables = 2 * 2 * 201088 * 2880
    assert tables + (lowered.plan.weight_bytes - tables) * layers < most_gb * 1e9


@pytest.mark.parametrize(
    ("spec", "format", "bucket"),
    [
        ("qwen3-8b", "int4", "rows128"),
        ("qwen3-8b", "fp8", "rows128"),
        ("qwen3-8b", "lossless", "rows32"),
        ("gpt-oss-20b", None, "rows32"),
    ],
)
def test_dense_weights_of_few_bits_leave_the_thin_bucket_after_16_rows(spec, format, bucket):
    backend = NumpyBackend(lower(spec, with_format_overrides("num_hidden_layers=4", format)), 1)
    assert [backend.bucket_for(rows).name for rows in (16, 17, 32)] == ["rows32", bucket, bucket]
