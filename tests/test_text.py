"""Tokenizers, chat templates and streaming."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from mpkspec import InputError
from mpkspec.api.prompts import Requests
from mpkspec.checkpoint.open import Checkpoint
from mpkspec.checkpoint.repository import Folder
from mpkspec.text.chat_template import ChatTemplate
from mpkspec.text.detokenize import TextStream
from mpkspec.text.tokenizer import CheckpointTokenizer

BOS, EOS = 256, 257


@pytest.fixture
def codec(tmp_path):
    """Makes a tokenizer that has a token for each byte, and adds BOS itself."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.enable_truncation(3)

    def make(template=None):
        settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
        return CheckpointTokenizer(Folder(tmp_path), tokenizer.to_str())

    return make


def chat_ids(codec, text):
    prompt = codec.render_chat([{"role": "user", "content": text}], None, {})
    return codec.encode(prompt, add_special_tokens=False)


def stream(codec, prompt, ids):
    text = TextStream(codec, prompt)
    return [*map(text.push, ids), text.flush()]


def test_one_bos_with_or_without_a_template(codec):
    chat = codec(
        "{{ bos_token }}{{ messages[0].content }}{% if add_generation_prompt %}!{% endif %}"
    )
    assert chat_ids(chat, "hello") == chat.encode("hello!")
    assert chat_ids(chat, "hello").count(BOS) == 1
    assert chat.stop_tokens == (EOS,)


def test_a_template_in_its_own_file_wins(codec, tmp_path):
    (tmp_path / "chat_template.jinja").write_text("new")
    chat = codec("old")
    assert chat.decode(chat_ids(chat, "")) == "new"


def test_generation_marks_pass_their_text_through(codec):
    chat = codec("a{% generation %}{{ messages[0].content }}{% endgeneration %}c")
    assert chat.decode(chat_ids(chat, "b")) == "abc"


def test_special_tokens_that_only_the_older_file_names(codec, tmp_path):
    older = {"pad_token": {"content": "</s>"}}
    (tmp_path / "special_tokens_map.json").write_text(json.dumps(older))
    assert chat_ids(codec("{{ bos_token }}{{ pad_token }}"), "") == [BOS, EOS]


@pytest.mark.parametrize("longest", [4, 10**6])
def test_a_huge_prompt_is_refused_without_tokenising_it_all(codec, longest):
    tokenizer, lengths = codec(), []
    encode, tokenizer._longest_token = tokenizer.encode, longest
    tokenizer.encode = lambda text: lengths.append(len(text)) or encode(text)
    requests = Requests(258, 100, Checkpoint("name", pytest.fail, tokenizer))
    with pytest.raises(InputError, match="1,000,000 characters, beyond the context of 100"):
        requests.token_ids("a" * 10**6)
    assert sum(lengths) < 2000
    assert len(requests.token_ids("</s>" * 99)) == 100


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('no users') }}", "no users"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ([{"name": []}], "no chat template"),
        ("{% include 'tokenizer_config.json' %}", "no loader"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 2 * 10**9 }}", "more than 1 GB"),
        ("{{ 'a' * 10**7 }}", "10,000,000 characters"),
        ("{{ '\\ud800' }}", "surrogates"),
    ],
)
def test_templates_that_cannot_be_used(codec, template, words):
    with pytest.raises(InputError, match=words):
        chat_ids(codec(template), "hi")


@pytest.mark.parametrize(
    "endless",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9**N }}",
    ],
)
def test_a_template_that_hangs_is_stopped_and_can_be_used_again(codec, monkeypatch, endless):
    monkeypatch.setattr("mpkspec.text.chat_template._DEADLINE_S", 0.3)
    chat = codec(f"{{% set N = messages[0].content | int %}}{{% if N %}}{endless}{{% endif %}}ok")
    with pytest.raises(InputError, match=r"ran for more than 0\.3 s"):
        chat_ids(chat, "100000000")
    monkeypatch.undo()
    assert chat.decode(chat_ids(chat, "0")) == "ok"


def test_threads_share_a_template_whose_process_ends_with_it():
    template, texts = ChatTemplate("{{ messages[0].content }}", {}), [f"é{n}\n" for n in range(99)]
    chats = [[{"role": "user", "content": text}] for text in texts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(template.render, chats)) == texts
    worker = template._idle.get()
    template._idle.put(worker)
    process = worker._process
    del template, worker
    assert process.returncode is not None


def test_a_tokenizer_that_fails_on_its_text(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"a": 0}, "absent"))
    tokenizer.decoder = decoders.Strip("a", 1, 1)  # panics on a token that it strips from both ends
    broken = CheckpointTokenizer(Folder(tmp_path), tokenizer.to_str())
    with pytest.raises(InputError, match="cannot encode"):
        broken.encode("b")
    with pytest.raises(InputError, match="cannot decode"):
        broken.decode([0])
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "\ud800"}))
    with pytest.raises(InputError, match="eos_token"):
        CheckpointTokenizer(Folder(tmp_path), tokenizer.to_str())


def test_characters_split_over_tokens_stream_whole(codec):
    ids = codec().encode("ď🔥龘")[1:]
    assert len(ids) == 9
    assert [piece for piece in stream(codec(), [BOS], ids) if piece] == ["ď", "🔥", "龘"]


def test_leading_spaces_survive_a_decoder_that_strips_them(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "s": 2}, "s"))
    tokenizer.decoder = decoders.Metaspace()
    words = CheckpointTokenizer(Folder(tmp_path), tokenizer.to_str())
    assert "".join(stream(words, [0], [1, 2, 0])) == " twos one"


@pytest.fixture
def sentencepiece(tmp_path):
    """As Llama 2's: characters that it lacks become a token for each byte."""
    pieces = ["<unk>", "▁", "▁word", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({p: n for n, p in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens(["<s>"])
    return CheckpointTokenizer(Folder(tmp_path), tokenizer.to_str())


@pytest.mark.parametrize("prompt", ["龘", "龘龘", "🔥é", "é龘", "龘" * 40, "龘" + "<s>" * 20])
@pytest.mark.parametrize("before", ["", "龘", "🔥é"])
def test_text_after_a_prompt_that_ends_in_bytes(sentencepiece, prompt, before):
    ids, new = (sentencepiece.encode(text) for text in (prompt, before))
    assert "".join(stream(sentencepiece, ids, [*new, 2])) == f"{before} word"


def test_a_stray_byte_spoils_only_itself(sentencepiece):
    prompt = sentencepiece.encode("龘")
    assert "".join(stream(sentencepiece, prompt, [prompt[1], 2])) == "\ufffd word"
