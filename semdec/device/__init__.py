"""Using a CPU or a GPU efficiently: kernel selection, CUDA graphs, packed layouts and asynchronous copies."""
