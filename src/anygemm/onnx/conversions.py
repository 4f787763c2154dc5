"""Bringing a ModelProto to the forms that the operator table knows, with onnx's own tools."""

from collections.abc import Iterable, Iterator, Mapping
from heapq import heapify, heappop, heappush
from typing import Any

import onnx
import onnx.inliner

from anygemm.onnx.branches import branches, unnest, walk
from anygemm.onnx.limits import MOST_NODES
from anygemm.onnx.support import OLDEST_OPSET

STANDARD = ("", "ai.onnx")
_MOST_SHAPING = 64  # elements of a constant that shape inference is shown


def inlined(model: Any) -> Any:
    """Without functions of its own. Calls multiply, so the nodes are counted first."""
    bodies = {(it.domain, it.name, it.overload): it for it in model.functions}
    counts: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[Any]) -> int:
        total = 0
        for node in nodes:
            key = node.domain, node.op_type, node.overload
            if key in bodies and key not in counts:
                counts[key] = MOST_NODES + 1  # for a function that calls itself
                counts[key] = count(bodies[key].node)
            total += max(counts.get(key, 1), 1) + sum(count(it.g.node) for it in node.attribute)
        return total

    if (total := count(model.graph.node)) > MOST_NODES:
        raise ValueError(f"it has {total:,} nodes, above the limit of {MOST_NODES:,}")
    if not bodies:
        return model
    imported = {it.domain for it in model.opset_import}
    for opset in (it for body in bodies.values() for it in body.opset_import):
        if opset.domain not in imported:
            imported.add(opset.domain)
            model.opset_import.append(opset)
    return onnx.inliner.inline_local_functions(model, convert_version=True)


def sort(graph: Any) -> None:
    """Puts each node after those that it reads, and otherwise keeps their order."""
    nodes = list(graph.node)
    writers = {name: at for at, node in enumerate(nodes) for name in node.output if name}
    awaited = [{writers[it] for it in _reads(node) if it in writers} for node in nodes]
    for branch in (it for node in nodes for it in branches(node)):
        sort(branch)
    if all(earlier < at for at, some in enumerate(awaited) for earlier in some):
        return
    readers: list[list[int]] = [[] for _ in nodes]
    for at, some in enumerate(awaited):
        for earlier in some:
            readers[earlier].append(at)
    ready, order = [at for at, some in enumerate(awaited) if not some], []
    heapify(ready)
    while ready:
        order.append(at := heappop(ready))
        for reader in readers[at]:
            awaited[reader].remove(at)
            if not awaited[reader]:
                heappush(ready, reader)
    if stuck := next((node for node, some in zip(nodes, awaited, strict=True) if some), None):
        raise ValueError(f"{name_of(stuck)} waits for a cycle of nodes")
    ordered = onnx.GraphProto(node=[nodes[at] for at in order])
    del graph.node[:]
    graph.node.extend(ordered.node)


def _reads(node: Any) -> Iterator[str]:
    yield from node.input
    for branch in branches(node):
        own = {it.name for it in branch.initializer} | {n for it in branch.node for n in it.output}
        read = [it.name for it in branch.output] + [n for it in branch.node for n in _reads(it)]
        yield from (it for it in read if it not in own)


def name_of(node: Any) -> str:
    return str(node.name or next(iter(node.output), ""))


def inferred(graph: Any, opset: int) -> dict[str, Any]:
    """The TypeProto of each value, as far as onnx can tell it."""
    helper, shown = onnx.helper, []
    # Weights stand in as inputs, so that they are not copied.
    inputs = {it.name: it for it in graph.input}
    for it in graph.initializer:
        small = len(it.dims) <= 1 and sum(it.dims) <= _MOST_SHAPING
        if it.name in inputs and inputs[it.name].type.tensor_type.elem_type:
            continue
        if small and it.data_location != onnx.TensorProto.EXTERNAL:
            shown.append(it)
        else:
            inputs[it.name] = helper.make_tensor_value_info(it.name, it.data_type, it.dims)
    outline = helper.make_graph(
        graph.node, "outline", list(inputs.values()), graph.output, shown, None, graph.value_info
    )
    opsets = [helper.make_opsetid("", min(opset, onnx.defs.onnx_opset_version()))]
    opsets += [helper.make_opsetid(it, 1) for it in {n.domain for n in walk(graph)} - {*STANDARD}]
    whole = onnx.shape_inference.infer_shapes(helper.make_model(outline, opset_imports=opsets))
    graphs = [*(it for node in walk(whole.graph) for it in branches(node)), whole.graph]
    types = {it.name: helper.make_tensor_type_proto(it.data_type, it.dims) for it in shown}
    return types | {
        it.name: it.type for one in graphs for it in (*one.value_info, *one.input, *one.output)
    }


def is_outdated(operator: str, opset: int) -> bool:
    """An old opset is fine for an operator that has not changed since."""
    return opset < OLDEST_OPSET and bool(
        onnx.defs.get_schema(operator, OLDEST_OPSET).since_version > opset
    )


def upgraded(node: Any, opset: int, types: Mapping[str, Any]) -> Any:
    """A graph that does at the oldest opset of ours what the node does at its own.

    Nodes go one by one, since the converter stops at any operator that it does not know.
    """
    model = onnx.version_converter.convert_version(_alone(node, opset, types), OLDEST_OPSET)
    return _beside(node, model.graph)


def has_function(operator: str, opset: int) -> bool:
    schema: Any = onnx.defs.get_schema(operator, opset)
    versions = (*schema.function_opset_versions, *schema.context_dependent_function_opset_versions)
    return any(it <= opset for it in versions)


def expanded(node: Any, opset: int, types: Mapping[str, Any]) -> Any:
    """A graph of the simpler operators by which the standard defines this one."""
    model = onnx.inliner.inline_selected_functions(
        _alone(node, opset, types), [("", node.op_type)], inline_schema_functions=True
    )
    if any(it.op_type == node.op_type for it in model.graph.node):
        raise RuntimeError("the types of its inputs are not known")
    return _beside(node, model.graph)


def _alone(node: Any, opset: int, types: Mapping[str, Any]) -> Any:
    inputs, outputs = (
        [onnx.ValueInfoProto(name=it, type=types.get(it)) for it in dict.fromkeys(names) if it]
        for names in (node.input, node.output)
    )
    graph = onnx.helper.make_graph([node], "alone", inputs, outputs)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])


def _beside(node: Any, graph: Any) -> Any:
    """Its new values get names that no other node's have, and its nodes that node's name."""
    kept, first = {"", *node.input, *node.output}, next(filter(None, node.output))

    def renamed(name: str) -> str:
        return name if name in kept else f"{first} ({name})"

    unnest(graph)
    del graph.value_info[:]
    for tensor in graph.initializer:
        tensor.name = renamed(tensor.name)
    for part in walk(graph):
        for branch in branches(part):
            del branch.value_info[:]
            for output in branch.output:
                output.name = renamed(output.name)
        part.name = name_of(node)
        for names in (part.input, part.output):
            names[:] = list(map(renamed, names))
    return graph
