"""What a file may declare. Each is far above any real model, so passing one means damage."""

MAX_KEYS = 1 << 16  # models have under a hundred
MAX_TENSORS = 1 << 20  # the largest have a few thousand
MAX_NAME_BYTES = (1 << 16) - 1  # the specification's limit for a key; tensor names are shorter
MAX_STRING_BYTES = 1 << 28  # an embedded tokenizer.json reaches some tens of MB
MAX_ARRAY_LENGTH = 1 << 24  # vocabularies and merge lists stay under a million
MAX_NESTING = 8  # of arrays; models do not nest them at all
MAX_DIMENSIONS = 8  # ggml has four
MAX_ELEMENTS = 1 << 48  # in one tensor; the largest have about 2**33
MAX_ALIGNMENT = 1 << 30  # the default is 32, and a huge page is 2 MiB
