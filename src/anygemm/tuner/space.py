"""The choices that a search may visit for one problem, whatever fields a config has."""

from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from itertools import islice, zip_longest
from typing import Any, TypeVar

from anygemm.core.caps import Caps
from anygemm.core.op import Op
from anygemm.kernels.base import Config
from anygemm.planner.choose import choice_refusal, kernel_refusal
from anygemm.planner.families import family_of
from anygemm.planner.family import Choice
from anygemm.planner.table import Entry, bucket_of
from anygemm.tuner.priors import Prior, Priors

_MOST_ACCUMULATORS = 192  # in one invocation; more would spill anywhere, and take long to compile
_MOST_RULE_STARTS = 6  # for each kernel
_MOST_REREADING = 16  # times the default's passes over the weight

Item = TypeVar("Item")


def in_turn(lists: Sequence[Sequence[Item]]) -> list[Item]:
    """Every list's first, then every second, and so on."""
    return [item for column in zip_longest(*lists) for item in column if item is not None]


class Space:
    """Every choice that it gives can run, and is not denied."""

    def __init__(self, problem: Op, caps: Caps, priors: Priors, default: Choice) -> None:
        self._problem, self._caps, self._priors, self._default = problem, caps, priors, default
        own, self._bucket = family_of(problem), bucket_of(problem)
        self._by_rule: dict[str, list[Choice]] = {}
        for name in own.ranking(problem, caps):
            if not kernel_refusal(name, problem, caps):
                distinct: dict[Config, Choice] = {}
                for choice in own.candidates(name, problem, caps):
                    if choice.kernel not in distinct and not choice_refusal(choice, problem, caps):
                        distinct[choice.kernel] = choice
                self._by_rule[name] = list(islice(distinct.values(), _MOST_RULE_STARTS))

    def allows(self, choice: Choice) -> bool:
        kernel = choice.kernel
        return (
            not choice_refusal(choice, self._problem, self._caps)
            and kernel.accumulators <= _MOST_ACCUMULATORS
            and self._passes(kernel) <= _MOST_REREADING * self._passes(self._default.kernel)
            and not any(self._holds(prior, kernel) for prior in self._priors.denied)
        )

    def starts(self) -> list[Choice]:
        """Each kernel's first choice by the rules, then its priors, then its other choices."""
        lists = []
        for choices in filter(None, self._by_rule.values()):
            own = [choices[0], *self._from_priors(choices[0]), *choices[1:]]
            lists.append([choice for choice in own if self.allows(choice)])
        return in_turn(lists)

    def neighbours(self, choice: Choice) -> list[Choice]:
        """Choices that differ in one field, or in fields that go together; the nearest first."""
        kernel, names = choice.kernel, [it.name for it in fields(choice.kernel)]
        values = self._priors.values_of(kernel.title(), "splits")
        splits = [Choice(kernel, count) for count in _nearest(values, choice.splits)]
        groups = [[name] for name in names]
        groups[2:2] = [list(group) for group in self._priors.together if set(group) <= set(names)]
        moves = [self._along(kernel, group) for group in groups]
        found = [[it for it in splits if self.allows(it)]]
        for other in in_turn(moves):
            found.append([it for it in self._resplit(other, choice) if self.allows(it)])
        return [it for group in found for it in group]

    def _along(self, kernel: Config, group: Sequence[str]) -> list[Config]:
        """The group's first field takes nearby values, and the others keep their ratio to it."""
        name, now = group[0], getattr(kernel, group[0])
        if name == "tile":
            tiles = self._caps.at(kernel.pinned_lanes).tiles
            others = [_changed(kernel, tile=tile) for tile in tiles if tile != now]
            return [other for other in others if self.allows(Choice(other))]
        valid: dict[int, Config] = {}
        for value in self._priors.values_of(kernel.title(), name):
            scaled = {other: divmod(getattr(kernel, other) * value, now) for other in group[1:]}
            if any(rest for _, rest in scaled.values()):
                continue
            moved = _changed(kernel, **{name: value}, **{it: scaled[it][0] for it in scaled})
            # Of blocks that cut M into as many parts, the smallest wastes least.
            if name == "block_m" and self._passes(moved) in map(self._passes, valid.values()):
                continue
            if self.allows(Choice(moved)):
                valid[value] = moved
        return [valid[value] for value in _nearest(list(valid), now)]

    def _resplit(self, kernel: Config, before: Choice) -> list[Choice]:
        """With the splits that keep the number of workgroups, and with the splits it had."""
        had = self._workgroups(before.kernel) * before.splits
        most = max(self._priors.values_of(kernel.title(), "splits"))
        kept = min(max(had // self._workgroups(kernel), 1), most)
        return [Choice(kernel, count) for count in dict.fromkeys((kept, before.splits))]

    def _from_priors(self, base: Choice) -> Iterator[Choice]:
        for prior in self._priors.starts:
            if prior.kernel == base.kernel.title() and self._bucket.m > prior.above_m:
                entry = Entry(base.kernel.name, {**base.kernel.describe(), **prior.config})
                start = entry.choice(self._problem, self._caps)
                if isinstance(start, Choice):
                    kernel = (
                        start.kernel if "block_m" in prior.config else self._tight(start.kernel)
                    )
                    yield self._resplit(kernel, base)[0]

    def _tight(self, kernel: Config) -> Config:
        """With the smallest block that cuts M into as many parts."""
        for tokens in self._priors.values_of(kernel.title(), "block_m"):
            other = _changed(kernel, block_m=tokens)
            if self._passes(other) == self._passes(kernel) and self.allows(Choice(other)):
                return other
        return kernel

    def _holds(self, prior: Prior, kernel: Config) -> bool:
        return (
            prior.kernel == kernel.title()
            and self._bucket.m > prior.above_m
            and (prior.beside is None or bool(self._by_rule.get(prior.beside)))
            and prior.config.items() <= kernel.describe().items()
        )

    def _passes(self, kernel: Config) -> int:
        return _blocks(kernel, "block_m", self._bucket.m)

    def _workgroups(self, kernel: Config) -> int:
        return self._passes(kernel) * _blocks(kernel, "block_n", self._bucket.n)


def _blocks(kernel: Config, field: str, size: int) -> int:
    """A config without that field does not cut the size."""
    block: int | None = getattr(kernel, field, None)
    return -(-size // block) if block and size else 1


def _changed(kernel: Config, **values: Any) -> Config:
    return replace(kernel, **values)


def _nearest(values: Sequence[int], now: int) -> list[int]:
    """The next value either way, then half and double, then the next but one."""
    below, above = [it for it in values if it < now][::-1], [it for it in values if it > now]
    leaps = [it for it in values if it != now and (2 * it == now or it == 2 * now)]
    return list(dict.fromkeys([*below[:1], *above[:1], *leaps, *below[1:2], *above[1:2]]))
