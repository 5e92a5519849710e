"""`/tokenize`, `/detokenize` and `/tokenizer_info`, in vLLM's form. OpenAI has no such routes."""

from contextlib import suppress

from pydantic import Field

from mpkspec.errors import InputError
from mpkspec.server import limits
from mpkspec.server.errors import ApiError, blaming
from mpkspec.server.fields import Items, Json, ModelFields, TemplateFields, TokenIds
from mpkspec.server.routes.chat import Message, for_template
from mpkspec.server.routes.choices import token_text
from mpkspec.server.service import Service
from mpkspec.text.reply.wanted import check_wanted


class TokenizeFields(ModelFields, TemplateFields):
    prompt: str | None = None
    messages: Items[Message] | None = None
    tools: Items[Json] | None = None
    add_special_tokens: bool | None = None  # by default only to a prompt: a template has its own
    return_token_strs: bool = False


class DetokenizeFields(ModelFields):
    tokens: TokenIds = Field(max_length=limits.TOKENIZED_CHARACTERS)


def _rendered(service: Service, fields: TokenizeFields) -> str:
    return service.checkpoint.chat_format.render(
        for_template(fields.messages or []), check_wanted(fields.tools), fields.variables()
    )


def tokenize(service: Service, fields: TokenizeFields) -> Json:
    """It takes more than the context holds, so that a client can find where to cut."""
    if (fields.prompt is None) == (fields.messages is None):
        raise ApiError("give either `prompt` or `messages`", "prompt")
    codec, is_chat = service.checkpoint.codec, fields.prompt is None
    with blaming("messages" if is_chat else "prompt", template_variables="chat_template_kwargs"):
        text = _rendered(service, fields) if fields.prompt is None else fields.prompt
        if len(text) > (most := limits.TOKENIZED_CHARACTERS):
            raise InputError(f"the text has {len(text):,} characters; the most is {most:,}")
        adds = not is_chat if fields.add_special_tokens is None else fields.add_special_tokens
        ids = codec.encode(text, add_special_tokens=adds)
    texts = [token_text(codec.token_bytes(i)) for i in ids] if fields.return_token_strs else None
    return {
        "count": len(ids),
        "max_model_len": service.max_context,
        "tokens": ids,
        "token_strs": texts,
    }


def detokenize(service: Service, fields: DetokenizeFields) -> Json:
    with blaming("tokens"):
        service.requests.known_ids(fields.tokens, "`tokens`")
    return {"prompt": service.checkpoint.codec.decode(fields.tokens, special=True)}


def tokenizer_info(service: Service) -> Json:
    """With this, lm-eval needs no copy of the tokenizer."""
    codec = service.checkpoint.codec
    info: Json = dict(codec.named_tokens)
    with suppress(InputError):  # there is no template
        info["chat_template"] = codec.template_text(with_tools=False)
    return info
