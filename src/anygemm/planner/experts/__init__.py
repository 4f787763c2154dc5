"""Planning a mixture of experts."""
