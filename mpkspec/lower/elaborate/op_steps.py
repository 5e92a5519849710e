"""What can be checked of a step without running it, so also in a branch that is not taken."""

from mpkspec.errors import InputError, suggest
from mpkspec.ir.ops.base import Op
from mpkspec.ir.ops.installed import op_named, op_names
from mpkspec.schema.diagnostics import Report, SpecError, already_reported, spec_error
from mpkspec.schema.expressions.expression import parse_expression
from mpkspec.schema.spec import Spec
from mpkspec.schema.steps import Assign, Experts, Use, every_step
from mpkspec.schema.validation import check, describe, field_names
from mpkspec.schema.yaml_tree import BROKEN, Node


def _suggestion(word: str) -> str:
    return suggest(word, [*op_names(), "experts"], "ops")


def op_of(node: Node) -> tuple[type[Op], dict[str, Node]]:
    """The op that a step's mapping names, and its other keys."""
    name = node.get("op")
    if name is None:
        raise spec_error("op", node.span, "this step has no `op`", _suggestion(""))
    if name.value is BROKEN:
        raise already_reported()
    try:
        op = op_named(name.value) if isinstance(name.value, str) else None
    except InputError as error:
        raise spec_error("op", name.span, str(error), "mend or uninstall that package") from None
    if op is None:
        help = _suggestion(str(name.value))
        raise spec_error("op", name.span, f"there is no op {describe(name.plain())}", help)
    return op, {key: item for key, item in node.value.items() if key != "op"}


def _check_op(node: Node, report: Report) -> None:
    op, settings = op_of(node)
    known = field_names(op)
    for key, item in settings.items():
        if key in known and key not in op.names and isinstance(item.value, str):
            with report.catching():
                parse_expression(item.value, item.span)
    found = check(op, node, {key: BROKEN if key in known else None for key in settings})
    if isinstance(found, list):
        raise SpecError(*(diagnostic for _, diagnostic in found))


def check_steps(spec: Spec, report: Report) -> None:
    for body in (spec.model, *spec.blocks.values()):
        for step in every_step(body):
            with report.catching():
                if isinstance(step, Experts):
                    continue  # checked when it was parsed
                if isinstance(step, Assign) and isinstance(step.node.value, dict):
                    _check_op(step.node, report)
                elif isinstance(step, Use) and step.block not in spec.blocks:
                    message = f"there is no block `{step.block}`"
                    help = suggest(step.block, spec.blocks, "blocks")
                    raise spec_error("unknown-name", step.node.value["use"].span, message, help)
