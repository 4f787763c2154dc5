"""Lays the branches of each If among the other nodes, so that no later stage meets a subgraph.

An If then reads its condition, the results of one branch, and those of the other.
"""

from collections import ChainMap
from collections.abc import Iterator
from itertools import count
from typing import Any


def branches(node: Any) -> list[Any]:
    """The subgraphs of a NodeProto: for a true condition, and for a false one."""
    if node.op_type != "If" or node.domain not in ("", "ai.onnx"):
        return []
    named = {it.name: it.g for it in node.attribute}
    found = [named.get(name) for name in ("then_branch", "else_branch")]
    if len(node.input) != 1 or any(not it or len(it.output) != len(node.output) for it in found):
        raise ValueError("an If lacks its condition, or a branch that gives all its outputs")
    return found


def unnest(main: Any) -> None:
    """Gives the values in branches names of their own, and moves initializers to the GraphProto."""
    numbers = count()

    def rename(graph: Any, outer: ChainMap[str, str]) -> None:
        own = [it.name for it in graph.initializer] + [n for it in graph.node for n in it.output]
        number = next(numbers)
        names = outer.new_child({it: f"{it} (branch {number})" for it in own if it})
        for value in (*graph.initializer, *graph.value_info, *graph.output):
            value.name = names.get(value.name, value.name)
        main.initializer.extend(graph.initializer)
        del graph.initializer[:]
        for node in graph.node:
            for listed in (node.input, node.output):
                listed[:] = [names.get(it, it) for it in listed]
            for branch in branches(node):
                rename(branch, names)

    for node in main.node:
        for branch in branches(node):
            rename(branch, ChainMap())


def walk(graph: Any) -> Iterator[Any]:
    """Every NodeProto; an If comes after those of its branches."""
    for node in graph.node:
        for branch in branches(node):
            yield from walk(branch)
        yield node


def inputs_of(node: Any) -> tuple[str, ...]:
    return (*node.input, *(it.name for branch in branches(node) for it in branch.output))
