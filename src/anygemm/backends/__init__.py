"""Back ends: each runs programs on one kind of device, and knows nothing of matmul."""
