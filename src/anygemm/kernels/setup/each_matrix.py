"""A shader that finishes one slab's upload, for many matrices of a stack at once."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from anygemm.core.plan import Shader
from anygemm.lang import Builder, Program, enclosed


@dataclass(frozen=True)
class EachMatrix:
    """The grid's z axis counts the matrices."""

    shader: Shader

    @property
    def name(self) -> str:
        return self.shader.name

    def program(self) -> Program:
        with enclosed(_own_matrix):
            program: Program = self.shader.program()
        return program


@contextmanager
def _own_matrix(b: Builder) -> Iterator[None]:
    b.shift(w=b.workgroup[2] * b.param("w_pitch"), raw=b.workgroup[2] * b.param("raw_pitch"))
    yield
