// What all kernels are written in. `.ci/ptx` puts it before each, and so does the stand-in driver,
// which has its own form of the macros.
//
// A team is a block of CUDA threads. Its threads differ only inside `EACH_THREAD`, which has a
// barrier at both ends, so a plain loop over the threads does the same. What must outlive such a
// step is kept in `SHARED` memory.

#define TEAM_THREADS 128

#ifdef __CUDACC__
#define KERNEL extern "C" __global__
#define FUNCTION static __device__ __forceinline__
#define SHARED __shared__
#define ALIGNED(bytes) __align__(bytes)
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
#define THREADS (gridDim.x * blockDim.x)
#define TEAM blockIdx.x
#define TEAMS gridDim.x
#define EACH_THREAD(t) for (unsigned t = (__syncthreads(), threadIdx.x), once = 1; once; once = 0, __syncthreads())
#define AT(address, bytes) ((char *)(address))

FUNCTION float float_of_half(unsigned short half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

FUNCTION unsigned short half_of_float(float value) {
    unsigned short half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
}
#endif

typedef unsigned long long u64;
typedef struct ALIGNED(16) { unsigned words[4]; } Vector;
#define THE(type, address) (*(type *)AT(address, sizeof(type)))

// The argument of every kernel that works in teams. `Launch` in the engine's `staging.rs`.
typedef struct {
    u64 list, count;
    u64 runs, outcomes;
    // Coded bytes on the device, and the buffer on the host.
    u64 staged, pinned;
} Launch;
