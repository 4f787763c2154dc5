"""Every headline figure, beside its peer and checked. docs/performance.md gives the method."""
