"""From a file, which is not trusted, to a `Graph`. The one place that uses the `onnx` package."""

import os
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from anygemm.core.errors import (
    ArgumentError,
    Error,
    FormatError,
    MissingExtraError,
)
from anygemm.core.op import Array
from anygemm.onnx.branches import branches, inputs_of, unnest, walk
from anygemm.onnx.graph import TYPES, Graph, Node, NodeArg
from anygemm.onnx.limits import MOST_AXES, MOST_NODES
from anygemm.onnx.storage import ExternalData, read_file
from anygemm.onnx.support import NEWEST_OPSET, OLDEST_OPSET, Lacks, check_node

try:
    import onnx
except ImportError as error:
    raise MissingExtraError(
        f"ONNX models need the onnx package, which cannot be imported ({error}). "
        "Run `pip install 'anygemm[onnx]'`."
    ) from error

_STANDARD = ("", "ai.onnx")
_VARIADIC = onnx.defs.OpSchema.FormalParameterOption.Variadic


def load(source: str | os.PathLike[str] | bytes) -> Graph:
    """Raises one error that lists all that the model uses and anygemm lacks."""
    path = None
    if isinstance(source, bytes):
        data, title = source, "The model"
    elif isinstance(source, str | os.PathLike):
        path = Path(source)
        data, title = read_file(path), str(path)
    else:
        raise ArgumentError(
            f"Give a model as a path or as bytes, not as {type(source).__name__}. A ModelProto "
            "gives its bytes by `SerializeToString()`."
        )
    try:
        return _graph(onnx.ModelProto.FromString(data), title, ExternalData(path))
    except (Error, MemoryError):
        raise
    except Exception as error:  # protobuf and onnx raise types of their own, and built-in ones
        reason = " ".join(str(error).split())[:300]
        raise FormatError(
            f"{title} is not a sound ONNX model: {reason}. Download or export it again."
        ) from error


def _graph(model: Any, title: str, external: ExternalData) -> Graph:
    source, lacks = model.graph, Lacks()
    opset = next((it.version for it in model.opset_import if it.domain in _STANDARD), 0)
    if not source.output or not model.opset_import:
        raise ValueError("it has no outputs or no opset")
    if (count := sum(1 for _ in walk(source))) > MOST_NODES:
        raise ValueError(f"it has {count:,} nodes, above the limit of {MOST_NODES:,}")
    unnest(source)
    if opset and opset > NEWEST_OPSET:
        lacks.add(f"opset {opset} (the newest is {NEWEST_OPSET})")
        opset = NEWEST_OPSET
    if source.sparse_initializer:
        lacks.add("sparse initializers")
    constants = {it.name: _array(it, external) for it in source.initializer}
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset or OLDEST_OPSET}

    types, nodes = _types(model), []
    for proto in walk(source):
        name = proto.name or next(iter(proto.output), "")
        operator = proto.op_type if proto.domain in _STANDARD else f"{proto.domain}.{proto.op_type}"
        listed = () if branches(proto) else proto.attribute
        attributes = {it.name: _attribute(it, external) for it in listed}
        node = Node(operator, name, inputs_of(proto), tuple(proto.output), attributes, opset)
        if not check_node(node, types, lacks):
            continue
        nodes.append(node)
        if not onnx.defs.has(operator, opset):  # ONNX Runtime's own, in any domain
            if onnx.defs.has(operator) and operator != "LayerNormalization":
                lacks.add(f"the operator {operator} in opset {opset}", name)
            continue
        if _is_outdated(node):
            lacks.add(f"{node.operator} of opset {opset} (the oldest is {OLDEST_OPSET})", name)
        elif operator not in ("Constant", "If"):  # the checker would look for external data
            proto.domain = ""
            onnx.checker.check_node(proto, context)
        _require_inputs(node)

    inputs = [_described(it, types, lacks) for it in source.input if it.name not in constants]
    outputs = [_described(it, types, lacks) for it in source.output]
    graph = Graph(nodes, constants, inputs, outputs)
    lacks.refuse(title)
    _require_order(graph)
    return graph


def _is_outdated(node: Node) -> bool:
    """An old opset is fine for an operator that has not changed since."""
    if node.opset >= OLDEST_OPSET:
        return False
    return bool(onnx.defs.get_schema(node.operator, OLDEST_OPSET).since_version > node.opset)


def _require_inputs(node: Node) -> None:
    """The checker lets one of a variable number of inputs be left out."""
    formal = onnx.defs.get_schema(node.operator, node.opset).inputs
    if "" in node.inputs and formal and formal[-1].option == _VARIADIC:
        raise ValueError(f"an input of {node.name} has no name")


def _require_order(graph: Graph) -> None:
    known = {"", *graph.constants, *(it.name for it in graph.inputs)}
    for node in graph.nodes:
        if missing := set(node.inputs) - known:
            raise ValueError(f"{node.name} reads {missing.pop()}, which no earlier node writes")
        if repeated := known.intersection(filter(None, node.outputs)):
            raise ValueError(f"{repeated.pop()} is written twice")
        known.update(node.outputs)
    if missing := {it.name for it in graph.outputs} - (known - {""}):
        raise ValueError(f"no node writes the output {missing.pop()}")


def _types(model: Any) -> dict[str, tuple[int, str]]:
    """ONNX's number and name for the type of each value, as far as it can tell them."""
    source, helper = model.graph, onnx.helper
    # Weights stand in as inputs, so that they are not copied.
    weights = [
        helper.make_tensor_value_info(it.name, it.data_type, None) for it in source.initializer
    ]
    outline = helper.make_graph(source.node, "outline", [*source.input, *weights], source.output)
    versions = [it.version for it in model.opset_import if it.domain in _STANDARD]
    opsets = [helper.make_opsetid("", min([*versions, onnx.defs.onnx_opset_version()]))]
    opsets += [
        helper.make_opsetid(it, 1) for it in {node.domain for node in walk(source)} - {*_STANDARD}
    ]
    inferred = onnx.shape_inference.infer_shapes(helper.make_model(outline, opset_imports=opsets))
    types = {}
    graphs = [*(it for node in walk(inferred.graph) for it in branches(node)), inferred.graph]
    for value in (
        it for graph in graphs for it in (*graph.input, *graph.value_info, *graph.output)
    ):
        if number := value.type.tensor_type.elem_type:
            types[value.name] = number, onnx.TensorProto.DataType.Name(number).lower()
        elif (kind := value.type.WhichOneof("value")) not in (None, "tensor_type"):
            types[value.name] = 0, kind.removesuffix("_type")
    return types


def _described(value: Any, types: dict[str, tuple[int, str]], lacks: Lacks) -> NodeArg:
    number, name = types.get(value.name, (0, "undefined"))
    if number not in TYPES:
        lacks.add(f"the type {name}", value.name)
    tensor = value.type.tensor_type
    shape = [
        it.dim_value if it.HasField("dim_value") and it.dim_value >= 0 else it.dim_param or None
        for it in tensor.shape.dim
    ]
    dtype = TYPES.get(number, np.dtype(object))
    return NodeArg(
        value.name, f"tensor({name})", shape if tensor.HasField("shape") else None, dtype
    )


def _attribute(attribute: Any, external: ExternalData) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value, external)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _array(tensor: Any, external: ExternalData) -> Array:
    if min(tensor.dims, default=0) < 0 or len(tensor.dims) > MOST_AXES:
        raise ValueError(f"{tensor.name} has a negative size, or more than {MOST_AXES} axes")
    if tensor.data_type not in TYPES:
        return np.empty(0, object)  # any node that reads it is refused
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return onnx.numpy_helper.to_array(tensor)
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location, dtype = fields.get("location", ""), TYPES[tensor.data_type]
    nbytes = prod(tensor.dims) * dtype.itemsize
    if int(fields.get("length", nbytes)) != nbytes:
        raise ValueError(f"the length of {tensor.name} does not fit its shape")
    data = external.read(tensor.name, location, int(fields.get("offset", 0)), nbytes)
    return np.frombuffer(data, dtype).reshape(tuple(tensor.dims))
