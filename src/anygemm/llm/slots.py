"""Remembers which tokens each slot of the KV cache holds, and runs only those that it lacks.

A caller always gives a whole sequence, so nothing that happened between two of its calls can change
the result. A slot's record is cut before the device writes, and grows only afterwards: after an
error or Ctrl-C it claims no more than is there.
"""

import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anygemm.core.errors import ArgumentError
from anygemm.llm.network import Network

Logits = NDArray[np.float32]


class Slots:
    def __init__(self, network: Network) -> None:
        self._network: Network | None = network
        self._held: dict[int, list[int]] = defaultdict(list)
        self._lock = threading.RLock()  # a signal handler may close the model

    def next_logits(self, sequences: Mapping[int, list[int]]) -> dict[int, Logits]:
        """The logits that follow each sequence, by slot."""
        with self._lock:
            network = self.network()
            logits, stepping = {}, {}
            for slot, ids in sequences.items():
                held = self._held[slot]
                # The last token always runs, since logits are not kept.
                del held[min(_common_prefix(held, ids), len(ids) - 1) :]
                if len(held) == len(ids) - 1:
                    stepping[slot] = ids[-1]
                else:
                    logits[slot] = network.prompt(ids[len(held) :], slot, len(held))
                    held += ids[len(held) :]
            if stepping:
                positions = [len(self._held[slot]) for slot in stepping]
                rows = network.step(list(stepping.values()), list(stepping), positions)
                for (slot, id), row in zip(stepping.items(), rows, strict=True):
                    self._held[slot].append(id)
                    logits[slot] = row
            return logits

    def all_logits(self, ids: Any) -> Logits:
        with self._lock:
            network = self.network()
            self._held[0] = []
            return network.logits(ids)

    def network(self) -> Network:
        if self._network is None:
            raise ArgumentError(
                "The model is closed. Use it, and read its answers, inside the `with` block."
            )
        return self._network

    def close(self) -> None:
        with self._lock:
            network, self._network = self._network, None
            if network is not None:
                network.close()


def _common_prefix(held: list[int], ids: list[int]) -> int:
    if ids[: len(held)] == held:  # every step of an answer, so without a loop in Python
        return len(held)
    pairs = enumerate(zip(held, ids, strict=False))
    return next((place for place, (a, b) in pairs if a != b), len(ids))
