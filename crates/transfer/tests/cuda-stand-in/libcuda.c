// A stand-in for the CUDA driver, so that the engine's GPU logic runs on machines without a GPU.
// It proves nothing about real hardware. It is strict where a mistake could hide: a device address
// faults if the host touches it, a copy happens only when its stream is waited for, and calls fail
// without a current context.
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
enum { MOST_ALLOCATIONS = 1024 };
#define DEVICE (1ull << 62)
#define HOST(address) ((void *)((address) & ~DEVICE))
#define NEED_CONTEXT if (!contexts) return INVALID_CONTEXT

typedef struct { uint64_t base; size_t size; int fd; } Allocation;
typedef union { char bytes[64]; struct { int pid, fd; size_t size; }; } Handle;
typedef struct Copy { uint64_t to, from; size_t size; struct Copy *next; } Copy;
typedef struct { Copy *first, **end; } Stream;

static __thread int contexts;
static Allocation allocations[MOST_ALLOCATIONS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Allocation *find(uint64_t address) {
    for (Allocation *it = allocations; it < allocations + MOST_ALLOCATIONS; it++)
        if (address ? address - it->base < it->size : !it->size) return it;
    return NULL;
}

static int map(uint64_t *base, size_t size, int fd) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (start == MAP_FAILED) return INVALID_VALUE;
    pthread_mutex_lock(&lock);
    *find(0) = (Allocation){*base = (uint64_t)start | DEVICE, size, fd};
    pthread_mutex_unlock(&lock);
    return OK;
}

int cuInit(unsigned flags) { return OK; }
int cuDeviceGetCount(int *count) { *count = 1; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = 0; return ordinal ? INVALID_DEVICE : OK; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "stand-in"); return OK; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &lock; return OK; }
int cuDevicePrimaryCtxRelease_v2(int device) { return OK; }
int cuCtxPushCurrent_v2(void *context) { contexts++; return OK; }
int cuCtxPopCurrent_v2(void **context) { contexts--; return OK; }
int cuCtxSynchronize(void) { NEED_CONTEXT; return OK; }
int cuMemHostAlloc(void **start, size_t size, unsigned flags) { NEED_CONTEXT; *start = malloc(size); return OK; }
int cuMemFreeHost(void *start) { free(start); return OK; }
int cuMemsetD8_v2(uint64_t to, unsigned char byte, size_t size) { memset(HOST(to), byte, size); return OK; }

int cuMemAlloc_v2(uint64_t *base, size_t size) {
    NEED_CONTEXT;
    int fd = memfd_create("gpu", MFD_CLOEXEC);
    return ftruncate(fd, size) ? INVALID_VALUE : map(base, size, fd);
}

int cuMemFree_v2(uint64_t base) {
    NEED_CONTEXT;
    pthread_mutex_lock(&lock);
    Allocation *found = find(base);
    munmap(HOST(base), found->size);
    close(found->fd);
    *found = (Allocation){0};
    pthread_mutex_unlock(&lock);
    return OK;
}

int cuMemGetAddressRange_v2(uint64_t *base, size_t *size, uint64_t address) {
    NEED_CONTEXT;
    Allocation *found = find(address);
    if (found) *base = found->base, *size = found->size;
    return found ? OK : NOT_FOUND;
}

int cuIpcGetMemHandle(Handle *handle, uint64_t base) {
    NEED_CONTEXT;
    *handle = (Handle){.pid = getpid(), .fd = find(base)->fd, .size = find(base)->size};
    return OK;
}

int cuIpcOpenMemHandle_v2(uint64_t *base, Handle handle, unsigned flags) {
    NEED_CONTEXT;
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
    return map(base, handle.size, open(path, O_RDWR | O_CLOEXEC));
}

int cuIpcCloseMemHandle(uint64_t base) { return cuMemFree_v2(base); }

int cuStreamCreate(Stream **stream, unsigned flags) {
    NEED_CONTEXT;
    *stream = calloc(1, sizeof(Stream));
    (*stream)->end = &(*stream)->first;
    return OK;
}

int cuStreamDestroy_v2(Stream *stream) { free(stream); return OK; }

int cuMemcpyAsync(uint64_t to, uint64_t from, size_t size, Stream *stream) {
    NEED_CONTEXT;
    Copy *copy = *stream->end = malloc(sizeof(Copy));
    *copy = (Copy){to, from, size, NULL};
    stream->end = &copy->next;
    return OK;
}

int cuStreamSynchronize(Stream *stream) {
    NEED_CONTEXT;
    for (Copy *copy; (copy = stream->first); free(copy)) {
        memcpy(HOST(copy->to), HOST(copy->from), copy->size);
        stream->first = copy->next;
    }
    stream->end = &stream->first;
    return OK;
}

int cuLaunchHostFunc(Stream *stream, void *(*function)(void *), void *argument) {
    NEED_CONTEXT;
    pthread_t thread;
    return pthread_create(&thread, NULL, function, argument) || pthread_detach(thread);
}
