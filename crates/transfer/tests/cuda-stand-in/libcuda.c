// A stand-in for the CUDA driver, so that the engine's GPU logic runs on machines without a GPU.
// It proves indexing and ordering, and nothing about real hardware or speed. It is strict wherever
// a mistake could hide:
//
// - Work runs some time after it is queued, with delays drawn from STAND_IN_SEED.
// - A device address faults if the host touches it.
// - A kernel, compiled here from its own source, aborts outside device and pinned memory.
// - Calls fail without a current context, and abort on the thread that serves heartbeats.
//
// STAND_IN_SKIP=kernels or STAND_IN_SKIP=events makes it act as if the caller had left out its
// waits for those, to show that the tests would notice.
#define _GNU_SOURCE
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

enum { OK = 0, INVALID_VALUE = 1, INVALID_DEVICE = 101, INVALID_CONTEXT = 201, NOT_FOUND = 500, NOT_READY = 600 };

static __thread int contexts;
static atomic_ulong calls;

static void die(const char *why) {
    fprintf(stderr, "CUDA stand-in: %s\n", why);
    abort();
}

static void count_call(void) {
    static __thread char thread[16];
    if (!*thread) prctl(PR_GET_NAME, thread);
    if (!strcmp(thread, "kvferry-control")) die("the thread that serves heartbeats made a call");
    calls++;
}

#define NEED_CONTEXT count_call(); if (!contexts) return INVALID_CONTEXT

#include "memory.h"
#include "kernels.h"
#include "streams.h"

unsigned long stand_in_calls(void) { return calls; }

int cuInit(unsigned flags) { return OK; }
int cuDeviceGetCount(int *count) { *count = 1; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = 0; return ordinal ? INVALID_DEVICE : OK; }
int cuDeviceGetName(char *name, int size, int device) { snprintf(name, size, "stand-in"); return OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 1; return OK; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &calls; return OK; }
int cuDevicePrimaryCtxRelease_v2(int device) { return OK; }
int cuCtxPushCurrent_v2(void *context) { count_call(); contexts++; return OK; }
int cuCtxPopCurrent_v2(void **context) { NEED_CONTEXT; contexts--; return OK; }
int cuThreadExchangeStreamCaptureMode(int *mode) { count_call(); return OK; }
