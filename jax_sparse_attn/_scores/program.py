"""What a call does to each pair, beside the plan and the masking."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .nodes import KEY, PLACE, QUERY, Node, node, ordered


@dataclass(frozen=True)
class Program:
    """The outputs of a graph of nodes. A `load` names a table by its index in `Inputs.tables`."""

    logit: Node  # from the leaf "score", the scaled product. A logit of -inf drops the pair
    keeps: Node | None = None  # from mask_mod
    survives: Node | None = None  # whether dropout leaves the pair's weight
    # Only in a kernel's program, and linear in the leaf "direction". Forward mode takes the score's
    # tangent to the logit's. Reverse mode takes the logit's gradient to the score's, and to `sums`.
    derivative: Node | None = None
    # In second order, `derivative` is forward mode's. These take the leaves "cotangent" and
    # "cotangent_tangent", the logit's gradient and its tangent, to the score's, and to `sums`.
    gradient: Node | None = None
    gradient_tangent: Node | None = None
    # The tables' gradients. Each has operands (row, column, term), and names a result to add to.
    sums: tuple[Node, ...] = ()
    only_measures: bool = False  # the backward pass makes the sums, and no other gradient
    takes_maximum: bool = False  # the forward pass saves each row's largest logit, not one near it
    ignores_values: bool = False  # in the backward pass, the output's gradient is zero

    @staticmethod
    def identity(dtype: Any) -> "Program":
        return Program(node("score", dtype))

    @property
    def outputs(self) -> tuple[Node | None, ...]:
        derivatives = self.derivative, self.gradient, self.gradient_tangent
        return self.logit, self.keeps, self.survives, *derivatives, *self.sums

    @property
    def loads(self) -> list[Node]:
        return [x for x in ordered(self.outputs) if x.name == "load"]

    @property
    def sparse_bias(self) -> int | None:
        """The number of the table that has the pattern's value layout, if any."""
        return next((x.data for x in self.loads if x.args[1] is PLACE), None)

    def token_axes(self, table: int) -> tuple[bool, bool]:
        """Whether the table has a row for each query, and a column for each key."""
        indices = [x.args for x in self.loads if x.data == table]
        return any(row is QUERY for row, _ in indices), any(column is KEY for _, column in indices)

    def rewritten(self, rule: Callable[[Node, list[Node]], Node | None]) -> "Program":
        logit, keeps, survives, derivative, gradient, tangent, *sums = rewrite(self.outputs, rule)
        flags = self.only_measures, self.takes_maximum, self.ignores_values
        return Program(logit, keeps, survives, derivative, gradient, tangent, tuple(sums), *flags)

    def substituted(self, leaves: Mapping[Node, Node]) -> "Program":
        return self.rewritten(lambda x, _: leaves.get(x))

    def for_some_tokens(self, queries: Node, keys: Node) -> "Program":
        """For a call on a subset of the tokens, whose indices `queries` and `keys` compute.

        Loads directly by query or key are left alone: the caller slices those tables to match.
        """
        leaves = {QUERY: queries, KEY: keys}

        def rule(x: Node, args: list[Node]) -> Node | None:
            if x.name != "load":
                return leaves.get(x)
            pairs = zip(x.args, leaves, args, strict=True)
            return x.with_args(old if old is leaf else new for old, leaf, new in pairs)

        return self.rewritten(rule)


def rewrite(
    outputs: Iterable[Node | None], rule: Callable[[Node, list[Node]], Node | None]
) -> list[Any]:
    """`rule` sees each node and its rewritten operands, and gives its replacement or None."""
    outputs, new = [*outputs], dict[Node | None, Any]({None: None})
    for x in ordered(outputs):
        args = [new[arg] for arg in x.args]
        new[x] = rule(x, args) or x.with_args(args)
    return [new[x] for x in outputs]
