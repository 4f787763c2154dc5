"""Continue several prompts at once with a GGUF language model. Needs `anygemm[llm]`.

python examples/complete_prompts.py MODEL.gguf "Once upon a time" "def fib(n):"
"""

import argparse

from anygemm.llm import Model

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model")
parser.add_argument("prompts", nargs="+")
args = parser.parse_args()
with Model(args.model) as model:
    endings = model.generate_batch(args.prompts, max_tokens=24, temperature=0)
for prompt, ending in zip(args.prompts, endings, strict=True):
    print(prompt + ending)
