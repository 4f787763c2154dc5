"""Kernels for two operands that are read where they lie, with any strides, in batches."""
