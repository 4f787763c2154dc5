"""Graphs of ops: built for one set of shapes, fused, given memory, and recorded once."""
