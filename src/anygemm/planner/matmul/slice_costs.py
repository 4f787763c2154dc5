"""Configs of the kernels that tile slices, and their costs on an H200, for Q4_K and Q6_K.

A key is block_m, block_n, tokens, rows and buffers.
"""

from anygemm.planner.matmul.costs import Cost
from anygemm.planner.matmul.fragment_costs import Costs

SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
PACKED_INT8: Costs = {
    (64, 128, 8, 4, 1): Cost(10, 22.8, 80, 2),
    (32, 128, 8, 4, 1): Cost(10, 11.5, 80, 4),
    (16, 128, 4, 4, 1): Cost(10, 6.5, 100, 4),
}
PACKED_F16: Costs = {
    (128, 128, 16, 4, 2): Cost(0, 92, 60, 1),
    (64, 256, 16, 4, 1): Cost(0, 93, 60, 1),
    (128, 128, 16, 2, 1): Cost(0, 102, 60, 1),
    (64, 128, 8, 4, 1): Cost(0, 54, 60, 1),
    (32, 128, 8, 4, 1): Cost(21, 21, 60, 3),
    (16, 128, 4, 4, 1): Cost(9, 14, 100, 3),
}
# For devices with too few registers for any of those.
SMALL = (32, 64, 8, 2, 1), (16, 64, 4, 2, 1), (8, 64, 4, 1, 1)
