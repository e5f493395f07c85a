/* The workload: two pools in the default shape of `kvferry bench`, and requests for their pages. */
#pragma once
#include <err.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>

#define REGIONS 96
#define PAGES 1024
#define PAGE_TOKENS 16
#define PIECE_BYTES 16384UL
#define POOL_BYTES (REGIONS * PAGES * PIECE_BYTES)
#define HUGE_PAGE_BYTES (2UL << 20)
#define COLLAPSE_ADVICE 25 /* MADV_COLLAPSE, which older headers lack */

struct pool {
    char *bytes;
    int order[PAGES]; /* the order in which requests use the pages */
};

/* `count` pages, from place `start` of each pool's order. */
struct request {
    int start, count;
};

static void order_pages(struct pool *pool, bool shuffle, unsigned seed) {
    for (int page = 0; page < PAGES; page++) pool->order[page] = page;
    for (int last = PAGES - 1; shuffle && last > 0; last--) {
        int pick = rand_r(&seed) % (last + 1), page = pool->order[pick];
        pool->order[pick] = pool->order[last];
        pool->order[last] = page;
    }
}

/* Maps a pool on a huge page's boundary. */
static void reserve(struct pool *pool, int sharing) {
    int flags = MAP_ANONYMOUS | MAP_FIXED | sharing;
    void *room = aligned_alloc(HUGE_PAGE_BYTES, POOL_BYTES);
    pool->bytes = room ? mmap(room, POOL_BYTES, PROT_READ | PROT_WRITE, flags, -1, 0) : MAP_FAILED;
    if (pool->bytes == MAP_FAILED) err(1, "cannot map a pool");
    madvise(pool->bytes, POOL_BYTES, MADV_HUGEPAGE);
    /* Shared memory gets huge pages only on demand. The engine demands them, so the limit does. */
    for (size_t at = 0; sharing == MAP_SHARED && at < POOL_BYTES; at += HUGE_PAGE_BYTES) {
        pool->bytes[at] = 0;
        madvise(pool->bytes + at, HUGE_PAGE_BYTES, COLLAPSE_ADVICE);
    }
}

/* Where a request's piece lies. Pieces are numbered region by region. */
static size_t offset_of(const struct pool *pool, struct request request, int piece) {
    int page = pool->order[(request.start + piece % request.count) % PAGES];
    return ((size_t)(piece / request.count) * PAGES + page) * PIECE_BYTES;
}

/* Adds pieces from `*next` until `end` or until the list is full, joining neighbours. */
static int list_spans(const struct pool *pool, struct request request, int *next, int end,
                      struct iovec *spans) {
    int count = 0;
    char *after = NULL;
    for (int stop = *next + UIO_MAXIOV; *next < end && *next < stop; ++*next) {
        char *at = pool->bytes + offset_of(pool, request, *next);
        if (at != after) spans[count++] = (struct iovec){at, 0};
        spans[count - 1].iov_len += PIECE_BYTES;
        after = at + PIECE_BYTES;
    }
    return count;
}

/* Each source word holds its own offset, inverted: none is zero and none is like another. */
static void stamp(struct pool *source) {
    for (size_t at = 0; at < POOL_BYTES; at += 8) *(uint64_t *)(source->bytes + at) = ~at;
}

static void check_and_wipe(const struct pool *source, struct pool *target, struct request request) {
    for (int piece = 0; piece < REGIONS * request.count; piece++) {
        uint64_t *words = (uint64_t *)(target->bytes + offset_of(target, request, piece));
        uint64_t origin = offset_of(source, request, piece), differences = 0;
        for (size_t at = 0; at < PIECE_BYTES; at += 8) differences |= words[at / 8] ^ ~(origin + at);
        if (differences) errx(1, "piece %d of a request arrived wrong", piece);
        memset(words, 0, PIECE_BYTES);
    }
}
