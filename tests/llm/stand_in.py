"""A `Network` without arithmetic, whose next token depends on everything in its slot."""

import time
import zlib
from types import SimpleNamespace

import numpy as np

from anygemm.core.op import F32, TensorSpec
from anygemm.core.ops.sample import Sample, packed
from anygemm.core.views import View
from anygemm.llm import model
from tests.llm.vocabularies import CHATML, byte_level, write_file
from tests.oracle import caps_of


def babble(ids):
    """Pseudo-random capitals, which no merge joins, so they tokenise as they were made."""
    return b"QRVWXYZ"[zlib.crc32(bytes(np.array(ids))) % 7]


def says(prompt_length, script):
    return lambda ids: script[min(max(len(ids) - prompt_length, 0), len(script) - 1)]


class Cache(dict):
    """Each slot's ids. It can go back only to a multiple of `grain`, as recurrent layers may."""

    grain = 1

    def length(self, slot):
        return len(self.get(slot, ()))

    def reusable(self, slot, length):
        return self.length(slot) if length >= self.length(slot) else length - length % self.grain

    def fork(self, source, slot, length):
        self[slot] = self.get(source, [])[: self.reusable(source, length)]
        return len(self[slot])

    def cut(self, slot, length=0):
        return self.fork(slot, slot, length)


class StandIn:
    chunk, logit_rows, tensors, runs_ahead = 64, 32, 1, True

    def __init__(self, file, device, context, progress, precision, kv_cache):
        self.vocabulary = len(file.metadata.get("tokenizer.ggml.tokens", range(256)))
        self.context, self.device = context or 256, SimpleNamespace(id="stand-in", name="No GPU")
        self.caps, self.weight_bytes = caps_of("sim:nvidia"), 1
        self.model = SimpleNamespace(require_logits=lambda: None)
        self.cache, self.runs, self.closed = Cache(), [], False
        self.last = []  # the sequence that grew last
        self.next_token = babble
        self.fail_at = None  # how many more tokens are cached before a Ctrl-C
        self.room = np.inf  # tokens

    def start(self, ids, runs, wanted, draws):
        ids = ids or self._drawn[:, 0].clip(0).astype(int).tolist()
        lengths = {slot: len(it) for slot, it in self.cache.items()}
        lengths |= {run.slot: run.start + run.tokens for run in runs}
        if sum(lengths.values()) > self.room:
            raise MemoryError
        assert len(ids) <= self.chunk and all(it.start == self.cache.length(it.slot) for it in runs)
        self.runs.append([run.tokens for run in runs])
        places = [(run.slot, run.start + at) for run in runs for at in range(run.tokens)]
        logits = np.stack([self._take(id, *it) for id, it in zip(ids, places, strict=True)])
        asked = draws(wanted)
        words, spec = packed(asked), TensorSpec(View.contiguous(logits.shape), F32)
        op = Sample(spec, len(asked), len(words))
        self._drawn = y = op.reference({"logits": logits.astype(float), "draws": words})["y"]
        return lambda: y

    def logits(self, ids):
        return np.stack([self._take(id, 0, place) for place, id in enumerate(ids)])

    def prepare(self, sequences):
        pass

    def close(self):
        self.closed = True

    def logits_after(self, ids):
        logits = np.full(self.vocabulary, -100, np.float32)
        logits[self.next_token(ids)] = 0
        return logits

    def _take(self, id, slot, position):
        assert not self.closed and position <= self.cache.length(slot) and position < self.context
        self.last = self.cache[slot] = [*self.cache.get(slot, [])[:position], id]
        time.sleep(0)  # lets another thread in
        if self.fail_at is not None:
            self.fail_at -= 1
            if not self.fail_at:
                raise KeyboardInterrupt
        return self.logits_after(self.last)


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
