"""Products: with quantised weights, with dense operands, and the parts that both share."""
