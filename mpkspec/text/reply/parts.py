"""The parts of a reply, as they stream and as a whole."""

import secrets
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON text, unless the model wrote it wrongly or was cut off

    def as_dict(self) -> dict[str, Any]:
        """As an entry of a message's `tool_calls`."""
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(slots=True)  # each token makes one, and a frozen one is slow to make
class Delta:
    """More of a reply. A `call` begins a tool call, and `arguments` continue the latest one."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str  # of a `call`, the tool's name
    index: int = 0  # of the call
    id: str = ""  # of a `call`


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"
