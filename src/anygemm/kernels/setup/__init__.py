"""Kernels that run when a device opens or a weight is uploaded."""
