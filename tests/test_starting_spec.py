"""`mpkspec import` of a model_type that no family reads."""

import json
import shutil

import pytest

from mpkspec.schema.config.families import load_family
from tests.test_checkpoint import edit_json


def test_a_starting_spec_lists_what_it_leaves_out(cli, family_checkpoint, tmp_path):
    folder, spec = shutil.copytree(family_checkpoint("olmo2"), tmp_path / "m"), tmp_path / "a.yaml"
    rope = {"rope_type": "dynamic", "rope_theta": 77}
    changes = {"gain": 3, "two\nlines": "a\nmodel: []", "rope_parameters": rope}
    edit_json(folder / "config.json", model_type="novel", mlp_bias=False, **changes)
    status, output, errors = cli("import", folder, "-o", spec)
    assert (status, output) == (2, "") and "Wrote a starting spec" in errors
    draft, text = load_family(spec), spec.read_text()
    assert (draft.model_type, draft.checkpoint) == ("novel", folder)
    assert (draft.values["hidden_size"], draft.values["rope_parameters"]["rope_theta"]) == (60, 77)
    assert "  # gain: 3\n" in text and '# rope_parameters.rope_type: "dynamic"  (llama can' in text
    unused, lacking = text.split("# Tensors that")[1:]
    assert "layers.0.self_attn.k_norm.weight [20], and 1 more like it" in unused
    assert "input_layernorm" in lacking and "q_proj" not in unused + lacking
    spec.write_text("edited")
    assert "left as it is" in cli("import", folder, "-o", spec, "--force")[2]
    assert spec.read_text() == "edited"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"hidden_act": "xielu"}, "# This spec is not valid yet: `hidden_act`"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "# quantization_config: {"),
        (
            {"model_type": "mistral3", "text_config": {"model_type": "mistral"}},
            "extends: mistral\n",
        ),
    ],
)
def test_without_a_file_it_goes_to_stdout(cli, spec_file, config, words):
    config = {"model_type": "novel", "num_hidden_layers": 1} | config
    status, output, _ = cli("import", spec_file(json.dumps(config), "config.json"))
    assert status == 2 and words in output


def test_weights_that_no_spec_could_read_get_no_starting_spec(cli, spec_file):
    config = {"model_type": "novel", "quantization_config": {"quant_method": "aqlm"}}
    status, output, errors = cli("import", spec_file(json.dumps(config), "config.json"))
    assert (status, output) == (2, "") and 'is quantised ("aqlm"' in errors
