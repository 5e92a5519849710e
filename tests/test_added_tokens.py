"""The tokens that files beside tokenizer.json name or add, against transformers."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

from mpkspec.checkpoint.repository import Folder
from mpkspec.text.tokenizer import CheckpointTokenizer

SETTINGS = "tokenizer_config.json"
NAMES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask", "image")
TEMPLATE = "".join(f"{{{{ {name}_token }}}}|" for name in NAMES)
TEXT = "a<x>b <y> c<own>d"

FILES = {
    "listed": {SETTINGS: {"added_tokens_decoder": {"129": {"content": "<x>"}}}},
    "listed out of order, with flags": {
        SETTINGS: {
            "added_tokens_decoder": {
                "130": {"content": "<y>", "lstrip": True, "rstrip": True},
                "129": {"content": "<x>", "special": True},
            }
        }
    },
    "listed after a gap": {SETTINGS: {"added_tokens_decoder": {"140": {"content": "<x>"}}}},
    "listed with other flags": {
        SETTINGS: {"added_tokens_decoder": {"128": {"content": "<own>", "special": True}}}
    },
    "every name": {SETTINGS: {f"{name}_token": f"<{name}>" for name in reversed(NAMES)}},
    "named as a mapping": {SETTINGS: {"sep_token": {"__type": "AddedToken", "content": "<x>"}}},
    "named among the extra ones": {SETTINGS: {"extra_special_tokens": {"image_token": "<y>"}}},
    "named for the model": {SETTINGS: {"model_specific_special_tokens": {"image_token": "<y>"}}},
    "named and unnamed": {
        SETTINGS: {
            "extra_special_tokens": {"image_token": "<x>"},
            "additional_special_tokens": ["<y>"],
        }
    },
    "unnamed": {SETTINGS: {"additional_special_tokens": ["<y>", "<x>"]}},
    "added_tokens.json": {"added_tokens.json": {"<y>": 130, "<x>": 129}},
    "special_tokens_map.json": {
        SETTINGS: {"cls_token": "<y>"},
        "special_tokens_map.json": {"cls_token": {"content": "<x>"}, "mask_token": "<y>"},
    },
    "the older files yield to the list": {
        SETTINGS: {"cls_token": "<y>", "added_tokens_decoder": {}},
        "special_tokens_map.json": {"cls_token": "<x>"},
        "added_tokens.json": {"<x>": 129},
    },
}


def read(folder):
    return CheckpointTokenizer(Folder(folder), (folder / "tokenizer.json").read_text("utf-8"))


@pytest.mark.parametrize("name", FILES)
def test_ids_text_and_templates_are_those_of_transformers(tmp_path, caplog, name):
    tokenizer = Tokenizer(models.BPE({chr(n): n for n in range(128)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_tokens(["<own>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    common = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    files = FILES[name] | {SETTINGS: common | FILES[name].get(SETTINGS, {})}
    for filename, content in files.items():
        (tmp_path / filename).write_text(json.dumps(content))
    ours, theirs = read(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert (ids := ours.encode(TEXT)) == theirs.encode(TEXT)
    assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    messages = [{"role": "user", "content": "hi"}]
    chat_ids = ours.encode(ours.render_chat(messages, None, {}), add_special_tokens=False)
    assert chat_ids == theirs.apply_chat_template(messages)["input_ids"]
    assert ("as id 140, but it gets id 129" in caplog.text) == ("gap" in name)


@pytest.mark.parametrize("given", [{}, {"unk_token": None, "eos_token": "<s>"}])
@pytest.mark.parametrize("maker", [None, "GPT2", "GPTNeoX", "Qwen2", "Llama", "Gemma"])
def test_special_tokens_that_only_the_class_names(tmp_path, maker, given):
    tokenizer = Tokenizer(models.BPE({chr(n): n for n in range(128)}, []))
    names = ("|endoftext|", "|padding|", "s", "/s", "unk", "bos", "eos", "pad", "mask")
    tokenizer.add_special_tokens([f"<{name}>" for name in names])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    if maker:
        given = given | {"tokenizer_class": f"{maker}TokenizerFast"}
    else:
        (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / SETTINGS).write_text(json.dumps(given))
    assert read(tmp_path).named_tokens == AutoTokenizer.from_pretrained(tmp_path).special_tokens_map


@pytest.mark.hub
def test_a_token_added_to_smollm2(smollm2, tmp_path):
    shutil.copy(Path(smollm2, "tokenizer.json"), tmp_path)
    settings = json.loads(Path(smollm2, SETTINGS).read_text("utf-8"))
    settings["added_tokens_decoder"]["49152"] = {"content": "<|new_token|>", "special": True}
    (tmp_path / SETTINGS).write_text(json.dumps(settings))
    assert read(tmp_path).encode("a<|new_token|>b") == [81, 49152, 82]
