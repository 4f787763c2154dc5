"""What a file may declare. Each is far above any real model, so passing one means damage."""

# Totals over all of a model's shards, which bound the memory and time that opening takes.
MAX_HEADER_BYTES = 1 << 29  # a large vocabulary takes some tens of MB
MAX_KEYS = 1 << 16  # models have under a hundred, and each further shard has three
MAX_TENSORS = 1 << 20  # the largest have a few thousand
MAX_ITEMS = 1 << 24  # of arrays; vocabularies and merge lists stay under a million each
MAX_INNER_ARRAYS = 1 << 16  # models have none

MAX_NAME_BYTES = (1 << 16) - 1  # the specification's limit for a key; tensor names are shorter
MAX_STRING_BYTES = 1 << 28  # an embedded tokenizer.json reaches some tens of MB
MAX_NESTING = 8  # of arrays
MAX_DIMENSIONS = 8  # ggml has four
MAX_ELEMENTS = 1 << 48  # in one tensor; the largest have about 2**33
MAX_ALIGNMENT = 1 << 30  # the default is 32, and a huge page is 2 MiB
