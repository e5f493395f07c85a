// What all kernels are written in. `.ci/ptx` puts it before each, and so does the stand-in driver,
// which has its own form of the macros.
//
// A team is a block of CUDA threads. Its threads differ only inside `EACH_THREAD`, which has a
// barrier at both ends, so a plain loop over the threads does the same. What must outlive such a
// step is kept in `SHARED` memory, or in a `PRIVATE` variable, of which each thread has its `OWN`.
// `EACH_WARP` is a step for the tensor cores, in which a warp acts as its first thread.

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
#define EACH_WARP(t) for (unsigned t = (__syncthreads(), threadIdx.x / 32 * 32), once = 1; once; once = 0, __syncthreads())
#define PRIVATE(type, name) type name
#define OWN(name, t) name
#define UNROLL _Pragma("unroll")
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

// Squares of 16 by 16, spread over a warp in a way that only the hardware knows. Their rows are
// `stride` numbers apart, and begin at multiples of 32 bytes.
typedef struct { unsigned words[8]; } Halves;
typedef struct { float sums[8]; } Sums;
#define EIGHT(constraint, it) constraint(it[0]), constraint(it[1]), constraint(it[2]), constraint(it[3]), \
                              constraint(it[4]), constraint(it[5]), constraint(it[6]), constraint(it[7])

FUNCTION void load_inputs(Halves *to, const unsigned short *shared, unsigned stride) {
    asm volatile("wmma.load.a.sync.aligned.row.m16n16k16.shared.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, [%8], %9;"
                 : EIGHT("=r", to->words) : "r"((unsigned)__cvta_generic_to_shared(shared)), "r"(stride) : "memory");
}

FUNCTION void load_weights(Halves *to, const unsigned short *shared, unsigned stride) {
    asm volatile("wmma.load.b.sync.aligned.col.m16n16k16.shared.f16 {%0,%1,%2,%3,%4,%5,%6,%7}, [%8], %9;"
                 : EIGHT("=r", to->words) : "r"((unsigned)__cvta_generic_to_shared(shared)), "r"(stride) : "memory");
}

// Adds each row of `inputs` times each row of `weights`.
FUNCTION void add_products(Sums *to, const Halves *inputs, const Halves *weights) {
    asm volatile("wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9,%10,%11,%12,%13,%14,%15},"
                 " {%16,%17,%18,%19,%20,%21,%22,%23}, {%0,%1,%2,%3,%4,%5,%6,%7};"
                 : EIGHT("+f", to->sums) : EIGHT("r", inputs->words), EIGHT("r", weights->words));
}

FUNCTION void store_sums(const Sums *from, unsigned long long address, unsigned stride) {
    asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.f32 [%8], {%0,%1,%2,%3,%4,%5,%6,%7}, %9;"
                 : : EIGHT("f", from->sums), "l"(address), "r"(stride) : "memory");
}
#endif

typedef unsigned long long u64;
typedef struct ALIGNED(16) { unsigned words[4]; } Vector;
#define THE(type, address) (*(type *)AT(address, sizeof(type)))

#define BITS __float_as_uint
#define FLOAT __uint_as_float

// The types of a cache's numbers, and their bits.
enum { BF16, F16, F32 };

FUNCTION float widen(unsigned element, unsigned bits) {
    return element == F16 ? float_of_half(bits) : FLOAT(element == BF16 ? bits << 16 : bits);
}

// To the nearest, and in f16 to a finite number if it was one.
FUNCTION unsigned round_to(unsigned element, float value) {
    unsigned bits = BITS(value), magnitude = bits & 0x7fffffff;
    if (element == F32) return bits;
    if (element == F16) return half_of_float(magnitude < 0x7f800000 ? fminf(fmaxf(value, -65504.0f), 65504.0f) : value);
    return magnitude > 0x7f800000 ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The argument of the kernels for blocks and sums. `Launch` in the engine's `staging.rs`.
typedef struct {
    u64 list, count;
    u64 runs, outcomes;
    // Coded bytes on the device, and the buffer on the host.
    u64 staged, pinned;
} Launch;
