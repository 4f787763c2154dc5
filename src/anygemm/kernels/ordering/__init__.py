"""Kernels that sort, and those that work on sorted rows."""
