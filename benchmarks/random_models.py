"""Compare tokenisers, the float64 reference and the device with llama.cpp, on small random models.

python -m benchmarks.random_models LLAMA_CPP/bin [--write]

--write saves llama.cpp's results for tests/llm/test_llama_cpp.py.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from anygemm.llm import Model
from anygemm.llm.text.tokenizer import Tokenizer
from anygemm.llm.text.vocabulary import Vocabulary
from benchmarks.llama_tools import LlamaTools
from tests.llm import anchors
from tests.llm.anchors import WINDOW, WINDOWS
from tests.llm.reference import Reference
from tests.llm.vocabularies import MIXED_TEXT, write_file

# With F32 weights, these leave llama.cpp nothing to round to f16.
EXACT = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")


def shuffled_text() -> str:
    """Scraps of the mixed text, and characters at random, for borders that prose lacks."""
    rng, text = random.Random(0), anchors.TEXT
    starts = (rng.randrange(len(text)) for _ in range(5000))
    scraps = [text[start : start + rng.choice([1, 1, 2, 3, 8, 20])] for start in starts]
    scraps += [chr(rng.randrange(9, 0x3000)) for _ in range(2000)]
    rng.shuffle(scraps)
    return "".join(scraps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("llama_cpp", help="the folder of llama.cpp's programs")
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    tools, agree, digests, perplexities = LlamaTools(args.llama_cpp), True, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        path, text = Path(folder, "model.gguf"), anchors.TEXT + shuffled_text()
        for name, metadata in anchors.VOCABULARIES.items():
            digests[name] = anchors.digest(tools.tokenize(write_file(path, metadata), anchors.TEXT))
            ids = tools.tokenize(path, text)
            same = Tokenizer(Vocabulary(metadata)).encode(text) == ids
            agree &= same
            print(f"{name}: {len(ids)} ids, {'the same' if same else 'DIFFERENT'}")
        for number, name in enumerate(anchors.MODELS):
            path = anchors.write_anchor(Path(folder, f"{number}.gguf"), name)
            theirs = tools.perplexity(path, MIXED_TEXT, WINDOW, WINDOWS, *EXACT)
            perplexities[name] = theirs
            with Model(path) as model:
                reference, device = (
                    anchors.perplexity(model, logits, MIXED_TEXT) / theirs - 1
                    for logits in (Reference(path).logits, model.logits)
                )
            agree &= abs(reference) < 1e-5 and abs(device) < 1e-3
            print(f"{name}: perplexity {theirs}, float64 {reference:+.1e}, device {device:+.1e}")
    if args.write:
        made = {"made_by": "benchmarks/random_models.py", "llama.cpp": tools.version()}
        record = made | {"ids": digests, "perplexities": perplexities}
        anchors.RECORD.write_text(json.dumps(record, indent=1) + "\n")
    if not agree:
        raise SystemExit("a result differs from llama.cpp's")


if __name__ == "__main__":
    main()
