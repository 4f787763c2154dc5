"""Timing products: warm clocks, cold weights, every pass counted, and the timed output checked."""
