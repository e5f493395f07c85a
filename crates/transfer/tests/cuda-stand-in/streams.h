// Streams, events and kernels. A stream's work runs in order: on a thread that plays the device,
// or on one that waits for it.
#include <time.h>

enum { MOST_STREAMS = 4096, HIGHEST_PRIORITY = -5, CAPTURE_NONE = 0 };

typedef struct { atomic_int happened, references; } Event;
typedef struct Work {
    enum { COPY, CLEAR, KERNEL_RUN, EVENT, GATE, IDLE } kind;
    uint64_t to, from, size, due;
    const Kernel *kernel;
    Argument argument;
    Event *event;
    struct Work *next;
} Work;
typedef struct { pthread_mutex_t lock; Work *first, *last; atomic_int taken; int priority; } Stream;

// The first is the default stream.
static Stream streams[MOST_STREAMS] = {{.taken = 1}};
static atomic_int stream_count = 1;
static atomic_ulong draws, paused_until;

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000ull + time.tv_nsec / 1000;
}

// In microseconds: mostly none, often short, and now and then long.
static uint64_t delay(void) {
    const char *seed = getenv("STAND_IN_SEED");
    uint64_t bits = ((seed ? strtoull(seed, NULL, 10) << 32 : 0) + ++draws) * 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9 >> 32;
    return bits % 64 == 0 ? bits % 3001 : bits % 4 == 0 ? bits % 301 : 0;
}

static int skips(const char *waits) {
    const char *skipped = getenv("STAND_IN_SKIP");
    return skipped && !strcmp(skipped, waits);
}

// No work runs for this long, as on a GPU that another program holds.
void stand_in_pause(unsigned long microseconds) { paused_until = now() + microseconds; }

static void release(Event *event) {
    if (!--event->references) free(event);
}

// False if it has to wait.
static int run(Work *work) {
    if (now() < work->due || now() < paused_until) return 0;
    switch (work->kind) {
    case COPY: memcpy(HOST(work->to), HOST(work->from), work->size); break;
    case CLEAR: memset(HOST(work->to), work->from, work->size); break;
    case EVENT: work->event->happened = 1; release(work->event); break;
    case GATE: return *(volatile unsigned *)HOST(work->to) >= work->size;
    case IDLE: break;
    case KERNEL_RUN: run_kernel(work->kernel, work->size, &work->argument);
    }
    return 1;
}

// Runs what is due. True if that was everything.
static int advance(Stream *stream) {
    pthread_mutex_lock(&stream->lock);
    for (Work *work; (work = stream->first) && run(work); free(work)) stream->first = work->next;
    int is_idle = !stream->first;
    pthread_mutex_unlock(&stream->lock);
    return is_idle;
}

static void *play_device(void *unused) {
    for (;; usleep(500))
        for (int index = 0; index < stream_count; index++) advance(&streams[index]);
    return NULL;
}

static void start_device(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, play_device, NULL);
}

static int queue(Stream *stream, Work work) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_device);
    stream = stream ? stream : streams;
    Work *queued = malloc(sizeof work);
    *queued = work;
    queued->due = now() + delay() + (work.kind == IDLE ? 1000 : 0);
    pthread_mutex_lock(&stream->lock);
    *(stream->first ? &stream->last->next : &stream->first) = queued;
    stream->last = queued;
    pthread_mutex_unlock(&stream->lock);
    return OK;
}

int cuCtxGetStreamPriorityRange(int *lowest, int *highest) { NEED_CONTEXT; *lowest = 0, *highest = HIGHEST_PRIORITY; return OK; }
int cuStreamIsCapturing(Stream *stream, int *status) { NEED_CONTEXT; *status = CAPTURE_NONE; return OK; }
int cuStreamDestroy_v2(Stream *stream) { NEED_CONTEXT; stream->taken = 0; return OK; }

int cuStreamCreateWithPriority(Stream **stream, unsigned flags, int priority) {
    NEED_CONTEXT;
    int index = 0;
    while (atomic_exchange(&streams[index].taken, 1))
        if (++index == MOST_STREAMS) die("streams leak");
    for (int count = stream_count; count <= index && !atomic_compare_exchange_weak(&stream_count, &count, index + 1);) {}
    (*stream = &streams[index])->priority = priority;
    return OK;
}

int cuStreamCreate(Stream **stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }

int cuStreamSynchronize(Stream *stream) {
    NEED_CONTEXT;
    stream = stream ? stream : streams;
    pthread_mutex_lock(&stream->lock);
    int skipped = stream->first && stream->last->kind == KERNEL_RUN && stream->last->argument.launch.count && skips("kernels");
    if (skipped) stream->last->due += 1000000;
    pthread_mutex_unlock(&stream->lock);
    while (!skipped && !advance(stream)) usleep(20);
    return OK;
}

int cuMemcpyAsync(uint64_t to, uint64_t from, size_t size, Stream *stream) {
    NEED_CONTEXT;
    return queue(stream, (Work){COPY, to, from, size});
}

int cuMemsetD8Async(uint64_t to, unsigned char byte, size_t size, Stream *stream) {
    NEED_CONTEXT;
    return queue(stream, (Work){CLEAR, to, byte, size});
}

int cuStreamWaitValue32_v2(Stream *stream, uint64_t address, unsigned least, unsigned flags) {
    NEED_CONTEXT;
    return queue(stream, (Work){GATE, address, .size = least});
}

int cuEventCreate(Event **event, unsigned flags) {
    NEED_CONTEXT;
    *event = malloc(sizeof(Event));
    **event = (Event){.happened = 1, .references = 1};
    return OK;
}

int cuEventRecord(Event *event, Stream *stream) {
    NEED_CONTEXT;
    event->happened = 0;
    event->references++;
    return queue(stream, (Work){EVENT, .event = event});
}

int cuEventQuery(Event *event) { NEED_CONTEXT; return event->happened || skips("events") ? OK : NOT_READY; }
int cuEventSynchronize(Event *event) { NEED_CONTEXT; while (!event->happened) usleep(50); return OK; }
int cuEventDestroy_v2(Event *event) { NEED_CONTEXT; release(event); return OK; }

int cuModuleLoadData(const char **module, const char *ptx) { NEED_CONTEXT; *module = ptx; return OK; }
int cuModuleUnload(const char *module) { NEED_CONTEXT; return OK; }

// Any kernel but the engine's only takes a while.
int cuModuleGetFunction(const Kernel **function, const char *module, const char *name) {
    NEED_CONTEXT;
    for (*function = kernels; (*function)->name && strcmp((*function)->name, name);) ++*function;
    return strstr(module, name) ? OK : NOT_FOUND;
}

int cuLaunchKernel(const Kernel *function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared, Stream *stream, void **arguments) {
    NEED_CONTEXT;
    if (!blocks || !threads || threads > 1024) return INVALID_VALUE;
    if (!function->name) return queue(stream, (Work){IDLE});
    if (!stream || stream->priority != HIGHEST_PRIORITY) die("a kernel was launched without priority");
    if (threads != TEAM_THREADS) die("a kernel was launched with teams of another size");
    return queue(stream, (Work){KERNEL_RUN, .size = blocks, .kernel = function, .argument = argument_of(function, arguments)});
}
