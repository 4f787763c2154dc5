"""From a graph and the shapes of its inputs to recordings, of which most models need one."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from anygemm.core.errors import ArgumentError
from anygemm.core.interrupts import safe_point
from anygemm.core.op import F16, F32, I32, I64, Array, DType, Shape, TensorSpec
from anygemm.core.terms import Call, Number, Read, Term
from anygemm.graph.builder import Builder
from anygemm.graph.executable import Executable
from anygemm.graph.fusion import scale_of
from anygemm.graph.memory import Workspace
from anygemm.graph.values import Lazy, Value, fits_i32
from anygemm.graph.waves import latest_waves
from anygemm.onnx.graph import TYPES, Graph, Node, needed
from anygemm.onnx.limits import MOST_READ, MOST_TURNS, HostBudget, check_shape
from anygemm.onnx.operators import FUSED, OPERATORS
from anygemm.onnx.operators.base import RUN_NUMBER
from anygemm.onnx.padding import PaddedTrace, Padding
from anygemm.onnx.stops import Stage, Stop, Traced
from anygemm.runtime.pool import Allocation

_TABLE = OPERATORS | FUSED
_JUMPING = (
    *("Floor", "Ceil", "Round", "Cast", "CastLike"),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)
_FORGIVING = ("Softmax", "LogSoftmax", "Shape", "Size")  # inexact anyway, or blind to values


def trace(
    graph: Graph,
    outputs: Sequence[str],
    feeds: Mapping[str, Shape | Array],
    workspace: Workspace,
    precision: str | None,
    padding: Padding | None = None,
) -> Traced:
    """`feeds` has the values of the inputs that decide shapes, and the shapes of the others."""
    nodes = list(_with_counts(needed(graph.nodes, outputs)))
    tracer = _Tracer(graph, outputs, feeds, workspace, precision, _exact_dividends(nodes), padding)
    return Traced(tracer.stage(nodes, {}, MOST_TURNS))


class _Carried(NamedTuple):
    """A value that an earlier recording left on the device."""

    memory: Allocation
    spec: TensorSpec
    dtype: DType


@dataclass(frozen=True)
class _Tracer:
    graph: Graph
    outputs: Sequence[str]
    feeds: Mapping[str, Shape | Array]
    workspace: Workspace
    precision: str | None
    dividends: set[str]
    padding: Padding | None

    def stage(self, nodes: list[Node], known: Mapping[str, Array | _Carried], turns: int) -> Stage:
        """Records the nodes, up to the first that needs numbers from the device."""
        halved = self.precision == "f16"
        g = Builder(self.workspace, halved, None if halved else self.precision, latest_waves)
        values = dict[str, Value](self.graph.constants)
        g.input(RUN_NUMBER, (), I32)
        for it in self.graph.inputs:
            feed = self.feeds[it.name]
            values[it.name] = g.input(it.name, feed, it.dtype) if isinstance(feed, tuple) else feed
        given, budget = set(values) - set(known), HostBudget(self.graph.constants.values())
        for name, kept in known.items():
            values[name] = _restored(g, kept) if isinstance(kept, _Carried) else kept

        padded = self.padding and PaddedTrace(g, self.padding)
        while node := self._advanced(g, nodes, values, budget, padded):
            turns -= 1
            if turns < 0:
                raise ArgumentError(
                    f"The model passes the limit of {MOST_TURNS:,} branches and stops in a run, at "
                    f"{node.name!r}. Export it with fixed shapes."
                )
            nodes = [it for it in nodes if values.keys().isdisjoint(it.outputs)]
            if names := _to_read(node, values):
                if padded:
                    raise ArgumentError("A model with stops cannot have its past padded.")
                wanted = {name for it in nodes for name in it.inputs}.union(self.outputs) - given
                live = {name: it for name, it in values.items() if name in wanted or name in names}
                return self._stopped(g, node, names, nodes, live, turns)
            if padded:
                padded.note_condition(node.inputs[0], values[node.inputs[0]])
            nodes = needed(_chosen(nodes, node, values), self.outputs)
        executable = g.compile({name: values[name] for name in self.outputs})
        return Stage(executable, _index_bounds(g), None, padded.feeds if padded else None)

    def _advanced(
        self,
        g: Builder,
        nodes: list[Node],
        values: dict[str, Value],
        budget: HostBudget,
        padded: PaddedTrace | None,
    ) -> Node | None:
        """Traces up to an If or a stop, and gives that node. Branches wait to be chosen."""
        readers = Counter(self.outputs)
        readers.update(it for n in nodes if _TABLE[n.operator].reads_values for it in n.inputs)
        undecided = [replace(it, inputs=it.inputs[:1]) if _is_if(it) else it for it in nodes]
        own = partial(_traced, g, budget=budget, outputs=self.outputs)
        for node in needed(undecided, self.outputs):
            if _is_if(node) or _to_read(node, values):
                return node
            safe_point()
            results = padded.traced(node, values, own) if padded else own(node, values)
            for name, value in zip(node.outputs, results, strict=False):
                if isinstance(value, Lazy) and readers[name] > 1:
                    value.producer = None
                    if not _is_free(value.term):
                        g.place(value)
                elif isinstance(value, Lazy) and name in self.dividends:
                    value.producer = None
                if name:
                    values[name] = value
        return None

    def _stopped(
        self,
        g: Builder,
        node: Node,
        names: tuple[str, ...],
        nodes: list[Node],
        live: Mapping[str, Value],
        turns: int,
    ) -> Stage:
        if any(live[name].size > MOST_READ for name in names):
            raise ArgumentError(
                f"The {node.operator} node {node.name!r} takes its shape from more than "
                f"{MOST_READ:,} numbers. Check the feeds against what the model was exported for."
            )
        executable = g.compile({name: it for name, it in live.items() if isinstance(it, Lazy)})
        known = {name: _carried(executable, name, it) for name, it in live.items()}
        types = {name: live[name].dtype for name in names}

        def resume(numbers: Mapping[str, Array]) -> Stage:
            read = {name: numbers[name].astype(dtype) for name, dtype in types.items()}
            return self.stage(nodes, known | read, turns)

        return Stage(executable, _index_bounds(g), Stop(node.name, names, resume))


def _is_if(node: Node) -> bool:
    return node.operator == "If"


def _with_counts(nodes: Sequence[Node]) -> Iterator[Node]:
    """An operator whose size depends on data fills the most room that it could need, and counts.

    Exporters repeat a NonZero for each use of a mask. The repeats share one stop.
    """
    counted: dict[str, tuple[str, ...]] = {}
    for node in nodes:
        axis = _TABLE[node.operator].counts_along
        if axis is None:
            yield node
            continue
        own = tuple(f"{node.outputs[0]}\0{part}" for part in ("padded", "count"))
        between = counted.setdefault(repr((node.operator, node.inputs, node.attributes)), own)
        if between is own:
            yield replace(node, outputs=own)
        yield replace(node, operator="anygemm.First", inputs=between, attributes={"axis": axis})


def _to_read(node: Node, values: Mapping[str, Value]) -> tuple[str, ...]:
    """The inputs that the host needs, and that are on the device."""
    names = [it for at, it in enumerate(node.inputs) if at in _TABLE[node.operator].on_host]
    if node.operator in ("Concat", "Where"):  # of bounds, of which one means "no limit"
        given = [values[it] for it in node.inputs]
        if all(it.size <= MOST_READ for it in given) and any(
            it.dtype == I64 and not isinstance(it, Lazy) and not fits_i32(it) for it in given
        ):
            names = list(node.inputs)
    return tuple(dict.fromkeys(it for it in names if it and isinstance(values[it], Lazy)))


def _chosen(nodes: Sequence[Node], branching: Node, values: Mapping[str, Value]) -> list[Node]:
    """With an If as the results of the branch that it takes."""
    condition = values[branching.inputs[0]]
    if isinstance(condition, Lazy) or condition.size != 1:
        raise ArgumentError(
            f"The If node {branching.name!r} has a condition of shape {list(condition.shape)}, and "
            "needs one truth value. Check the feeds against what the model was exported for."
        )
    at = next(at for at, it in enumerate(nodes) if it.outputs == branching.outputs)
    results = nodes[at].inputs[1 if condition.item() else 1 + len(branching.outputs) :]
    copies = (
        replace(branching, operator="Identity", inputs=(result,), outputs=(name,))
        for name, result in zip(branching.outputs, results, strict=False)
    )
    return [*nodes[:at], *copies, *nodes[at + 1 :]]


def _carried(executable: Executable, name: str, value: Value) -> Array | _Carried:
    if not isinstance(value, Lazy):
        return value
    if not value.size:
        return np.empty(value.shape, value.dtype)
    return _Carried(*executable.output(name), value.dtype)


def _restored(g: Builder, kept: _Carried) -> Lazy:
    value = g.state(kept.memory, kept.spec)
    g.place(value).storage.is_wide = kept.spec.dtype == F32  # it may be a mask
    return replace(value, dtype=kept.dtype)


def _index_bounds(g: Builder) -> dict[str, int]:
    inputs = {it.storage: name for name, it in g.inputs.items()}
    return {inputs[it]: entries for it, entries in g.index_bounds.items() if it in inputs}


def _is_free(term: Term) -> bool:
    """Whether each reader may as well compute it again."""
    if isinstance(term, Call) and term.function == "multiply":
        return isinstance(term.arguments[0], Read) and bool(scale_of(term.arguments[1]))
    return isinstance(term, Read | Number)


def _traced(
    g: Builder, node: Node, values: Mapping[str, Value], budget: HostBudget, outputs: Sequence[str]
) -> Sequence[Value]:
    g.label = node.name
    operator = _TABLE[node.operator]
    given = [values[name] if name else None for name in node.inputs[: operator.inputs]]
    try:
        with np.errstate(all="ignore"):
            result = operator.trace(g, node, *given)
        results = [
            it if isinstance(it, Lazy) else np.asarray(it)
            for it in (result if isinstance(result, list) else [result])
        ]
        for name, value in zip(node.outputs, results, strict=False):
            check_shape(value.shape, value.size)
            if not isinstance(value, Lazy):
                budget.count(value)
                budget.spend(value.nbytes if name in outputs else 0)  # a run returns a full copy
    except (ValueError, IndexError, TypeError, KeyError, ArithmeticError) as error:
        shapes = ", ".join(str(list(value.shape)) for value in given if value is not None)
        raise ArgumentError(
            f"The {node.operator} node {node.name!r} cannot run on shapes {shapes}: "
            f"{str(error).rstrip('. ')}. Check the feeds against what the model was exported for."
        ) from error
    if any(node.outputs[len(results) :]):
        raise ArgumentError(f"The node {node.name!r} names more outputs than it has. Export again.")
    return results


def _exact_dividends(nodes: Sequence[Node]) -> set[str]:
    """The values whose Div must stay a division, since a rounding or a comparison follows.

    As an alpha it would multiply, and 41 × (1 / 41) falls short of 1.
    """
    exact: set[str] = set()
    for node in reversed(nodes):
        jumps = node.operator in _JUMPING and TYPES.get(node.get("to"), I32) not in (F32, F16)
        if jumps or (node.operator not in _FORGIVING and exact.intersection(node.outputs)):
            exact.update(filter(None, node.inputs))
    return {it.inputs[0] for it in nodes if it.operator == "Div" and it.outputs[0] in exact}
