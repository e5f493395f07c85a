// Makes a list of copies in one launch. `.ci/ptx` compiles this to `copy.ptx`.

// Two addresses, whose top bytes hold the length. One read over the bus then fetches a copy.
typedef struct ALIGNED(16) { u64 from, to; } Copy;
#define ADDRESS(word) ((word) << 8 >> 8)

// A thread starts this many loads before it needs the first.
#define LOADS 8

// Each group of `width` threads takes one copy at a time.
KERNEL void copy(u64 list, unsigned count, unsigned width) {
    unsigned lane = THREAD % width;
    for (unsigned index = THREAD / width; index < count; index += THREADS / width) {
        Copy copy = *(const Copy *)AT(list + index * sizeof(Copy), sizeof(Copy));
        unsigned bytes = (copy.from >> 56) << 8 | copy.to >> 56, at = lane;
        const char *from = AT(ADDRESS(copy.from), bytes);
        char *to = AT(ADDRESS(copy.to), bytes);
        unsigned vectors = (copy.from | copy.to) % sizeof(Vector) ? 0 : bytes / sizeof(Vector);

        for (; at + (LOADS - 1) * width < vectors; at += LOADS * width) {
            Vector held[LOADS];
            for (unsigned i = 0; i < LOADS; i++) held[i] = ((const Vector *)from)[at + i * width];
            for (unsigned i = 0; i < LOADS; i++) ((Vector *)to)[at + i * width] = held[i];
        }
        for (; at < vectors; at += width) ((Vector *)to)[at] = ((const Vector *)from)[at];
        for (at = vectors * sizeof(Vector) + lane; at < bytes; at += width) to[at] = from[at];
    }
}
