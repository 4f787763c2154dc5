"""What a model uses that anygemm lacks, found when it loads."""

from collections.abc import Iterator, Mapping

from anygemm.core.errors import UnsupportedModelError
from anygemm.onnx.graph import TYPES, Graph, Node
from anygemm.onnx.operators import OPERATORS

OLDEST_OPSET, NEWEST_OPSET = 11, 29


class Lacks:
    """Gathers them, so that one message names them all."""

    def __init__(self) -> None:
        self._places: dict[str, list[str]] = {}

    def add(self, what: str, where: str = "") -> None:
        places = self._places.setdefault(what, [])
        if where and where not in places[-1:]:
            places.append(where)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def refuse(self, title: str) -> None:
        if not self._places:
            return
        items = [
            what
            + (f" (at {places[0]!r}" if places else "")
            + (f" and {len(places) - 1} more)" if places[1:] else ")" if places else "")
            for what, places in self._places.items()
        ]
        raise UnsupportedModelError(
            f"{title} uses what anygemm cannot run: {'; '.join(items)}. Nothing falls back to the "
            "CPU, so export the model without these, or run it with ONNX Runtime."
        )


def check_node(node: Node, types: Mapping[str, tuple[int, str]], lacks: Lacks) -> bool:
    """Notes what is lacking, and says whether the operator is known at all."""
    operator = OPERATORS.get(node.operator)
    if operator is None:
        lacks.add(f"the operator {node.operator}", node.name)
        return False
    for name, value in node.attributes.items():
        if name not in operator.attributes:
            lacks.add(f"the attribute {name} of {node.operator}", node.name)
        elif (allowed := operator.attributes[name]) is not None and not allowed(value):
            lacks.add(f"{node.operator} with {name}={value}", node.name)
    if operator.inputs and any(node.inputs[operator.inputs :]):
        lacks.add(f"{node.operator} with more than {operator.inputs} inputs", node.name)
    if operator.outputs and any(node.outputs[operator.outputs :]):
        lacks.add(f"{node.operator} with more than {operator.outputs} output", node.name)
    for place, name in enumerate((*node.inputs, *node.outputs)):
        if name and name in types:
            number, spelled = types[name]
            if number not in TYPES:
                lacks.add(f"the type {spelled}", node.name)
            elif not place and TYPES[number].kind.replace("u", "i") not in operator.kinds:
                lacks.add(f"{node.operator} on {spelled}", node.name)
    return True


def steering_inputs(graph: Graph) -> set[str]:
    """The small inputs from which the host can work out shapes, which saves a stop."""
    on_host: set[str] = set()
    for node in reversed(graph.nodes):
        operator = OPERATORS[node.operator]
        on_host.update(name for at, name in enumerate(node.inputs) if at in operator.on_host)
        on_host.discard("")
        if on_host.intersection(node.outputs) and operator.reads_values and operator.folds:
            on_host.update(node.inputs)
    return on_host.intersection(it.name for it in graph.inputs if len(it.shape or ()) <= 1)
