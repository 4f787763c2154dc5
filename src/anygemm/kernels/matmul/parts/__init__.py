"""Pieces that several kernels share: reading operands, matrix fragments, writing results."""
