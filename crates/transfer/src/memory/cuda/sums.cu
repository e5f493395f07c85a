// The checksum of `memory/checksum.rs` on the GPU, and bringing coded blocks to the host.

enum { ROW_WORDS = 512 };

typedef struct { u64 bytes, sum; } Outcome;
// Bytes of a piece, from `offset` on. `is_staged` makes the address count within the staged bytes.
typedef struct { u64 address, seed; unsigned offset, bytes, outcome, is_staged; } Term;
// A block's slot. It follows `earlier` others of its slice, whose code goes to `place` in the host's buffer.
typedef struct { u64 seed; unsigned slot, earlier, place, outcome; } Slot;

FUNCTION u64 splitmix(u64 bits) {
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return bits ^ bits >> 31;
}

FUNCTION u64 key(unsigned word) { return (unsigned)splitmix(word % ROW_WORDS + 1) | 1; }
FUNCTION u64 row_factor(u64 seed, unsigned word) { return splitmix(seed + word / ROW_WORDS) | 1; }

// Adds up one number from each thread.
FUNCTION u64 total(u64 *parts) {
    EACH_THREAD(t) if (t < 8) for (unsigned other = t + 8; other < TEAM_THREADS; other += 8) parts[t] += parts[other];
    u64 all = 0;
    for (unsigned t = 0; t < 8; t++) all += parts[t];
    return all;
}

FUNCTION void report(Launch launch, unsigned outcome, u64 bytes, u64 *parts) {
    u64 sum = total(parts);
    EACH_THREAD(t) if (!t) {
        Outcome *to = &THE(Outcome, launch.outcomes + outcome * sizeof(Outcome));
        atomicAdd(&to->bytes, bytes), atomicAdd(&to->sum, sum);
    }
}

KERNEL void sum(Launch launch) {
    SHARED u64 parts[TEAM_THREADS];
    for (unsigned index = TEAM; index < launch.count; index += TEAMS) {
        Term term = THE(Term, launch.list + index * sizeof(Term));
        u64 from = term.address + (term.is_staged ? launch.staged : 0);
        unsigned vectors = (from | term.offset) % sizeof(Vector) ? 0 : term.bytes / sizeof(Vector);
        EACH_THREAD(t) {
            // The team's vectors span one row, so a thread's keys stay the same.
            unsigned word = term.offset / 4 + 4 * t;
            u64 keys[4] = {key(word), key(word + 1), key(word + 2), key(word + 3)}, sum = 0;
            for (unsigned at = t; at < vectors; at += TEAM_THREADS, word += ROW_WORDS) {
                Vector vector = THE(Vector, from + at * sizeof(Vector));
                u64 keyed = 0;
                for (unsigned i = 0; i < 4; i++) keyed += vector.words[i] * keys[i];
                sum += keyed * row_factor(term.seed, word);
            }
            for (unsigned at = vectors * sizeof(Vector) + t; at < term.bytes; at += TEAM_THREADS) {
                unsigned offset = term.offset + at;
                u64 value = (u64)THE(unsigned char, from + at) << offset % 4 * 8;
                sum += value * key(offset / 4) * row_factor(term.seed, offset / 4);
            }
            parts[t] = sum;
        }
        report(launch, term.outcome, term.bytes, parts);
    }
}

// Writes each slice's codes to the host with no gaps between them, and sums them on the way.
KERNEL void pack(Launch launch) {
    SHARED u64 parts[TEAM_THREADS];
    for (unsigned index = TEAM; index < launch.count; index += TEAMS) {
        Slot own = THE(Slot, launch.list + index * sizeof(Slot));
        EACH_THREAD(t) {
            u64 bytes = 0;
            for (unsigned back = 1 + t; back <= own.earlier; back += TEAM_THREADS) {
                unsigned slot = THE(Slot, launch.list + (index - back) * sizeof(Slot)).slot;
                bytes += THE(unsigned, launch.staged + slot);
            }
            parts[t] = bytes;
        }
        unsigned start = total(parts), bytes = THE(unsigned, launch.staged + own.slot);
        u64 from = launch.staged + own.slot + 4, to = launch.pinned + own.place + start;
        EACH_THREAD(t) {
            u64 sum = 0;
            // Each warp writes one whole line of 128 bytes at a time, which is what the bus is quick at.
            for (int at = 4 * (int)t - (int)(to % 128); at < (int)bytes; at += 4 * TEAM_THREADS) {
                if (at < 0) continue;
                unsigned value = THE(unsigned, from + at), word = (start + at) / 4;
                THE(unsigned, to + at) = value;
                sum += value * key(word) * row_factor(own.seed, word);
            }
            parts[t] = sum;
        }
        report(launch, own.outcome, bytes, parts);
    }
}
