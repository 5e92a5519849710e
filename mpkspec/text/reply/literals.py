"""Rewrites a call's arguments as JSON while they arrive, where a model writes them as literals.

That is `city="Oslo", days=[1, 2]` in Python, or `city:<|"|>Oslo<|"|>,days:[1,2]` with a marker for
a quote. Any key or value may be JSON too, which is how a grammar writes those that it must check.
"""

import json
import re
from contextlib import suppress

from mpkspec.schema.chat import Literals
from mpkspec.text.reply.markers import Markers, exact
from mpkspec.text.reply.parameters import as_json, json_type

BARE_KEY = r"""[^\s"'<:=,()\[\]{}]+(?: [^\s"'<:=,()\[\]{}]+)*"""  # that a grammar may write

_QUOTES = ('"""', "'''", '"', "'")
_RAW_QUOTES = {f"r{quote}": quote for quote in _QUOTES}  # each with the one that closes it
_OPENERS, _CLOSERS = {"{": "{", "[": "[", "(": "["}, {"{": "}", "[": "]"}
_KEY, _WORD = re.compile(r"[^<:=,\[\]{})]+"), re.compile(r"[^<,\]})]+")
_ESCAPE = re.compile(r"\\(?:x\w{2}|u\w{4}|U\w{8}|(?![xuU]\w*\Z).)", re.DOTALL | re.ASCII)
_JSON_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})')
_CODE_POINT = re.compile(r"\\(?:x|U(?=000[1-9a-f]|0010))([0-9a-f]+)", re.IGNORECASE)

Piece = tuple[str, int]  # some JSON, and the characters that it stands for


def _inside_quotes(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _escape_in_json(escape: str) -> str:
    """As in Python, one that means nothing stands for itself."""
    if _JSON_ESCAPE.fullmatch(escape):
        return escape
    if code := _CODE_POINT.fullmatch(escape):
        return _inside_quotes(chr(int(code[1], 16)))
    return {"\\'": "'", "\\\n": ""}.get(escape, _inside_quotes(escape))


def _word_in_json(word: str) -> str:
    """Python has numbers that JSON lacks, such as `.5`, `+3`, `1_000` and `0x1f`."""
    if json_type(word) is None:
        with suppress(ValueError):
            return json.dumps(float(word) if "." in word else int(word, 0), allow_nan=False)
    return as_json(word, set())


class LiteralReader:
    """Reads up to the bracket that ends the arguments, or to a `<` outside their strings.

    It checks nothing, so malformed arguments give malformed JSON.
    """

    def __init__(self, literals: Literals) -> None:
        self._marker = literals.quote
        quotes = (*_QUOTES, *_RAW_QUOTES)
        self._quotes = (literals.quote, *quotes) if literals.quote else quotes
        self._brackets = ["{"]  # that are open, as JSON has them
        self._quote: str | None = None  # that is open
        self._is_raw = False  # its backslashes are text
        self._wants_key = True
        self._comma = ""  # held back, since the last item may have one too
        self.has_ended = False

    def read(self, text: str, is_last: bool) -> Piece:
        """Converts as much of `text` as no later text can change."""
        written, at = [], 0
        while at < len(text) and not self.has_ended:
            step = self._in_string if self._quote else self._outside_strings
            piece, count = step(text[at:], is_last)
            if not (piece or count):
                break
            written.append(piece)
            at += count
        return "".join(written), at

    def _in_string(self, text: str, is_last: bool) -> Piece:
        assert self._quote
        ends = [self._quote] if self._quote == self._marker else [self._quote, "\\"]
        found = Markers(map(exact, ends)).search(text, is_last)
        if found.start or not found.markers:
            return _inside_quotes(text[: found.start]), found.start
        if text.startswith(self._quote):
            self._quote = None
            return '"', found.end
        if self._is_raw and len(text) > 1:  # as in Python, a quote after one does not end it
            return _inside_quotes(text[:2]), 2
        if escape := _ESCAPE.match(text):
            return _escape_in_json(escape[0]), escape.end()
        return (text, len(text)) if is_last else ("", 0)

    def _item(self, start: str) -> str:
        comma, self._comma = self._comma, ""
        return comma + start

    def _outside_strings(self, text: str, is_last: bool) -> Piece:
        if not is_last and any(quote.startswith(text) and quote != text for quote in self._quotes):
            return "", 0
        if quote := next(filter(text.startswith, self._quotes), None):
            self._quote, self._is_raw = _RAW_QUOTES.get(quote, quote), quote in _RAW_QUOTES
            return self._item('"'), len(quote)
        first = text[0]
        if first.isspace():
            return "", 1
        if first == ",":
            self._comma, self._wants_key = ", ", self._brackets[-1] == "{"
            return "", 1
        if first in ":=" and self._wants_key:
            self._wants_key = False
            return ": ", 1
        if opener := _OPENERS.get(first):
            self._brackets.append(opener)
            self._wants_key = opener == "{"
            return self._item(opener), 1
        if first in ")]}":
            closer = _CLOSERS[self._brackets.pop()]
            self._comma, self._wants_key, self.has_ended = "", False, not self._brackets
            return closer, 0 if self.has_ended else 1
        return self._bare(text, is_last)

    def _bare(self, text: str, is_last: bool) -> Piece:
        if not (word := (_KEY if self._wants_key else _WORD).match(text)):
            self.has_ended = True
            return "", 0
        if word.end() == len(text):  # it may go on, or else the reply was cut off inside it
            cut = f'"{_inside_quotes(text)}' if self._wants_key else text
            return (self._item(cut), len(text)) if is_last else ("", 0)
        bare = word[0].strip()
        written = f'"{_inside_quotes(bare)}"' if self._wants_key else _word_in_json(bare)
        return self._item(written), word.end()
