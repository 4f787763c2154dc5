"""Products with stored weights, which are decoded as they are read."""
