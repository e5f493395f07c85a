// Stands for a model's kernel: its blocks fill every multiprocessor, and each runs for a while.
extern "C" __global__ void __launch_bounds__(1024) busy(float *never_written, unsigned cycles) {
    float value = threadIdx.x;
    for (long long end = clock64() + cycles; clock64() < end;)
        for (int i = 0; i < 64; i++) value = fmaf(value, 0.5f, 1.0f);
    if (value < 0) *never_written = value;
}
