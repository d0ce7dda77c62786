"""A kernel for test_layers.py. Triton looks its names up in the module, so it needs one that imports Triton."""

import triton
import triton.language as tl


@triton.jit
def row_products(vector, matrix, output, WIDTH: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, WIDTH)
    tl.store(output + row, tl.sum(tl.load(matrix + row * WIDTH + columns) * tl.load(vector + columns), 0))
