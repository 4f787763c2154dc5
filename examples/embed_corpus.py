"""Embed each line of a UTF-8 file with a BERT-style ONNX model, on the workers of a Dask cluster.

    pip install 'anygemm[onnx]' distributed 'tokenizers>=1'
    python examples/embed_corpus.py model.onnx tokenizer.json corpus.txt out.npy [SCHEDULER]

The session travels as a recipe, and each worker opens it on its own device, so all must see the
model at the same path. If a worker dies, Dask gives its batches to another.
"""

import argparse
import json
import sys
from pathlib import Path

import dask
import numpy as np
from distributed import Client
from tokenizers import Tokenizer

from anygemm.onnx import InferenceSession

BATCH, MOST_TOKENS = 32, 128


def embed(session, texts):
    """The mean of each text's tokens, scaled to length 1. A text is a list of ids."""
    length = -(-max(map(len, texts)) // 32) * 32  # few shapes, so few recordings
    ids = np.array([[*text, *[0] * (length - len(text))] for text in texts])
    mask = np.array([np.arange(length) < len(text) for text in texts], np.int64)
    known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    hidden = session.run(None, {it.name: known[it.name] for it in session.get_inputs()})[0]
    total = (hidden * mask[..., None].astype(hidden.dtype)).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def tokenized(corpus, tokenizer_file):
    settings = json.loads(Path(tokenizer_file).read_bytes()) | {"padding": None}
    tokenizer = Tokenizer.from_str(json.dumps(settings)).compile()
    try:
        text = Path(corpus).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        sys.exit(f"{corpus} is not UTF-8, at byte {error.start}. Convert it, as iconv does.")
    lines = text.removesuffix("\n").split("\n")
    return [list(tokenizer.encode(line).ids)[:MOST_TOKENS] for line in lines]


def main(client, model, tokenizer_file, corpus, out):
    texts = tokenized(corpus, tokenizer_file)
    # As a task of its own, it reaches each worker once, and not with every batch.
    session = dask.delayed(InferenceSession(model))
    batches = [texts[at : at + BATCH] for at in range(0, len(texts), BATCH)]
    futures = client.compute([dask.delayed(embed)(session, batch) for batch in batches])
    np.save(out, np.concatenate(client.gather(futures)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in "model", "tokenizer", "corpus", "out":
        parser.add_argument(name)
    parser.add_argument("scheduler", nargs="?", help="its address; by default, one local worker")
    args = parser.parse_args()
    with Client(args.scheduler) if args.scheduler else Client(n_workers=1) as cluster:
        main(cluster, args.model, args.tokenizer, args.corpus, args.out)
