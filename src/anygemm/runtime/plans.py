"""The plan that an op runs by: cached, tuned, within its registers, and checked."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any, TypeVar

from anygemm import planner
from anygemm.backends.base import Backend
from anygemm.core.caps import Caps, Traits
from anygemm.core.errors import DeviceError, DeviceLostError, warn_caller
from anygemm.core.op import Op
from anygemm.core.plan import Plan, Planned, Shader
from anygemm.core.statistics import spills
from anygemm.planner.table import Table
from anygemm.runtime import verdicts, verification
from anygemm.runtime.binder import Binder
from anygemm.runtime.table_store import load_tables

_CACHE_ENTRIES = 2048

Key = TypeVar("Key", bound=Hashable)
Cached = TypeVar("Cached")


def remember(cache: dict[Key, Cached], key: Key, value: Cached) -> Cached:
    if len(cache) >= _CACHE_ENTRIES:
        del cache[next(iter(cache))]
    cache[key] = value
    return value


class Plans(Binder):
    def __init__(self, backend: Backend, caps: Caps, tuned: Table) -> None:
        super().__init__(backend, caps)
        self.sound: set[Shader] = set()  # shaders that have passed their check
        self._tuned = tuned  # by this process
        self._table: Table | None = None
        self._told_of_table = False
        self._plans: dict[Any, Plan[Any]] = {}

    @property
    def table(self) -> Table:
        """The tuning tables, read when first needed."""
        with self:
            if self._table is None:
                self._table = load_tables(self.caps).updated(self._tuned)
            return self._table

    def adopt(self, found: Table) -> None:
        """Plan by these results from now on. Recordings keep the plans that they have."""
        with self._lock:
            self._tuned = self._tuned.updated(found)
            self._table = self._table.updated(found) if self._table else None
            self._forget_plans()

    def adopt_traits(self, traits: Traits) -> None:
        with self._lock:
            self.caps = replace(self.caps, traits=traits)
            self._forget_plans()

    def _forget_plans(self) -> None:
        self._plans.clear()

    def plan(self, op: Planned) -> Plan[Planned]:
        with self:
            if not (plan := self._plans.get(op)):
                plan = remember(self._plans, op, planner.plan(op, self.caps, self.table))
                if (why := plan.passed_over.get(self.table.title)) and not self._told_of_table:
                    self._told_of_table = True
                    warn_caller(
                        f"Your tuning table is passed over for a product, since {why}. The file is "
                        "kept, and its other entries serve. `anygemm tune` replaces the entry.",
                        RuntimeWarning,
                    )
            return plan

    @property
    def planned(self) -> list[Op]:
        """The ops whose plans are cached."""
        return list(self._plans)

    def sound_plan(self, op: Planned) -> Plan[Planned]:
        """The best plan that keeps to its registers, and whose kernel passes its check."""
        while not self._is_sound(plan := self._unspilled(self.plan(op))):
            pass
        return plan

    def _unspilled(self, plan: Plan[Planned]) -> Plan[Planned]:
        """A plan that spills gives way to a smaller one, unless it was timed or is the last."""
        traits, op, spilled = self.caps.traits, plan.problem, dict[Any, int]()
        if traits.timed or traits.registers is None or self.caps.kind == "simulated":
            return plan
        with self:
            while plan.chosen not in spilled and (count := self._spills(plan)):
                spilled[plan.chosen] = count
                caps = replace(self.caps, spilled=tuple(spilled.items()))
                plan = self._plans[op] = planner.plan(op, caps, self.table)
        return plan

    def _spills(self, plan: Plan[Any]) -> int:
        """Of the kernel itself, since the passes around it have no smaller form."""
        own = {it.shader for it in plan.dispatches if it.shader.name == plan.kernel}
        try:
            told = [self.backend.statistics(self.compile(it).pipeline) for it in own]
        except DeviceLostError:
            raise
        except DeviceError:  # the check reports a shader that the driver refuses
            return 0
        return max((spills(it) or 0 for it in told), default=0)

    def _is_sound(self, plan: Plan[Any]) -> bool:
        """Try a shader once. If it fails, its kernel is set aside, and so is the plan."""
        shader, title = verification.main_shader(plan), plan.chosen.title()
        has_driver = self.caps.kind != "simulated" and self.caps.executes
        if not shader or not has_driver:
            return True
        with self:
            if title in dict(self.caps.set_aside):
                return False
            if shader in self.sound or not (why := verification.first_use_fault(self, plan)):
                self.sound.add(shader)
                return True
            if verification.is_alone(plan):
                raise DeviceError(
                    f"The kernel {title!r} failed its check on {self.caps.name}, and no other can "
                    f"take its place: {why}. Update the driver, or use another device."
                )
            self.caps = replace(self.caps, set_aside=(*self.caps.set_aside, (title, why)))
            self._forget_plans()
            path = verdicts.remember(self.caps, title, why)
        again = f" To try it again, delete {path}." if path else ""
        warn_caller(
            f"The kernel {title!r} failed its check on {self.caps.name} and is set aside: {why}. "
            f"Another takes its place, if one can; a newer driver may mend it.{again}",
            RuntimeWarning,
        )
        return False
