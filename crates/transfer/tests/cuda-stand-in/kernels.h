// The engine's kernels, compiled from their own source. A grid's threads run one after another.
#include <math.h>

static __thread unsigned thread_index, thread_count, team_index, team_count;
static __thread Allocation reached[64];

// Each place in a kernel that reaches memory remembers its last allocation.
static char *reach(uint64_t address, size_t size, Allocation *last) {
    if (address - last->base >= last->size) *last = find(address);
    if (address - last->base + size > last->size) die("a kernel left device and pinned memory");
    return HOST(address);
}

#define KERNEL static
#define FUNCTION static inline
#define SHARED static __thread
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define THREAD thread_index
#define THREADS thread_count
#define TEAM team_index
#define TEAMS team_count
// Forwards in some teams and backwards in others, since a step may rely on no order.
#define EACH_THREAD(t) \
    for (unsigned t = team_index % 2 * (TEAM_THREADS - 1); t < TEAM_THREADS; t += team_index % 2 ? -1 : 1)
#define AT(address, bytes) reach(address, bytes, &reached[__COUNTER__])
#define atomicAdd(to, value) (*(to) += (value))

static void atomicMax(unsigned *to, unsigned value) { *to = *to > value ? *to : value; }
typedef union { unsigned bits; float value; } Single;
typedef union { unsigned short bits; _Float16 value; } Half;
static unsigned __float_as_uint(float value) { return (Single){.value = value}.bits; }
static float __uint_as_float(unsigned bits) { return (Single){bits}.value; }
static unsigned short half_of_float(float value) { return (Half){.value = value}.bits; }
static float float_of_half(unsigned short bits) { return (Half){bits}.value; }

#include "../../../codecs/src/gpu/kernel.h"
#include "../../../codecs/src/gpu/blocks.cu"
#include "../../src/memory/cuda/copy.cu"
#include "../../src/memory/cuda/sums.cu"
_Static_assert(__COUNTER__ <= sizeof reached / sizeof *reached, "a kernel has more accesses than are remembered");

typedef struct { const char *name; void (*run)(Launch); } Kernel;

static void run_copy(Launch launch) {
    thread_count = team_count * TEAM_THREADS;
    EACH_THREAD(t) thread_index = team_index * TEAM_THREADS + t, copy(launch.list, launch.count, launch.runs);
}

static const Kernel kernels[] = {{"copy", run_copy}, {"encode", encode}, {"decode", decode}, {"sum", sum}, {"pack", pack}, {0}};

static Launch launch_of(const Kernel *kernel, void **arguments) {
    if (kernel->run != run_copy) return *(Launch *)arguments[0];
    return (Launch){*(u64 *)arguments[0], *(unsigned *)arguments[1], *(unsigned *)arguments[2]};
}

static void run_kernel(const Kernel *kernel, unsigned teams, Launch launch) {
    memset(reached, 0, sizeof reached);
    for (team_index = team_count = teams; team_index--;) kernel->run(launch);
}
