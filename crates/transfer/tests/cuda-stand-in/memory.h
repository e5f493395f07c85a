// Device and pinned memory, and sharing it between processes.
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

// The host maps nothing at an address with this bit.
#define DEVICE (1ull << 55)
#define HOST(address) ((char *)((address) & ~DEVICE))

enum { MOST_ALLOCATIONS = 8192, IS_IPC_CAPABLE = 10 };
typedef struct { uint64_t base; size_t size; int fd, has_handle; } Allocation;
typedef union { char bytes[64]; struct { int pid, fd; size_t size; }; } Handle;

static Allocation allocations[MOST_ALLOCATIONS];
static pthread_mutex_t allocations_lock = PTHREAD_MUTEX_INITIALIZER;

// Address 0 finds a free entry. Call with the lock held.
static Allocation *entry(uint64_t address) {
    for (Allocation *it = allocations; it < allocations + MOST_ALLOCATIONS; it++)
        if (address ? address - it->base < it->size : !it->size) return it;
    return NULL;
}

// Its size is 0 if there is none.
static Allocation find(uint64_t address) {
    pthread_mutex_lock(&allocations_lock);
    Allocation *it = entry(address), found = it ? *it : (Allocation){0};
    pthread_mutex_unlock(&allocations_lock);
    return found;
}

static int map(uint64_t *base, size_t size, int fd, uint64_t tag, int has_handle) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, fd < 0 ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED, fd, 0);
    if (start == MAP_FAILED) return INVALID_VALUE;
    pthread_mutex_lock(&allocations_lock);
    *entry(0) = (Allocation){*base = (uint64_t)start | tag, size, fd, has_handle};
    pthread_mutex_unlock(&allocations_lock);
    return OK;
}

int cuMemAlloc_v2(uint64_t *base, size_t size) {
    NEED_CONTEXT;
    int fd = memfd_create("gpu", MFD_CLOEXEC);
    return ftruncate(fd, size) ? INVALID_VALUE : map(base, size, fd, DEVICE, 1);
}

int cuMemFree_v2(uint64_t base) {
    NEED_CONTEXT;
    pthread_mutex_lock(&allocations_lock);
    Allocation *found = entry(base);
    munmap(HOST(base), found->size);
    if (found->fd >= 0) close(found->fd);
    *found = (Allocation){0};
    pthread_mutex_unlock(&allocations_lock);
    return OK;
}

int cuMemHostAlloc(uint64_t *base, size_t size, unsigned flags) { NEED_CONTEXT; return map(base, size, -1, 0, 0); }
int cuMemFreeHost(uint64_t base) { return cuMemFree_v2(base); }

// Of the virtual-memory calls, only the first does anything. Such memory has no IPC handle.
int cuMemAddressReserve(uint64_t *base, size_t size) { NEED_CONTEXT; return map(base, size, -1, DEVICE, 0); }
int cuMemCreate(void) { return OK; }
int cuMemMap(void) { return OK; }
int cuMemSetAccess(void) { return OK; }

int cuMemGetAddressRange_v2(uint64_t *base, size_t *size, uint64_t address) {
    NEED_CONTEXT;
    Allocation found = find(address);
    *base = found.base, *size = found.size;
    return found.size ? OK : NOT_FOUND;
}

int cuPointerGetAttribute(int *value, int attribute, uint64_t address) {
    NEED_CONTEXT;
    *value = find(address).has_handle;
    return attribute == IS_IPC_CAPABLE ? OK : INVALID_VALUE;
}

int cuIpcGetMemHandle(Handle *handle, uint64_t base) {
    NEED_CONTEXT;
    Allocation found = find(base);
    *handle = (Handle){.pid = getpid(), .fd = found.fd, .size = found.size};
    return found.has_handle ? OK : INVALID_VALUE;
}

int cuIpcOpenMemHandle_v2(uint64_t *base, Handle handle, unsigned flags) {
    NEED_CONTEXT;
    if (handle.pid == getpid()) return INVALID_CONTEXT;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.pid, handle.fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    return fd < 0 ? INVALID_VALUE : map(base, handle.size, fd, DEVICE, 0);
}

int cuIpcCloseMemHandle(uint64_t base) { return cuMemFree_v2(base); }
