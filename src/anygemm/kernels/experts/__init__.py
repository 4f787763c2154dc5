"""Mixtures of experts: routing, grouping, and the indirection around a product kernel."""
