"""Using a CPU or a GPU well: the choice of kernels, CUDA graphs, and copies that do not wait."""
