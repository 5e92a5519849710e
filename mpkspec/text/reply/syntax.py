"""The markers that apply to one checkpoint, and to one reply."""

from dataclasses import dataclass
from functools import cached_property

from mpkspec.schema.chat import Channels, Reasoning, ToolCalls

# For a forced call from a model that has no syntax of its own.
PLAIN_CALLS = ToolCalls(
    forms=['{"name": "$name", "arguments": $arguments}'], separator="\n", unmarked=True
)


@dataclass(frozen=True)
class Syntax:
    reasoning: Reasoning | None = None
    channels: Channels | None = None
    calls: ToolCalls | None = None
    starts_in_reasoning: bool = False  # the prompt has opened it

    @cached_property
    def spelling(self) -> str:
        """All the text of the markers. A special token that is no part of it means nothing."""
        texts: list[str] = []
        if reasoning := self.reasoning:
            texts += [reasoning.start, reasoning.end]
        if channels := self.channels:
            texts += [channels.start, channels.end, *channels.content]
        if calls := self.calls:
            texts += [calls.start, calls.end, calls.separator or "", calls.parameter or ""]
            texts += calls.forms
        return "\n".join(texts)
