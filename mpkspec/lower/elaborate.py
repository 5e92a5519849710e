"""Runs a spec's steps at compile time, unrolling repeats and blocks into a graph.

A step that fails poisons its value, and what reads that is skipped without a message of its own.
So one pass reports every independent mistake.
"""

import re
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from mpkspec.errors import suggest
from mpkspec.ir.expr import Expr, Lookup, Read
from mpkspec.ir.functions import ValueAlgebra
from mpkspec.ir.graph import Graph
from mpkspec.ir.ops.base import OpError, Tokens
from mpkspec.ir.values import Array, Cache, Origin, Role, Tensor, Value
from mpkspec.lower.op_steps import check_steps, op_of
from mpkspec.lower.tensors import TensorTable
from mpkspec.schema import limits
from mpkspec.schema.blame import blame
from mpkspec.schema.diagnostics import Diagnostic, Report, SpecError, already_reported, spec_error
from mpkspec.schema.evaluate import Scope, Symbolic, is_number
from mpkspec.schema.source import Span
from mpkspec.schema.spec import Spec
from mpkspec.schema.steps import Assign, Branch, Repeat, Step, Steps, Unreadable, Use
from mpkspec.schema.validation import check, describe, field_names
from mpkspec.schema.yaml_tree import BROKEN, Node

Params = tuple[str, ...]  # that something was computed from, the most direct first


class _TooLarge(Exception):
    """Ends the whole pass, where carrying on would take too long."""


@dataclass(frozen=True)
class _Frame:
    constants: dict[str, Any]
    params_of: dict[str, Params]
    prefix: str = ""
    callers: tuple[Span, ...] = ()
    depth: int = 0

    def join(self, name: str) -> str:
        return ".".join(part for part in (self.prefix, name) if part)


@dataclass(frozen=True)
class _Builder:
    table: TensorTable
    frame: _Frame
    origin: Origin

    def tensor(self, name: str, shape: tuple[int, ...], role: Role) -> Tensor:
        return self.table.weight(self.frame.join(name), shape, role, self.origin)

    def constant(self, name: str, data: Array) -> Tensor:
        return self.table.constant(name, data, self.origin)

    def cache(self, heads: int, head_dim: int) -> Cache:
        return Cache(self.frame.join("kv"), heads, head_dim)


def _insert_constants(node: Node, frame: _Frame) -> str:
    """A name with each `$constant` replaced."""

    def constant(match: re.Match[str]) -> str:
        if match[1] not in frame.constants:
            help = suggest(match[1], frame.constants, "constants")
            raise spec_error("unknown-name", node.span, f"`{match[0]}` names no constant", help)
        value = frame.constants[match[1]]
        if value is BROKEN:
            raise already_reported()
        if type(value) not in (int, str):
            message = f"`{match[0]}` is {describe(value)}, which cannot be part of a name"
            raise spec_error("type", node.span, message, "use a whole number or text")
        return str(value)

    return re.sub(r"\$(\w*)", constant, node.value)


class _Elaborator:
    def __init__(self, spec: Spec, report: Report) -> None:
        self.spec, self.report, self.params = spec, report, spec.values
        self.table = TensorTable(spec, report)
        self.names: dict[str, Any] = {"tokens": Tokens()}
        self.size_params: dict[str, Params] = {}  # for each of `names`
        self.definitions: dict[Value, Expr] = {}
        self.branches: dict[Span, tuple[int, int]] = {}
        self.steps_run = 0
        self.skipped = False  # some steps did not run, so any name may have been assigned

    # ---- Expressions

    def params_behind(self, names: Iterable[str], frame: _Frame) -> Params:
        found = [
            frame.params_of.get(name) or self.size_params.get(name, ()) for name in sorted(names)
        ]
        direct = [params[0] for params in found if params]
        return tuple(dict.fromkeys([*direct, *(name for params in found for name in params)]))

    def blame(self, diagnostic: Diagnostic, params: Iterable[str]) -> Diagnostic:
        behind = {name: self.spec.params[name] for name in params}
        return blame(diagnostic, behind, self.spec.sources)

    @contextmanager
    def scope(self, frame: _Frame) -> Iterator[Scope]:
        names = ChainMap(frame.constants, self.names)
        scope = Scope(names, self.params, self.spec.functions, ValueAlgebra())
        try:
            yield scope
        except SpecError as error:
            params = self.params_behind(scope.read, frame)
            kept = [d for d in error.diagnostics if d.code != "unknown-name" or not self.skipped]
            raise SpecError(*(self.blame(d, params) for d in kept)) from None

    def evaluate(self, node: Node, frame: _Frame) -> tuple[Any, Params]:
        with self.scope(frame) as scope:
            return scope.evaluate(node), self.params_behind(scope.read, frame)

    def define(self, name: str, op: str, root: Expr, origin: Origin) -> Read:
        if isinstance(root, Read):
            return root
        value = Value(name, root.size, op, origin)
        self.definitions[value] = root
        return Read(value)

    # ---- Steps

    def run(self, steps: Steps, frame: _Frame) -> None:
        for step in steps:
            try:
                self.run_step(step, frame)
            except SpecError as error:
                self.report.add(error)
                if isinstance(step, Assign):
                    self.names[step.name] = BROKEN
                else:
                    self.skipped = True

    def admit(self, node: Node, frame: _Frame) -> None:
        self.steps_run += 1
        if frame.depth > limits.NESTING:
            message = f"steps are nested more than {limits.NESTING} deep"
            self.report.error("limit", node.span, message, "a block must not use itself")
        elif self.steps_run > limits.STEPS:
            message = f"this spec unrolls to more than {limits.STEPS:,} steps"
            self.report.error("limit", node.span, message, "use fewer layers")
        else:
            return
        raise _TooLarge

    def run_step(self, step: Step, frame: _Frame) -> None:
        if isinstance(step, Unreadable) or (
            isinstance(step, Use) and step.block not in self.spec.blocks
        ):
            raise already_reported()
        self.admit(step.node, frame)
        match step:
            case Assign():
                self.assign(step, frame)
            case Repeat(node, steps):
                for layer in range(self.repeat_count(node.value["repeat"], frame)):
                    self.admit(node, frame)
                    counted = replace(frame, constants=frame.constants | {"layer": layer})
                    self.run(steps, self.enter(node, counted))
            case Branch(node, steps, otherwise):
                with self.scope(frame) as scope:
                    holds = scope.condition(condition := node.value["if"])
                held, failed = self.branches.get(condition.span, (0, 0))
                self.branches[condition.span] = (held + holds, failed + (not holds))
                self.run(steps if holds else otherwise, self.enter(node, frame))
            case Use(node, block):
                called = replace(frame, callers=(*frame.callers, node.value["use"].span))
                self.run(self.spec.blocks[block], self.enter(node, called))

    def repeat_count(self, node: Node, frame: _Frame) -> int:
        with self.scope(frame) as scope:
            count = scope.evaluate(node)
            if not is_number(count) or not 0 <= count <= limits.REPEAT or count % 1:
                message = f"`repeat` must be a whole number from 0 to {limits.REPEAT:,}"
                help = f"give the number of layers in place of {describe(count)}"
                raise spec_error("value", node.span, message, help)
        return int(count)

    def enter(self, node: Node, outer: _Frame) -> _Frame:
        """The frame inside a step that may have `let` and `prefix`."""
        frame = replace(
            outer,
            constants=dict(outer.constants),
            params_of=dict(outer.params_of),
            depth=outer.depth + 1,
        )
        for name, item in node.entries("let").items():
            constant = BROKEN
            with self.report.catching():
                if name in self.params or name in self.names:
                    message = f"`{name}` is already a {'param' if name in self.params else 'value'}"
                    raise spec_error("shadow", item.key_span, message, "choose another name")
                given, frame.params_of[name] = self.evaluate(item, frame)
                if isinstance(given, Symbolic):
                    message, help = "`let` takes a constant", f"write a step: `- {name}: ...`"
                    raise spec_error("not-constant", item.span, message, help)
                constant = given
            frame.constants[name] = constant
        if prefix := node.get("prefix"):
            return replace(frame, prefix=frame.join(_insert_constants(prefix, frame)))
        return frame

    def assign(self, step: Assign, frame: _Frame) -> None:
        name, node = step.name, step.node
        if name in frame.constants:
            message = f"`{name}` is already a {'param' if name in self.params else 'constant'}"
            raise spec_error("shadow", node.key_span, message, "give this value another name")
        origin = Origin(node.key_span, frame.callers, frame.constants.get("layer"))
        if isinstance(node.value, dict):
            root, params = self.build_op(step, frame, origin)
            op = node.value["op"].value
        else:
            (root, params), op = self.evaluate(node, frame), "expression"
        if not isinstance(root, Expr):
            message = f"a step computes a value from earlier ones, but this is {describe(root)}"
            help = "put a constant under `params` or `let`; only `embed` reads `tokens`"
            raise spec_error("step", node.span, message, help)
        self.names[name], self.size_params[name] = self.define(name, op, root, origin), params

    def build_op(self, step: Assign, frame: _Frame, origin: Origin) -> tuple[Expr, Params]:
        op, settings = op_of(step.node)
        given: dict[str, Any] = {}
        params: dict[str, Params] = {}
        for key, item in settings.items():
            given[key] = BROKEN if key in field_names(op) else None
            with self.report.catching():
                if key in op.names:
                    is_text = isinstance(item.value, str)
                    given[key] = _insert_constants(item, frame) if is_text else item.plain()
                elif key in field_names(op):
                    given[key], params[key] = self.evaluate(item, frame)
            if isinstance(given[key], Expr):
                given[key] = self.define(f"{step.name}_{key}", "expression", given[key], origin)
            elif isinstance(given[key], dict) and item.span.text in self.params:
                settings[key] = self.spec.params[item.span.text].node  # errors point at its keys
                params[key] = ()
        checked = check(op, replace(step.node, value=settings), given)
        if isinstance(checked, list):
            blamed = (self.blame(d, params.get(str(path[0]), ())) for path, d in checked)
            raise SpecError(*blamed)
        try:
            root = checked.build(_Builder(self.table, frame, origin))
        except OpError as error:
            span = next(settings[key].span for key in error.keys if key in settings)
            behind = [name for key in error.keys for name in params.get(key, ())]
            found = Diagnostic("shape", span, error.message, error.help)
            raise SpecError(self.blame(found, behind)) from None
        return root, next((params[key] for key in ("size", "in", "q") if key in params), ())

    def finish(self) -> Graph:
        logits = self.names.get("logits")
        if logits is None and not self.skipped:
            message, help = "no step computes `logits`", "end the model with `- logits: ...`"
            self.report.error("missing-logits", self.spec.model_span, message, help)
        if not self.report:
            self.table.check_ties(self.report)
        self.report.raise_any()
        assert isinstance(logits, Read)
        tables = [node.tensor for node in self.definitions.values() if isinstance(node, Lookup)]
        smallest = min(tables, key=lambda table: table.shape[0])
        if logits.size > smallest.shape[0]:
            message = f"there are {logits.size} logits, but only {smallest.shape[0]} embeddings"
            help, note = (
                "every token that can be chosen needs a row",
                (smallest.origin.span, "here"),
            )
            raise spec_error("shape", logits.value.origin.span, message, help, note)
        tensors, ties = self.table.tensors, self.table.ties
        return Graph(
            self.definitions, logits.value, smallest.shape[0], tensors, ties, self.branches
        )


def elaborate(spec: Spec, report: Report) -> Graph:
    """Raises a SpecError with everything in `report`, its own findings and earlier ones."""
    check_steps(spec, report)
    elaborator = _Elaborator(spec, report)
    params_of = {name: (name, *sorted(param.inputs)) for name, param in spec.params.items()}
    try:
        elaborator.run(spec.model, _Frame(spec.values, params_of))
    except _TooLarge:
        report.raise_any()
    return elaborator.finish()
