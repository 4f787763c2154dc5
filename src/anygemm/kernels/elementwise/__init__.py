"""Kernels in which an invocation makes a few elements by itself."""
