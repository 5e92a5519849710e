"""A reply's reasoning, tool calls and JSON: grammars that force them, and a parser."""
