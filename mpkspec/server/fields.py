"""The fields that several routes share, with OpenAI's ranges, and vLLM's for those that it adds."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from pydantic import BeforeValidator, Field, field_validator, model_validator
from pydantic_core import from_json

from mpkspec.ir.sampling import MOST_BIASES, TOP_LOGPROBS
from mpkspec.schema.limits import SIZE
from mpkspec.server import limits
from mpkspec.server.body import Fields, Part
from mpkspec.server.errors import ApiError
from mpkspec.text.reply.wanted import ANY_OBJECT

T = TypeVar("T")
Json = dict[str, Any]

_COLDEST = 1e-6  # below this, sampling is greedy

# Checking ends at the first wrong item, or a body of a million could make a million errors.
Items = Annotated[list[T], Field(fail_fast=True, max_length=limits.MESSAGES)]
TokenId = Annotated[int, Field(ge=0, le=SIZE)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Texts = Annotated[list[str], Field(fail_fast=True)]
NewTokens = Annotated[int, Field(ge=1, le=SIZE)]
TopLogprobs = Annotated[int, Field(ge=0, le=TOP_LOGPROBS)]
Choices = Annotated[int, Field(ge=1, le=limits.CHOICES)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Penalty = Annotated[float, Field(ge=-2, le=2)]
StopStrings = Annotated[
    list[Annotated[str, Field(max_length=1_000)]],
    Field(fail_fast=True, max_length=limits.STOP_STRINGS),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]


class StreamOptions(Fields):
    harmless = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Part):
    name: str = "reply"
    rules: Json = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema needs a schema, and no other type takes one")
        return self

    def rules(self) -> Json | None:
        if self.json_schema:
            return self.json_schema.rules
        return ANY_OBJECT if self.type == "json_object" else None


def _parsed(schema: Any) -> Any:
    return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema


GuidingSchema = Annotated[Json, BeforeValidator(_parsed)]  # vLLM also takes one as JSON text


class StructuredOutputs(Fields):
    idle: ClassVar = dict.fromkeys(
        ("json_object", "disable_any_whitespace", "disable_additional_properties"), (False,)
    )

    rules: GuidingSchema | None = Field(default=None, alias="json")
    json_object: bool = False
    choice: Texts | None = None
    regex: str | None = None
    grammar: str | None = None


class ReplyForm(NamedTuple):
    """What limits a reply's content."""

    keywords: Json  # of `Options`
    fields: dict[str, str]  # the request's name for each


def template_variables(given: Json, effort: Effort | None) -> Json:
    """Some templates read the effort, and others only whether to think."""
    if effort is None:
        return given
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} | given


class ModelFields(Fields):
    model: str | None = None


class TemplateFields(Fields):
    """vLLM's, for the routes that render `messages`."""

    chat_template_kwargs: Json = Field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    documents: Items[dict[str, str]] | None = None

    def variables(self) -> Json:
        if self.continue_final_message and self.add_generation_prompt:
            message = "give either `continue_final_message` or `add_generation_prompt`"
            raise ApiError(message, "continue_final_message")
        names = {"add_generation_prompt", "continue_final_message", "documents"}
        return self.model_dump(include=names, exclude_none=True) | self.chat_template_kwargs


class SamplingFields(ModelFields):
    harmless = frozenset(
        {
            *("user", "safety_identifier", "metadata", "store", "service_tier", "request_id"),
            *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
            *("prediction", "guided_decoding_backend", "session_id"),
        }
    )
    idle: ClassVar = {
        "bad_words": ([],),
        "best_of": (1,),
        "include_stop_str_in_output": (False,),
        "length_penalty": (1,),
        "priority": (0,),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "skip_special_tokens": (True,),
        "spaces_between_special_tokens": (True, False),  # those are skipped
        "use_beam_search": (False,),
    }

    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, le=SIZE)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field(default_factory=dict)
    stop: StopStrings = Field(default_factory=list)
    stop_token_ids: Annotated[TokenIds, Field(max_length=limits.STOP_STRINGS)] = Field(
        default_factory=list
    )
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0, le=SIZE)

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _has_few_ids_as_keys(cls, biases: Any) -> Any:
        if isinstance(biases, dict):
            if len(biases) > MOST_BIASES:
                raise ValueError(f"it has {len(biases):,} tokens; the most is {MOST_BIASES:,}")
            if not all(key.isascii() and key.isdigit() and len(key) < 12 for key in biases):
                raise ValueError("its keys must be token ids")
        return biases

    def sampling(self) -> dict[str, Any]:
        """Those that were given, as keywords of `Options`."""
        is_greedy = self.temperature is not None and self.temperature < _COLDEST
        keywords = {
            "temperature": 0 if is_greedy else self.temperature,
            "top_p": None if self.top_p is None else max(self.top_p, 1e-9),
            "top_k": self.top_k and max(self.top_k, 0),
            "min_p": self.min_p,
            "seed": self.seed and self.seed % 2**64,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()} or None,
            "stop": list(filter(None, self.stop)),
            "min_tokens": self.min_tokens,
        }
        return {name: value for name, value in keywords.items() if value is not None}


class ChoicesFields(SamplingFields):
    """Of chat completions and text completions. `guided_*` are vLLM's older names."""

    n: Choices = 1
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    guided_json: GuidingSchema | None = None
    guided_choice: Texts | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None

    def reply_form(self) -> ReplyForm:
        outputs, usual = self.structured_outputs, self.response_format
        any_object = ANY_OBJECT if outputs.json_object else None
        ways = [
            ("response_format", "schema", usual.rules() if usual else None),
            ("structured_outputs.json", "schema", outputs.rules),
            ("structured_outputs.json_object", "schema", any_object),
            ("structured_outputs.choice", "choice", outputs.choice),
            ("structured_outputs.regex", "regex", outputs.regex),
            ("structured_outputs.grammar", "grammar", outputs.grammar),
            ("guided_json", "schema", self.guided_json),
            ("guided_choice", "choice", self.guided_choice),
            ("guided_regex", "regex", self.guided_regex),
            ("guided_grammar", "grammar", self.guided_grammar),
        ]
        if not (given := [way for way in ways if way[2] is not None]):
            return ReplyForm({}, {})
        (field, keyword, value), *others = given
        for other, _, _ in others:
            raise ApiError(f"give either `{field}` or `{other}`", other)
        return ReplyForm({keyword: value}, {keyword: field})
