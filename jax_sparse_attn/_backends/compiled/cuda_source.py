"""Writes a score program as the C++ struct that `cuda/device/program.cuh` describes."""

from collections.abc import Sequence

import numpy as np

from ..._scores.elementwise import wide
from ..._scores.nodes import INT, KEY, QUERY, ZERO, Node, node, ordered
from .kernel_names import CUDA_FLOATS
from .program_code import SUMS, Code

_TYPES = CUDA_FLOATS | {"bool": "bool"}
_TYPES |= {name: f"{name}_t" for name in ("int32", "uint32", "int64", "uint64")}
_LEAVES = {"query": "at.query", "key": "at.key", "place": "at.place", "direction": "direction"}
_LEAVES |= {name: name for name in ("cotangent", "cotangent_tangent")}
_OF_A_PRODUCT = "const Pair& at, Real product, Real scale"
# Bounds a unit (see `_in_units`), since the softmax multiplies it by log2(e), and divides by it.
_LARGEST_UNIT = 2.0**60
# With more operations for each pair, a program is kIsLong. Two kinds count as several.
_LONGEST_COPIED = 20
_LENGTHS = {"load": 4, "exact_sum": _LONGEST_COPIED}


def program_source(code: Code, is_narrow: bool) -> str:
    """`is_narrow` says that the inputs have 16 bits."""
    nodes = _nodes_of(code)
    logit, keeps, survives, derivative, gradient, tangent = (
        nodes[n] if n >= 0 else None for n in code[:6]
    )
    assert logit is not None
    sums = [x for x in nodes if x.name in SUMS]
    reads = frozenset().union(*(x.depends for x in nodes))
    writer = _Writer(is_narrow)
    in_units, unit = _in_units(logit)
    for_each_pair = filter(_is_by_pair, ordered([logit, derivative, *sums]))
    length = sum(_LENGTHS.get(x.name, 1) for x in for_each_pair)
    constants = {
        "bool kIsCompiled": True,
        "bool kOnlyMeasures": code.only_measures,
        "bool kTakesMaximum": code.takes_maximum,
        "bool kChangesScores": logit.name != "score" or _is_changed(derivative),
        "bool kKeeps": keeps is not None,
        "bool kSurvives": survives is not None,
        "bool kReadsQuery": "query" in reads,
        "bool kReadsKey": "key" in reads,
        "bool kReadsPlace": "place" in reads,
        "bool kIsLong": length > _LONGEST_COPIED,
        "bool kIgnoresValues": code.ignores_values,
        "bool kIsAdditive": not _is_changed(derivative)
        and all(x.args[2].depends <= {"direction"} and "score" not in x.depends for x in sums),
        "int kTables": 1 + max((x.data for x in code.operations if x.reads_table), default=-1),
        "int kSums": len(sums),
    }
    members = [f"static constexpr {name} = {int(value)};" for name, value in constants.items()]
    if by_pair := [x.data for x in nodes if x.name == "by_pair"]:
        members.append(f"static constexpr int kPairTable = {by_pair[0][0]};")
        members.append(f"using PairType = {_TYPES[by_pair[0][1]]};")

    def define(signature: str, *statements: str) -> None:
        template = ", ".join(f"typename {x}" for x in ("Pair", "Real") if x in signature)
        body = "".join(f"  {line}\n" for line in statements)
        members.append(f"template <{template}>\nJSA_DEVICE static {signature} {{\n{body}}}")

    if logit.name != "score":
        define("Real unit(Real scale)", f"return {unit};")
        define(f"Real in_units({_OF_A_PRODUCT})", *writer.body(in_units))
    for name, output in (("keeps", keeps), ("survives", survives)):
        if output is not None:
            define(f"bool {name}(const Pair& at)", *writer.body(output))
    if derivative is not None:
        define(
            f"Real derivative({_OF_A_PRODUCT}, Real direction, Real* terms)",
            *writer.body(derivative, sums if gradient is None else ()),
        )
    if gradient is not None and tangent is not None:
        define(
            f"void second_order({_OF_A_PRODUCT}, Real direction, Real& cotangent, "
            "Real& cotangent_tangent, Real* terms)",
            *writer.statements({"cotangent =": gradient, "cotangent_tangent =": tangent}, sums),
        )
    if sums:
        kinds = "".join(f"n == {n} ? Along::{_along(x, code)} : " for n, x in enumerate(sums))
        members.append(
            f"JSA_DEVICE static constexpr Along along(int n) {{ return {kinds}Along(); }}"
        )
        define(
            "void add(int n, const Pair& at, Real total, Real product = 0, Real scale = 0)",
            *(f"if (n == {n}) {{ {' '.join(writer.addition(x))} }}" for n, x in enumerate(sums)),
        )
    return "struct Program : NoProgram {\n" + "\n".join(members) + "\n};\n"


class _Writer:
    """Writes nodes as C++. Every product that meets a sum is fused, so all kernels round alike."""

    def __init__(self, is_narrow: bool) -> None:
        self._is_narrow, self._names = is_narrow, dict[Node, str]()

    def body(self, result: Node, sums: Sequence[Node] = ()) -> list[str]:
        return self.statements({"return": result}, sums)

    def statements(self, results: dict[str, Node], sums: Sequence[Node]) -> list[str]:
        """`results` has each value by the start of its statement. The sums' terms go first."""
        results = {f"terms[{n}] =": x.args[2] for n, x in enumerate(sums)} | results
        lines = self._definitions([*results.values()])
        return [*lines, *(f"{start} {self._names[x]};" for start, x in results.items())]

    def addition(self, x: Node) -> list[str]:
        lines = self._definitions(x.args[:2])
        row, column = (self._names[arg] for arg in x.args[:2])
        return [*lines, f"at.{x.name}({x.data}, {row}, {column}, total);"]

    def _definitions(self, outputs: Sequence[Node]) -> list[str]:
        lines = []
        for x in ordered(outputs):
            name = self._names.setdefault(x, f"v{len(self._names)}")
            lines.append(f"const {_TYPES[str(x.dtype)]} {name} = {self._expression(x)};")
        return lines

    def _expression(self, x: Node) -> str:
        kind, args = _TYPES[str(x.dtype)], [self._names[arg] for arg in x.args]
        if x.dtype.kind == "f" and x.name in ("add", "sub") and (fused := self._fused(x)):
            return fused
        if x.name == "score" or _is_scaled_score(x):
            return "op::product({}, {})".format(*self._factors(x) or ())
        match x.name:
            case "literal":
                return _literal(x)
            case "load":
                return f"at.template load<{_TYPES[x.data[1]]}>({x.data[0]}, {', '.join(args)})"
            case "by_query" | "by_key":
                return f"at.template {x.name}<{kind}>({x.data[0]})"
            case "by_distance":
                start = self._names[x.args[1].args[1]]
                return f"at.template by_distance<{kind}>({x.data[0]}, {start})"
            case "by_pair":
                return f"at.template by_pair<{_TYPES[x.data[1]]}>({x.data[0]})"
            case "convert":
                return f"op::convert<{kind}>({args[0]})"
            case "bitcast":
                return f"bit_cast<{kind}>({args[0]})"
            case "select":
                return "{} ? {} : {}".format(*args)
            case "tanh" if self._is_narrow and kind == "float":
                return f"approximate_tanh({args[0]})"
        return _LEAVES.get(x.name) or f"op::apply_{x.name}({', '.join(args)})"

    def _fused(self, x: Node) -> str | None:
        signs = ("", "-" * (x.name == "sub"))
        # The score's product comes first: the other term may be the same for several pairs.
        for side in (0, 1) if "score" in x.args[0].depends else (1, 0):
            if factors := self._factors(x.args[side]):
                other = signs[1 - side] + self._names[x.args[1 - side]]
                return f"fma({signs[side]}{factors[0]}, {factors[1]}, {other})"
        return None

    def _factors(self, x: Node) -> tuple[str, str] | None:
        if x.name == "score":
            return "product", "scale"
        if _is_scaled_score(x):
            # Clamped to be finite, since it may multiply a product of 0.
            factor = f"op::product(scale, {_literal(x.args[1])})"
            return "product", f"fmax(fmin({factor}, -kLowest<Real>), kLowest<Real>)"
        return (self._names[x.args[0]], self._names[x.args[1]]) if x.name == "mul" else None


def _nodes_of(code: Code) -> list[Node]:
    nodes: list[Node] = []
    for x in code.operations:
        dtype = INT if x.type == "bool" else wide(np.dtype(x.type))
        data: object = x.data if x.name in SUMS else (x.data, x.type) if x.reads_table else None
        if x.name == "literal":
            data = np.int64(x.data).astype(f"i{dtype.itemsize}").tobytes()
        nodes.append(node(x.name, dtype, tuple(nodes[n] for n in x.args), data))
    return nodes


def _is_by_pair(x: Node) -> bool:
    return x.depends >= {"query", "key"} or bool(x.depends & {"score", "direction", "place"})


def _is_changed(derivative: Node | None) -> bool:
    """Whether it is not the identity. `stop_gradient` changes it without changing the logit."""
    return derivative is not None and derivative.name != "direction"


def _is_scaled_score(x: Node) -> bool:
    return x.name == "mul" and x.args[0].name == "score" and x.args[1].name == "literal"


def _in_units(logit: Node) -> tuple[Node, str]:
    """Splits off the logit's last constant factor, such as a softcap, as the *unit*.

    The softmax folds the unit into its exponent's factor, so it costs nothing.
    """
    # A factor of the score itself joins the scale, as it does wherever else the node appears.
    if logit.name != "mul" or _is_scaled_score(logit):
        return logit, "1"
    for rest, factor in (logit.args, logit.args[::-1]):
        if factor.value is not None and 1 / _LARGEST_UNIT <= factor.value <= _LARGEST_UNIT:
            return rest, _literal(factor)
    return logit, "1"


def _literal(x: Node) -> str:
    bits = f"uint{8 * x.dtype.itemsize}_t{{{int.from_bytes(x.data, 'little'):#x}}}"
    return f"bit_cast<{_TYPES[str(x.dtype)]}>({bits})"


def _is_by_block(index: Node, token: Node) -> bool:
    """Whether aligned runs of 16 tokens have the same index."""
    if index.name != "shift_right_arithmetic":
        return index is ZERO
    return index.args[0] is token and (index.args[1].value or 0) >= 4


def _along(x: Node, code: Code) -> str:
    row, column, _ = x.args
    if _is_by_block(row, QUERY) and _is_by_block(column, KEY) and column is not ZERO:
        return "kBlock"
    depends = (row.depends | column.depends) - {"load"}
    if depends <= {"key"} or depends == {"query"}:
        return "kQuery" if "query" in depends else "kKey"
    # Only `attention_weights` ignores the values, and its columns are the same for all heads.
    if code.ignores_values and "key" not in row.depends and "query" not in column.depends:
        return "kSeparable"
    return "kDiagonal" if row.drift == column.drift == 0 else "kPair"
