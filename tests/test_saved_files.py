"""Specs, configs and prompt files mean the same however an editor or a person saved them."""

import codecs
import json

import pytest

from mpkspec.json_files import parse_json
from mpkspec.lower.pipeline import lower
from mpkspec.tools.prompts import read_prompts

SPEC = """\
extends: llama
params:
  hidden_size: 16
  intermediate_size: 16
  num_attention_heads: 2
  num_hidden_layers: 1
  vocab_size: 1000
  rms_norm_eps: 0.00002
"""
CONFIG = """\
{
  "model_type": "llama",
  "hidden_size": 16,
  "num_attention_heads": 2,
  "num_hidden_layers": 1,
  "vocab_size": 1000,
  "rms_norm_eps": 0.00002
}
"""
SAVES = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "blank lines": lambda text: f"\n{text}".replace("\n", "\n \n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def write(tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()

    def write(name, content):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return folder / name

    return write


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_encodings_and_line_ends(cli, write, save):
    clean = cli("check", write("my spec.yaml", f"{SPEC}# café\n"), "--json")
    status, text, _ = cli("check", write("my spec.yaml", save(f"{SPEC}# café\n")), "--json")
    assert status == 0 and json.loads(text)["parameters"] == json.loads(clean[1])["parameters"]
    clean = cli("import", write("config.json", CONFIG))
    assert clean[0] == 0 and cli("import", write("config.json", save(CONFIG))) == clean
    assert read_prompts(write("p.txt", save("Un café\nTwo\n"))) == ["Un café", "Two"]
    assert read_prompts(write("p.jsonl", save('"é"\n{"prompt": [1, 2]}\n'))) == ["é", [1, 2]]


@pytest.mark.parametrize(
    ("clean", "spelt"),
    [
        *(("0.00002", number) for number in ("2e-5", "2E-05", "'2e-5'", ".00002")),
        *(("1000", number) for number in ("1_000", '"1000"', "1e3", "1000.0")),
        ("16\n  intermediate_size: 16", "&width 16\n  intermediate_size: *width"),
        (
            "  num_hidden_layers: 1",
            "  <<: [{num_hidden_layers: 1, vocab_size: 5}, {num_hidden_layers: 7}]",
        ),
    ],
)
def test_spellings_in_a_spec(write, clean, spelt):
    one, other = (lower(write("s.yaml", text)) for text in (SPEC, SPEC.replace(clean, spelt)))
    assert one.spec.values == other.spec.values and str(one.graph) == str(other.graph)


@pytest.mark.parametrize(
    ("clean", "spelt"),
    [
        ("0.00002", "2e-5"),
        ("0.00002", '"2e-5"'),
        ("1000", '"1_000"'),
        ("1000", "1e3"),
        ("  ", "\t"),
    ],
)
def test_spellings_in_a_config(cli, write, clean, spelt):
    expected = cli("import", write("config.json", CONFIG))
    assert cli("import", write("config.json", CONFIG.replace(clean, spelt))) == expected


def test_spellings_of_token_ids(write):
    assert read_prompts(write("p.jsonl", '[1, "2", 3.0, 1e1]')) == [[1, 2, 3, 10]]


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("  vocab", "\tvocab", "s.yaml:7:1: error[yaml]: YAML does not allow a tab"),
        ("vocab_size", "hidden_size", "s.yaml:7:3: error[duplicate]: `hidden_size` is given twice"),
        ("vocab_size", "vocab_sise", "s.yaml:7:3: error[unknown-param]"),
    ],
)
def test_a_mistake_in_a_spec_has_its_line(cli, write, old, new, words):
    status, _, errors = cli("check", write("s.yaml", SAVES["utf-16"](SPEC.replace(old, new))))
    assert status == 2 and words in errors


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("0.00002", "0.00002,", "bad JSON: JSON has no comma before a closing bracket"),
        ("1000,", "1000, // words", "config.json:6:23: bad JSON: JSON has no comments"),
        ("llama", "lla\tma", "config.json:2:21: bad JSON: write a tab inside quotes as \\t"),
        (CONFIG, f"```json\n{CONFIG}```\n", "config.json:1:1: bad JSON: remove the Markdown"),
        (CONFIG, "\n", "the file is empty"),
    ],
)
def test_a_mistake_in_a_config_has_its_cause(cli, write, old, new, words):
    status, _, errors = cli("import", write("config.json", CONFIG.replace(old, new)))
    assert status == 2 and words in errors


@pytest.mark.parametrize(
    ("around", "line"),
    [
        ("%s", 6),
        ('{"model_type": "gemma3",\n"text_config": %s, "vision_config": {"vocab_sise": 1}}', 7),
    ],
)
def test_a_misspelt_key_in_a_config_has_its_line(cli, write, around, line):
    text = around % CONFIG.replace("vocab_size", "vocab_sise")
    notice = cli("import", write("config.json", SAVES["utf-16"](text)))[2].splitlines()[0]
    assert f"skipping the config's vocab_sise = 1000 on line {line}," in notice
    assert notice.endswith("did you mean `vocab_size`?")


@pytest.mark.parametrize("command", ["import", "check"])
@pytest.mark.parametrize(
    ("entry", "place"),
    [
        ('"rope_scaling": {"rope_type": "linear",\n"factr": 2}', "rope_scaling on line 7"),
        (
            '"rope_parameters": {"factor": "x",\n"type": "linear"}',
            "rope_parameters.factor on line 7",
        ),
        ('"rope_theta": "x"', "rope_theta on line 7"),
        ('\n"intermediate_size": "x"', "intermediate_size on line 8"),
        ('"rope_scaling": {\n"type": "linear"}', "rope_scaling on line 7"),
    ],
)
def test_a_mistake_in_an_imported_param_has_the_line_of_the_config(
    cli, write, command, entry, place
):
    config = write("config.json", CONFIG.replace("1000,", f"1000,\n{entry},"))
    status, _, errors = cli(command, config)
    assert status == 2 and f"note: imported from {place} of {config}\n" in errors


def test_a_key_that_a_config_repeats(cli, write):
    text = CONFIG.replace("1000,", '1000,\n"id2label": {"hidden_size": "}"},\n"hidden_size": 8,')
    status, shown, errors = cli("check", write("config.json", text), "--resolved")
    assert errors.count('config.json:8: "hidden_size" is given twice') == 1
    assert status == 0 and "hidden_size: 8" in shown


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ('{\n\t"a":"\\ud83d\\ude00\\"\x7f\u2028",\n\t"é":1,\n\t"\\u00e9":2}', "odd.json:4"),
        ('[{"é": 1}, {"é": 1,\n"é": 2}]', "odd.json:2"),
        ('{"é"\n: 1, "é": 2}', "odd.json"),
    ],
)
def test_a_repeated_key_is_named_in_json_that_is_not_quite_yaml(caplog, text, place):
    assert parse_json(text, "odd.json") == json.loads(text)
    assert f'{place}: "é" is given twice' in caplog.text


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"promt": "a"}', "p.jsonl:3: unknown key `promt`"),
        ("[1, 2.5]", "p.jsonl:3: `2.5` is not a token id"),
        ('[\n  "a"\n]', "p.jsonl:3: this JSON spans several lines"),
        ('{\n  "prompt": "a"\n}', "p.jsonl:3: this JSON spans several lines"),
        ("[true]", "is not a token id"),
        ('"a\tb"', "p.jsonl:3:3: bad JSON: write a tab"),
    ],
)
def test_a_mistake_in_a_prompt_file_has_its_line(cli, write, tiny_spec, line, words):
    status, _, errors = cli("run", tiny_spec, "--prompts", write("p.jsonl", f"[1]\n\n{line}\n"))
    assert status == 2 and words in errors
