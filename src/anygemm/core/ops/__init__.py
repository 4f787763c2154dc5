"""The ops: what each computes, described without its data."""
