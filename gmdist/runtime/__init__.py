"""What the machine offers: devices, threads, memory, Numba, and SIMD lanes."""
