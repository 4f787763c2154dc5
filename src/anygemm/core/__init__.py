"""Plain frozen data that every layer shares."""
