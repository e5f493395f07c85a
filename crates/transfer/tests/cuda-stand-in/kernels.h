// The engine's kernels, compiled from their own source. A grid's threads run one after another.
#include <math.h>

static __thread unsigned thread_index, thread_count, team_index, team_count;
static __thread Allocation reached[96];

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
#define EACH_WARP(t) EACH_THREAD(t) if (t % 32 == 0)
#define PRIVATE(type, name) static __thread type name[TEAM_THREADS]
#define OWN(name, t) name[t]
#define UNROLL
#define __popc __builtin_popcount
#define AT(address, bytes) reach(address, bytes, &reached[__COUNTER__])
#define atomicAdd(to, value) ({ __auto_type place = (to); __auto_type old = *place; *place += (value); old; })

static void atomicMax(unsigned *to, unsigned value) { *to = *to > value ? *to : value; }
typedef union { unsigned bits; float value; } Single;
typedef union { unsigned short bits; _Float16 value; } Half;
static unsigned __float_as_uint(float value) { return (Single){.value = value}.bits; }
static float __uint_as_float(unsigned bits) { return (Single){bits}.value; }
static unsigned short half_of_float(float value) { return (Half){.value = value}.bits; }

// Normal numbers go round the compiler's conversion, which is a call.
static float float_of_half(unsigned short bits) {
    unsigned magnitude = bits & 0x7fff, sign = (unsigned)(bits >> 15) << 31;
    if (magnitude && magnitude - 0x400 >= 0x7800) return (Half){bits}.value;
    return __uint_as_float(sign | (magnitude ? (magnitude + (112 << 10)) << 13 : 0));
}

typedef struct { float numbers[16][16]; } Halves, Sums;

static void load_inputs(Halves *to, const unsigned short *from, unsigned stride) {
    if (((uintptr_t)from | 2 * stride) % 32) die("the tensor cores were given a misaligned square");
    for (int at = 0; at < 256; at++) to->numbers[at / 16][at % 16] = float_of_half(from[at / 16 * stride + at % 16]);
}

// It is kept transposed, so that the loop below is vectorised.
static void load_weights(Halves *to, const unsigned short *from, unsigned stride) {
    Halves rows;
    load_inputs(&rows, from, stride);
    for (int at = 0; at < 256; at++) to->numbers[at % 16][at / 16] = rows.numbers[at / 16][at % 16];
}

static void add_products(Sums *restrict to, const Halves *inputs, const Halves *weights) {
    for (int at = 0; at < 256; at++)
        for (int column = 0; column < 16; column++)
            to->numbers[at / 16][column] += inputs->numbers[at / 16][at % 16] * weights->numbers[at % 16][column];
}

static void store_sums(const Sums *from, uint64_t address, unsigned stride) {
    if ((address | 4 * stride) % 32) die("the tensor cores were given a misaligned square");
    for (int row = 0; row < 16; row++) memcpy(AT(address + 4 * row * stride, 64), from->numbers[row], 64);
}

#include "../../../codecs/src/gpu/kernel.h"
#include "../../../codecs/src/gpu/blocks.cu"
#include "../../../codecs/src/gpu/entropy.cu"
#include "../../../codecs/src/gpu/transforms.cu"
#include "../../src/memory/cuda/copy.cu"
#include "../../src/memory/cuda/sums.cu"
_Static_assert(__COUNTER__ <= sizeof reached / sizeof *reached, "a kernel has more accesses than are remembered");

typedef union { Launch launch; Job job; } Argument;
// It has one of the two functions.
typedef struct { const char *name; void (*on_list)(Launch), (*on_job)(Job); } Kernel;

static void run_copy(Launch launch) {
    thread_count = team_count * TEAM_THREADS;
    EACH_THREAD(t) thread_index = team_index * TEAM_THREADS + t, copy(launch.list, launch.count, launch.runs);
}

#define ON_LIST(name) {#name, name}
#define ON_JOB(name) {#name, .on_job = name}
static const Kernel kernels[] = {
    {"copy", run_copy}, ON_LIST(encode), ON_LIST(decode), ON_LIST(sum), ON_LIST(pack),
    ON_JOB(read_rows), ON_JOB(multiply), ON_JOB(subtract), ON_JOB(choose_references), ON_JOB(quantise),
    ON_JOB(correct), ON_JOB(write_rows), ON_JOB(classify), ON_JOB(encode_streams), ON_JOB(decode_streams), ON_JOB(download), {0},
};

static Argument argument_of(const Kernel *kernel, void **given) {
    if (kernel->on_job) return (Argument){.job = *(Job *)given[0]};
    if (kernel->on_list != run_copy) return (Argument){*(Launch *)given[0]};
    return (Argument){{*(u64 *)given[0], *(unsigned *)given[1], *(unsigned *)given[2]}};
}

static void run_kernel(const Kernel *kernel, unsigned teams, const Argument *argument) {
    memset(reached, 0, sizeof reached);
    for (team_index = team_count = teams; team_index--;)
        kernel->on_job ? kernel->on_job(argument->job) : kernel->on_list(argument->launch);
}
