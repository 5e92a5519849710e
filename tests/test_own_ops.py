"""An op from another package, registered as the manual says."""

import json
import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import mpkspec
from mpkspec.emit.source import emit_source
from mpkspec.ir.gpu import H100
from mpkspec.ir.ops.installed import registered
from mpkspec.lower.pipeline import lower
from tests.test_language import END, START

MANUAL = (Path(__file__).parents[1] / "docs" / "spec.md").read_text("utf-8")
(MODULE,) = re.findall(r"```python\n(# my_ops.py.*?)```", MANUAL, re.DOTALL)
(PROJECT,) = re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL)
CAPPED = f"{START}{END}  - logits: {{op: soft_cap, in: logits, cap: 0.5}}\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(package, **ops):
        (folder := tmp_path / f"{package}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")
        lines = "".join(f"{name} = {target}\n" for name, target in ops.items())
        (folder / "entry_points.txt").write_text(f"[mpkspec.ops]\n{lines}")
        monkeypatch.syspath_prepend(tmp_path)
        registered.cache_clear()

    (tmp_path / "my_ops.py").write_text(MODULE)
    yield write
    registered.cache_clear()
    sys.modules.pop("my_ops", None)


def test_the_manual_s_op(install, spec_file, cli):
    install("mine", **tomllib.loads(PROJECT)["project"]["entry-points"]["mpkspec.ops"])
    with mpkspec.load(spec_file(START + END), device="cpu") as model:
        plain = model.logits([1, 2])
    assert "my_ops" not in sys.modules
    with mpkspec.load(spec := spec_file(CAPPED), device="cpu") as model:
        np.testing.assert_allclose(model.logits([1, 2]), np.tanh(plain * 2) / 2, atol=1e-6)
    lowered = lower(spec)
    assert "fn::tanh" in emit_source(lowered.program(lowered.buckets(4)[0]), H100).listing.text
    assert '"const": "soft_cap"' in json.dumps(json.loads(cli("schema")[1]))
    assert "`soft_cap`?" in cli("check", spec_file(CAPPED.replace("soft_cap", "softcap")))[2]
    assert "greater than 0" in cli("check", spec_file(CAPPED.replace("0.5", "0")))[2]


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        (["no_such_module:SoftCap"], "cannot be loaded from `no_such_module:SoftCap`"),
        (["my_ops:Unary"], "is no `Op`"),
        (["my_ops:Op"], "with a `build`"),
        (["my_ops:SoftCap", "other:SoftCap"], "both `"),
    ],
)
def test_a_faulty_op_stops_only_the_specs_that_use_it(install, spec_file, cli, targets, words):
    for number, target in enumerate(targets):
        install(f"mine{number}", soft_cap=target)
    status, _, errors = cli("check", spec_file(CAPPED))
    assert status == 2 and words in errors and "spec.yaml:4" in errors
    assert cli("check", spec_file(START + END))[0] == cli("schema")[0] == 0


def test_a_built_in_op_cannot_be_replaced(install, spec_file, cli):
    install("mine", linear="my_ops:SoftCap", soft_cap="my_ops:SoftCap")
    status, _, errors = cli("check", spec_file(CAPPED))
    assert status == 0 and "`linear` is built in" in errors
