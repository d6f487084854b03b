"""What kernels run on: blocks, threads, budgets, BLAS and accurate sums."""
