"""The names that a chain of files uses, so that a misspelt override cannot pass as a new name."""

import ast
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from mpkspec.errors import suggest
from mpkspec.schema.diagnostics import Report, SpecError
from mpkspec.schema.expression import parse_expression
from mpkspec.schema.params import default_of
from mpkspec.schema.yaml_tree import BROKEN, Node


def function_name(signature: str) -> str:
    return signature.partition("(")[0].strip()


class Uses:
    """Counts parts that a later file replaces, and branches that are not taken."""

    def __init__(self, chain: Iterable[Node]) -> None:
        self.names: set[str] = set()
        self.functions: set[str] = set()
        self.blocks: set[str] = set()
        for root in chain:
            for param in root.entries("params").values():
                self._expression(default_of(param))
            for signature, body in root.entries("functions").items():
                self._expression(body, re.findall(r"\w+", signature.partition("(")[2]))
            if tie := root.entries("weights").get("tie"):
                self._expression(tie.get("if"))
            for steps in (root.get("model"), *root.entries("blocks").values()):
                self._steps(steps)

    def _unreadable(self, node: Node) -> None:
        """Any word of a faulty part may be a use, and one mistake should give one error."""
        for found in (self.names, self.functions, self.blocks):
            found.update(re.findall(r"\w+", node.span.text))

    def _expression(self, node: Node | None, arguments: Collection[str] = ()) -> None:
        if node is None:
            return
        if isinstance(node.value, dict | list):
            for item in node.children:
                self._expression(item, arguments)
        elif node.value is BROKEN:
            self._unreadable(node)
        elif isinstance(node.value, str):
            try:
                parts = list(ast.walk(parse_expression(node.value, node.span).tree))
            except SpecError:
                self._unreadable(node)
                return
            callees = {part.func for part in parts if isinstance(part, ast.Call)}
            for part in parts:
                if isinstance(part, ast.Name) and part in callees:
                    self.functions.add(part.id)
                elif isinstance(part, ast.Name) and part.id not in arguments:
                    self.names.add(part.id)

    def _name(self, node: Node) -> None:
        self.names.update(re.findall(r"\$(\w+)", str(node.plain())))

    def _steps(self, node: Node | None) -> None:
        if node is None:
            return
        for step in node.value if isinstance(node.value, list) else [replace(node, value=BROKEN)]:
            if isinstance(step.value, dict):
                for key, item in step.value.items():
                    self._entry(key, item)
            else:
                self._unreadable(step)

    def _entry(self, key: str, node: Node) -> None:
        if key in ("steps", "else"):
            self._steps(node)
        elif key == "use":
            self.blocks.add(str(node.plain()))
        elif key == "prefix":
            self._name(node)
        elif key != "let" and node.get("op"):
            for setting, item in node.value.items():
                if setting in ("op", "weight", "name", "sinks", "prefix"):
                    self._name(item)
                else:
                    (self._steps if setting == "steps" else self._expression)(item)
        else:
            self._expression(node)


def check_used(chain: Sequence[Node], kind: str, used: Collection[str], report: Report) -> None:
    """A block or function in a file that extends another must replace one, or be used."""
    inherited: set[str] = set()
    for root in reversed(chain):
        own = {function_name(key): node for key, node in root.entries(f"{kind}s").items()}
        for name, node in own.items():
            if root is not chain[-1] and name not in used and name not in inherited:
                message = f"nothing uses the {kind} `{name}`, and it replaces none"
                report.error("unused", node.key_span, message, suggest(name, inherited, f"{kind}s"))
        inherited.update(own)
