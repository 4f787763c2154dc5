"""Formulas over single elements, as data, so that a chain of operators is one kernel."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Read:
    """An element of an operand: in a shader, the operand's number."""

    source: Any


@dataclass(frozen=True)
class Number:
    bits: int
    is_float: bool


@dataclass(frozen=True)
class Call:
    function: str  # a key of FUNCTIONS
    arguments: tuple["Term", ...]


Term = Read | Number | Call


def parts(term: Term) -> Iterator[Term]:
    yield term
    for argument in term.arguments if isinstance(term, Call) else ():
        yield from parts(argument)


def sources(*terms: Term) -> list[Any]:
    """What the terms read, each once."""
    reads = (part for term in terms for part in parts(term) if isinstance(part, Read))
    return list(dict.fromkeys(read.source for read in reads))


def with_sources(term: Term, replace: Callable[[Any], Hashable]) -> Term:
    if isinstance(term, Call):
        return Call(term.function, tuple(with_sources(it, replace) for it in term.arguments))
    return Read(replace(term.source)) if isinstance(term, Read) else term
