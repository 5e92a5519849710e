"""Token ids to text, as they are generated."""

from collections.abc import Sequence
from itertools import islice

from mpkspec.text.tokenizer import CheckpointTokenizer, Codec

_REPLACEMENT = "\ufffd"  # what a decoder gives for bytes that are not a whole character
_CHARACTER_TOKENS = 4  # the most that one character takes, at a token for each byte
_CONTEXT_TOKENS = 16  # of a prompt's end, searched for a whole character


def _context(codec: Codec, prompt: Sequence[int]) -> list[int]:
    """The last run of the prompt's tokens that decodes to whole characters."""
    visible = (token for token in reversed(prompt) if token not in codec.special_tokens)
    tail = list(islice(visible, _CONTEXT_TOKENS))[::-1]
    for end in range(len(tail), 0, -1):
        for start in reversed(range(max(0, end - _CHARACTER_TOKENS), end)):
            if (text := codec.decode(tail[start:end])) and _REPLACEMENT not in text:
                return tail[start:end]
    return tail


class TextStream:
    """Turns ids into text as they come, holding back a character until all its bytes are there.

    A token's text can depend on the one before, as when a decoder drops a leading space. Then each
    piece is decoded behind the last one, starting with the end of the prompt.
    """

    def __init__(self, codec: Codec, prompt: Sequence[int]) -> None:
        self._codec = codec
        follows_prompt = codec.needs_context and isinstance(codec, CheckpointTokenizer)
        self._context = _context(codec, prompt) if follows_prompt else []
        self._pending: list[int] = []

    def flush(self) -> str:
        if not self._context:
            return self._codec.decode(self._pending)
        known = self._codec.decode(self._context)
        if (text := self._codec.decode(self._context + self._pending)).startswith(known):
            return text[len(known) :]
        # One stray byte token spoils the whole run of them, with those that were already shown.
        return self._codec.decode(self._pending)

    def push(self, token: int) -> str:
        self._pending.append(token)
        piece = self.flush()
        if not piece or piece.endswith(_REPLACEMENT):
            return ""
        self._context, self._pending = self._pending if self._codec.needs_context else [], []
        return piece
