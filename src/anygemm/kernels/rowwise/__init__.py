"""Kernels in which a team of invocations works on one row."""
