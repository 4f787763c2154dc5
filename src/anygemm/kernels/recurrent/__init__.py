"""The gated delta-net: `delta_step` for single tokens, and three passes for chunks."""
