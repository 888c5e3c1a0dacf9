"""The CPU backend: SIMD kernels in C++, replayed in one native call for each pass."""
