//! SIMD kernels, chosen at run time.
