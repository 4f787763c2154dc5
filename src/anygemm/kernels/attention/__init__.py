"""Attention, and the rope and KV cache around it."""
