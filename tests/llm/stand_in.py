"""A `Network` without arithmetic, whose next token depends on everything in its slot."""

import time
import zlib
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from anygemm.llm import model
from tests.llm.vocabularies import CHATML, byte_level, write_file


def babble(ids):
    """Pseudo-random capitals, which no merge joins, so they tokenise as they were made."""
    return b"QRVWXYZ"[zlib.crc32(bytes(np.array(ids))) % 7]


def says(prompt_length, script):
    return lambda ids: script[max(len(ids) - prompt_length, 0)]


class StandIn:
    def __init__(self, file, device, context, progress, precision):
        self.vocabulary = len(file.metadata.get("tokenizer.ggml.tokens", range(256))) + 3  # padded
        self.context, self.device = context or 256, SimpleNamespace(id="stand-in")
        self.cache, self.runs, self.closed = defaultdict(list), [], False
        self.next_token = babble
        self.fail_at = None  # how many more tokens are cached before a Ctrl-C

    def prompt(self, ids, slot=0, start=0):
        self.runs.append(("prompt", len(ids)))
        return [self._take(id, slot, start + place) for place, id in enumerate(ids)][-1]

    def logits(self, ids):
        return np.stack([self._take(id, 0, place) for place, id in enumerate(ids)])

    def step(self, ids, slots, positions):
        self.runs.append(("step", len(ids)))
        return np.stack([self._take(*each) for each in zip(ids, slots, positions, strict=True)])

    def close(self):
        self.closed = True

    def _take(self, id, slot, position):
        assert not self.closed and position <= len(self.cache[slot]) and position < self.context
        self.cache[slot][position:] = [id]
        time.sleep(0)  # lets another thread in
        if self.fail_at is not None:
            self.fail_at -= 1
            if not self.fail_at:
                raise KeyboardInterrupt
        logits = np.full(self.vocabulary, -100, np.float32)
        logits[-1] = 100
        logits[self.next_token(self.cache[slot])] = 0
        return logits


def write_chat_model(path, vocabulary=None, template=CHATML):
    templates = {"tokenizer.chat_template": template} if template else {}
    return write_file(path, (vocabulary or byte_level()) | templates)


def stand_in(monkeypatch, **attributes) -> list[StandIn]:
    """Makes `Model` use stand-ins, and collects them."""
    made = []

    def make(*arguments):
        made.append(StandIn(*arguments))
        vars(made[-1]).update(attributes)
        return made[-1]

    monkeypatch.setattr(model, "Network", make)
    return made
