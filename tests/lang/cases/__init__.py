"""Small programs that cover the IR between them, each checked against NumPy."""

from tests.lang.cases import arithmetic, control, cooperative, memory
from tests.lang.cases.runner import Case, Runner

CASES = [*arithmetic.CASES, *memory.CASES, *control.CASES, *cooperative.CASES]

__all__ = ["CASES", "Case", "Runner"]
