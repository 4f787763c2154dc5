"""From a file, which is not trusted, to a `Graph`."""

import os
from dataclasses import replace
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
from anygemm.onnx.graph import TYPES, Graph, ModelMetadata, Node, NodeArg
from anygemm.onnx.limits import MOST_AXES, HostBudget
from anygemm.onnx.operators import OPERATORS
from anygemm.onnx.operators.sources import constant_value
from anygemm.onnx.storage import ExternalData, read_file
from anygemm.onnx.support import NEWEST_OPSET, OLDEST_OPSET, Lacks, check_node

try:
    import onnx

    from anygemm.onnx import conversions
except ImportError as error:
    raise MissingExtraError(
        f"ONNX models need the onnx package, which cannot be imported ({error}). "
        "Run `pip install 'anygemm[onnx]'`."
    ) from error

_FOLDED: dict[str, Any] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Log": np.log,
    "Sin": np.sin,
    "Cos": np.cos,
    "Identity": np.asarray,
    "Cast": np.asarray,
}
"""What the host does at load to constants of a type that the device lacks, such as double."""
_HELD = set(TYPES.values())
_OTHERS = ("DOUBLE", "BFLOAT16", "INT16", "UINT16", "UINT32", "UINT64")
_NUMERIC = TYPES | {
    it: onnx.helper.tensor_dtype_to_np_dtype(it)
    for it in map(onnx.TensorProto.DataType.Value, _OTHERS)
}
_VARIADIC = onnx.defs.OpSchema.FormalParameterOption.Variadic


def load(source: str | os.PathLike[str] | bytes) -> Graph:
    """Raises one error that lists all that the model uses and anygemm lacks."""
    path = None
    if isinstance(source, bytes):
        data, title = source, "The model"
    elif isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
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
    if not model.graph.output or not model.opset_import:
        raise ValueError("it has no outputs or no opset")
    metadata = ModelMetadata(
        *(model.producer_name, model.graph.name, model.domain, model.doc_string),
        *(model.graph.doc_string, model.model_version),
        {it.key: it.value for it in model.metadata_props},
    )
    model = conversions.inlined(model)
    source, reader = model.graph, _Reader(external)
    opset = max(it.version * (it.domain in conversions.STANDARD) for it in model.opset_import)
    if opset > NEWEST_OPSET:
        reader.lacks.add(f"opset {opset} (the newest is {NEWEST_OPSET})")
    _densify(source, external)
    conversions.sort(source)
    unnest(source)
    _drop_unread_extras(source)
    reader.read(source, min(opset or OLDEST_OPSET, NEWEST_OPSET))

    constants = reader.constants
    inputs = [reader.described(it) for it in source.input if it.name not in constants]
    outputs = [reader.described(it) for it in source.output]
    # Before version 4 of the format, every initializer had to be listed as an input.
    defaults = [it for it in source.input if it.name in constants and model.ir_version >= 4]
    overridable = [reader.described(it) for it in defaults if constants[it.name].dtype in _HELD]
    graph = Graph(reader.nodes, constants, inputs, outputs, overridable, metadata)
    reader.lacks.refuse(title)
    _require_order(graph)
    return graph


def _densify(graph: Any, external: ExternalData) -> None:
    budget = HostBudget([])
    for sparse in graph.sparse_initializer:
        values, indices = _array(sparse.values, external), _array(sparse.indices, external)
        budget.spend(abs(prod(sparse.dims)) * values.itemsize)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        flat = np.ravel_multi_index(tuple(indices.T), dense.shape) if indices.ndim == 2 else indices
        dense.flat[flat] = values
        graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))


def _drop_unread_extras(graph: Any) -> None:
    """Old exporters name Dropout's mask and MaxPool's indices, even if nothing reads them."""
    read = {name for it in walk(graph) for name in inputs_of(it)} | {it.name for it in graph.output}
    for node in walk(graph):
        if node.op_type in ("Dropout", "MaxPool") and read.isdisjoint(node.output[1:]):
            del node.output[1:]


class _Reader:
    """Gathers the nodes, each in a form that the operator table knows."""

    def __init__(self, external: ExternalData) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, Array] = {}
        self.lacks, self._external = Lacks(), external
        self._protos: dict[str, Any] = {}  # each value's TypeProto
        self._types: dict[str, tuple[int, str]] = {}  # ONNX's number and name for its elements
        self._literals: dict[str, Array] = {}  # of Constant nodes
        self._budget: HostBudget | None = None

    def read(self, graph: Any, opset: int) -> None:
        self.constants |= {it.name: _array(it, self._external) for it in graph.initializer}
        self._budget = self._budget or HostBudget(self.constants.values())
        for name, proto in conversions.inferred(graph, opset).items():
            if name not in self._types and (found := _element_type(proto)):
                self._protos[name], self._types[name] = proto, found
        for proto in walk(graph):
            self._add(proto, opset)

    def described(self, value: Any) -> NodeArg:
        number, name = self._types.get(value.name, (0, "undefined"))
        if number not in TYPES:
            self.lacks.add(f"the type {name}", value.name)
        declared, found = _shape(value.type), _shape(self._protos.get(value.name, value.type))
        if declared and found and len(declared) == len(found):
            pairs = zip(declared, found, strict=True)
            found = [b if isinstance(b, int) else a or b for a, b in pairs]
        return NodeArg(value.name, f"tensor({name})", found, TYPES.get(number, np.dtype(object)))

    def _add(self, proto: Any, opset: int) -> None:
        name, standard = conversions.name_of(proto), proto.domain in conversions.STANDARD
        operator = proto.op_type if standard else f"{proto.domain}.{proto.op_type}"
        listed = () if branches(proto) else proto.attribute
        attributes = {it.name: _attribute(it, self._external) for it in listed}
        node = Node(operator, name, inputs_of(proto), tuple(proto.output), attributes, opset)
        if self._folded(node):
            return
        if not onnx.defs.has(operator, opset):  # ONNX Runtime's own, in any domain
            if onnx.defs.has(operator) and operator != "LayerNormalization":
                self.lacks.add(f"the operator {operator} in opset {opset}", name)
            elif check_node(node, self._types, self.lacks):
                self.nodes.append(node)
            return
        proto.domain = ""
        if operator not in ("Constant", "If"):  # whose external data onnx would look for
            if conversions.is_outdated(operator, opset):
                return self._upgrade(proto, node)
            if operator not in OPERATORS and conversions.has_function(operator, opset):
                return self._expand(proto, node)
        if check_node(node, self._types, self.lacks):
            if operator not in ("Constant", "If"):
                _check(proto, opset)
            _require_inputs(node)
            self.nodes.append(node)

    def _upgrade(self, proto: Any, node: Node) -> None:
        try:
            graph = conversions.upgraded(proto, node.opset, self._protos)
        except (RuntimeError, onnx.version_converter.ConvertError):
            return self.lacks.add(f"{node.operator} as opset {node.opset} has it", node.name)
        self.read(graph, OLDEST_OPSET)
        last = self.nodes[-1] if self.nodes else node
        if node.operator == last.operator == "Resize":  # the converter always rounds down
            self.nodes[-1] = replace(last, attributes={**last.attributes, "nearest_mode": "simple"})

    def _expand(self, proto: Any, node: Node) -> None:
        """A refusal names the operator, since the file has none of its parts."""
        outer, self.lacks = self.lacks, Lacks()
        _check(proto, node.opset)
        try:
            graph = conversions.expanded(proto, node.opset, self._protos)
        except RuntimeError:
            outer.add(f"the operator {node.operator}", node.name)
        else:
            self.read(graph, node.opset)
            for what in self.lacks:
                outer.add(f"{node.operator} through {what}", node.name)
        self.lacks = outer

    def _folded(self, node: Node) -> bool:
        """Constants of other types are worked out now, in case they end in one of ours."""
        if node.operator == "Constant" and node.attributes.keys() == {"value"}:
            self._literals[node.outputs[0]] = result = constant_value(node)
            if result.dtype in _HELD:
                return False
        else:
            like = node.operator == "CastLike"
            function: Any = np.asarray if like else _FOLDED.get(node.operator)
            names = node.inputs[:1] if like else node.inputs
            found = [self.constants.get(it, self._literals.get(it)) for it in names]
            given = [it for it in found if it is not None and it.dtype != object]
            if not (function and given and len(given) == len(names) == getattr(function, "nin", 1)):
                return False
            number = self._types.get(node.outputs[0], (0, ""))[0]
            if number not in _NUMERIC or (
                number in TYPES and all(it.dtype in _HELD for it in given)
            ):
                return False
            assert self._budget
            self._budget.spend(8 * np.broadcast(*given).size)
            with np.errstate(all="ignore"):
                result = np.asarray(function(*given)).astype(_NUMERIC[number])
        self.constants[node.outputs[0]] = result
        return True


def _check(proto: Any, opset: int) -> None:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset}
    onnx.checker.check_node(proto, context)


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


def _element_type(proto: Any) -> tuple[int, str] | None:
    if number := proto.tensor_type.elem_type:
        return number, onnx.TensorProto.DataType.Name(number).lower()
    kind = proto.WhichOneof("value")
    return None if kind in (None, "tensor_type") else (0, kind.removesuffix("_type"))


def _shape(proto: Any) -> list[int | str | None] | None:
    def size(dim: Any) -> int | str | None:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return None if dim.dim_param.startswith("unk__") else dim.dim_param or None  # made up

    tensor = proto.tensor_type
    return list(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None


def _attribute(attribute: Any, external: ExternalData) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return _array(value, external)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _array(tensor: Any, external: ExternalData) -> Array:
    if min(tensor.dims, default=0) < 0 or len(tensor.dims) > MOST_AXES:
        raise ValueError(f"{tensor.name} has a negative size, or more than {MOST_AXES} axes")
    if tensor.data_type not in _NUMERIC:
        return np.empty(0, object)  # any node that reads it is refused
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return onnx.numpy_helper.to_array(tensor)
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location, dtype = fields.get("location", ""), _NUMERIC[tensor.data_type]
    nbytes = prod(tensor.dims) * dtype.itemsize
    if int(fields.get("length", nbytes)) != nbytes:
        raise ValueError(f"the length of {tensor.name} does not fit its shape")
    data = external.read(tensor.name, location, int(fields.get("offset", 0)), nbytes)
    return np.frombuffer(data, dtype).reshape(tuple(tensor.dims))
