"""Compare real models' token ids and perplexity with llama.cpp's, and print a short chat.

python -m benchmarks.real_model LLAMA_CPP/bin FILE.gguf...

The text is the part of Python's language reference that comes with the interpreter, unless --text
names another. An embedding model's vectors for the text's first paragraphs are compared instead.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import anygemm as ag
from anygemm.llm import Model
from benchmarks.llama_tools import LlamaTools
from tests.llm import anchors

QUESTIONS = ("What is the capital of France?", "Name a famous tower in that city.")


def chat(model: Model) -> None:
    messages = []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question})
        answer = "".join(model.generate(messages, temperature=0, max_tokens=24))
        messages.append({"role": "assistant", "content": answer})
        print(f"  {question} {answer!r}", flush=True)


def embeddings_agree(tools: LlamaTools, path: Path, text: str) -> bool:
    lines = [" ".join(it.split()[:150]) for it in text.split("\n\n")[:8] if it.strip()]
    with Model(path) as model:
        cosine = (model.embed(lines) * np.array(tools.embeddings(path, lines))).sum(1).min()
        print(f"{path.name} on {model.device.name}")
    print(f"  {len(lines)} texts, least cosine {cosine:.6f}")
    return cosine >= 0.9999


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("llama_cpp", help="the folder of llama.cpp's programs")
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--window", type=int, default=256)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--precision")
    args = parser.parse_args()
    text = args.text.read_text("utf-8") if args.text else topics["execmodel"] + topics["types"]
    tools, agree = LlamaTools(args.llama_cpp), True
    print(f"llama.cpp {tools.version()}; {args.windows} windows of {args.window} tokens")
    for path in args.files:
        with ag.open_gguf(path) as file:
            embeds = any(key.endswith(".pooling_type") for key in file.metadata)
        if embeds:
            agree &= embeddings_agree(tools, path, text)
            continue
        theirs = tools.perplexity(path, text, args.window, args.windows)
        ids = tools.tokenize(path, anchors.TEXT + text)
        with Model(path, context=max(args.window, 256), precision=args.precision) as model:
            same = model.tokenize(anchors.TEXT + text) == ids
            print(f"{path.name} on {model.device.name}")
            print(f"  {len(ids)} ids, {'the same' if same else 'DIFFERENT'}", flush=True)
            ours = anchors.perplexity(model, model.logits, text, args.window, args.windows)
            print(f"  perplexity {ours:.4f}, llama.cpp's {theirs:.4f}: {ours / theirs - 1:+.2%}")
            agree &= same and abs(ours / theirs - 1) <= 0.01
            if model.chat_template:
                chat(model)
    if not agree:
        raise SystemExit("ids, a perplexity by over 1% or an embedding differ from llama.cpp's")


if __name__ == "__main__":
    main()
