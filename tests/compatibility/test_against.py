"""`--against` a batch, which in the first release often had steps of one row, and now has none."""

import json

import pytest

import mpkspec
from mpkspec.trace.analysis.selection import counterpart
from mpkspec.trace.file import load_trace


@pytest.mark.parametrize(("kind", "context"), [("decode", 3), ("long", 20)])
def test_one_sequence_compares_with_a_batch(cli, tiny_spec, tmp_path, kind, context):
    one, batch = tmp_path / "one.mpktrace", tmp_path / "batch.mpktrace"
    tiny_spec.write_text(f"{tiny_spec.read_text()}\nschedule: {{long_from: 9}}\n")
    assert cli("simulate", tiny_spec, "--context", context, "-o", one)[0] == 0
    with mpkspec.load(tiny_spec, device="cpu") as model:
        model.generate([[1, 2, 3], [4]], 3, trace=batch)
    status, output, errors = cli("report", one, "--against", batch, "--json")
    assert status == 0 and f"comparing {kind} steps with the other's rows" in errors
    assert json.loads(output)["against"]["holds"] == {"prompts": 0, "prompt_rows": 0, "decoding": 2}
    assert len(counterpart(load_trace(batch), kind).shown) == 2  # as the viewer finds them
