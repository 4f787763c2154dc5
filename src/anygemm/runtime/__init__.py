"""All mutable state: devices, their memory and caches, tensors, weights and recordings."""
