// The entropy coder of `../calibrated/entropy.rs`, with a thread for each stream.
#include "job.h"

enum { BAND = 8, PRECISION = 12, TABLE_COUNT = 36, SINGLES = 18, ZEROS = 255, MOST_TOKENS = 256 };

typedef struct {
    unsigned tuple, radius, escape;
    float mean_size;
    // Each entry's start in the low half, and its share in the high one.
    unsigned shares[256];
    signed char tuples[256][4];
    unsigned char entries[1 << PRECISION];
} Table;

// A stack of `count` words, as constriction's `SmallAnsCoder` has it.
typedef struct { u64 words; unsigned count, state; } Coder;
// One token's symbols.
typedef struct ALIGNED(16) { u64 low, high; } Band;
typedef struct { Segment segment; u64 first; unsigned group, band; } Task;

FUNCTION Segment segment_at(const Job *job, unsigned number) { return THE(Segment, job->segments + number * sizeof(Segment)); }
FUNCTION const Table *table_of(const Job *job, unsigned number) { return &THE(Table, job->tables + number * sizeof(Table)); }
FUNCTION int symbol_at(Band band, unsigned at) { return (short)((at < 4 ? band.low : band.high) >> at % 4 * 16); }

// False for a thread that has no stream.
FUNCTION int find_task(const Job *job, unsigned stream, Task *task) {
    unsigned bands = job->width / BAND, group = stream / bands / job->segment_count;
    if (group >= job->groups) return 0;
    task->segment = segment_at(job, stream / bands % job->segment_count);
    task->group = group, task->band = stream % bands;
    task->first = job->rows + 2 * (place_of(job, group, 0) + task->band * BAND);
    return 1;
}

FUNCTION Band *band_at(const Job *job, const Task *task, unsigned token) {
    return &THE(Band, task->first + 2 * token * job->width);
}

// The segment's next token in this direction. There must be one.
FUNCTION unsigned next_member(const Job *job, const Task *task, unsigned token, int direction) {
    do token += direction;
    while (*header_of(job, task->group, token) >> REFERENCE_BITS != task->segment.size_class);
    return token;
}

// A thread for each row, whose class follows from its rank by size within its run.
KERNEL void classify(Job job) {
    EACH_THREAD(t) {
        unsigned index = TEAM * TEAM_THREADS + t, group = index / job.tokens, token = index % job.tokens, rank = 0;
        if (group >= job.groups) continue;
        unsigned own = *size_of(&job, group, token);
        for (unsigned number = 0; number < job.segment_count; number++) {
            Segment run = segment_at(&job, number);
            if (run.size_class || token < run.first || token >= run.end) continue;
            for (unsigned other = run.first; other < run.end; other++) rank += *size_of(&job, group, other) < own + (other < token);
        }
        *header_of(&job, group, token) |= rank / MOST_TOKENS << REFERENCE_BITS;
    }
}

FUNCTION void spill(Coder *coder) {
    THE(unsigned short, coder->words + 2 * coder->count) = coder->state;
    coder->count++, coder->state >>= 16;
}

FUNCTION void push(Coder *coder, unsigned start, unsigned share, unsigned precision) {
    if (coder->state >> (32 - precision) >= share) spill(coder);
    coder->state = (coder->state / share << precision) + start + coder->state % share;
}

FUNCTION void push_entry(Coder *coder, const Table *table, unsigned entry) {
    push(coder, table->shares[entry] & 0xffff, table->shares[entry] >> 16, PRECISION);
}

FUNCTION void push_single(Coder *coder, const Table *table, int symbol) {
    unsigned entry = symbol + table->radius;
    if (entry >= table->escape) push(coder, symbol >> 8 & 0xff, 1, 8), push(coder, symbol & 0xff, 1, 8), entry = table->escape;
    push_entry(coder, table, entry);
}

FUNCTION void push_tuple(const Job *job, Coder *coder, const Table *table, Band band, unsigned first) {
    if (table->tuple == 1) return push_single(coder, table, symbol_at(band, first));
    unsigned base = 2 * table->radius + 1, entry = 0, is_listed = 1;
    for (unsigned at = first; at < first + table->tuple; at++) {
        unsigned digit = symbol_at(band, at) + table->radius;
        entry = entry * base + digit, is_listed &= digit < base;
    }
    for (unsigned at = first + table->tuple; !is_listed && at-- > first;) push_single(coder, table_of(job, SINGLES), symbol_at(band, at));
    push_entry(coder, table, is_listed ? entry : table->escape);
}

FUNCTION unsigned choose_table(const Job *job, const Task *task) {
    unsigned sizes = 0, number = 0;
    for (unsigned token = task->segment.first - 1, left = task->segment.tokens; left--;) {
        Band band = *band_at(job, task, token = next_member(job, task, token, 1));
        UNROLL for (unsigned at = 0; at < BAND; at++) sizes += abs(symbol_at(band, at));
    }
    float mean = (float)sizes / (BAND * task->segment.tokens);
    while (number + 1 < TABLE_COUNT && table_of(job, number)->mean_size * table_of(job, number + 1)->mean_size < mean * mean) number++;
    return sizes ? number : (unsigned)ZEROS;
}

KERNEL void encode_streams(Job job) {
    EACH_THREAD(t) {
        Task task;
        unsigned index = TEAM * TEAM_THREADS + t;
        if (!find_task(&job, index, &task)) continue;
        Code stream = {0, 0, (unsigned short)choose_table(&job, &task)};
        // The two products are used up, and leave 8 bytes a symbol to make the stream in.
        u64 place = place_of(&job, task.group, task.segment.first + task.segment.size_class * MOST_TOKENS);
        Coder coder = {job.own + 8 * (place + task.band * BAND * task.segment.tokens), 0, 0};
        if (stream.table != ZEROS) {
            const Table *table = table_of(&job, stream.table);
            unsigned token = next_member(&job, &task, task.segment.end, -1);
            Band next = *band_at(&job, &task, token);
            for (unsigned left = task.segment.tokens; left--;) {
                Band band = next;
                if (left) next = *band_at(&job, &task, token = next_member(&job, &task, token, -1));
                for (unsigned end = BAND; end; end -= table->tuple) push_tuple(&job, &coder, table, band, end - table->tuple);
            }
        }
        while (coder.state) spill(&coder);
        stream.start = take_words(&job, stream.words = coder.count);
        for (unsigned at = 0; at < coder.count; at++)
            THE(unsigned short, job.words + 2 * (stream.start + at)) = THE(unsigned short, coder.words + 2 * at);
        THE(Code, job.streams + index * sizeof(Code)) = stream;
    }
}

FUNCTION void refill(Coder *coder) {
    if (coder->state >> 16 || !coder->count) return;
    coder->count--;
    coder->state = coder->state << 16 | THE(unsigned short, coder->words + 2 * coder->count);
}

FUNCTION unsigned pop_byte(Coder *coder) {
    unsigned byte = coder->state & 0xff;
    coder->state >>= 8;
    refill(coder);
    return byte;
}

FUNCTION unsigned pop_entry(Coder *coder, const Table *table) {
    unsigned quantile = coder->state % (1 << PRECISION), entry = table->entries[quantile], share = table->shares[entry];
    coder->state = (coder->state >> PRECISION) * (share >> 16) + quantile - (share & 0xffff);
    refill(coder);
    return entry;
}

FUNCTION int single_of(Coder *coder, const Table *table, unsigned entry) {
    if (entry != table->escape) return entry - table->radius;
    unsigned low = pop_byte(coder);
    return low | pop_byte(coder) << 8;
}

FUNCTION Band pop_band(const Job *job, Coder *coder, const Table *table) {
    const Table *singles = table_of(job, SINGLES);
    Band band = {0, 0};
    for (unsigned at = 0, entry = 0; at < BAND; at++) {
        unsigned place = at & (table->tuple - 1);
        if (!place) entry = pop_entry(coder, table);
        unsigned short symbol = table->tuple == 1        ? single_of(coder, table, entry)
                                : entry == table->escape ? single_of(coder, singles, pop_entry(coder, singles))
                                                         : table->tuples[entry][place];
        band.low = band.low >> 16 | band.high << 48, band.high = band.high >> 16 | (u64)symbol << 48;
    }
    return band;
}

KERNEL void decode_streams(Job job) {
    EACH_THREAD(t) {
        Task task;
        unsigned index = TEAM * TEAM_THREADS + t;
        if (!find_task(&job, index, &task)) continue;
        Code stream = THE(Code, job.streams + index * sizeof(Code));
        Coder coder = {job.words + 2 * stream.start, stream.words, 0};
        refill(&coder), refill(&coder);
        for (unsigned token = task.segment.first - 1, left = task.segment.tokens; left--;) {
            Band zeros = {0, 0};
            token = next_member(&job, &task, token, 1);
            *band_at(&job, &task, token) = stream.table == ZEROS ? zeros : pop_band(&job, &coder, table_of(&job, stream.table));
        }
        if (coder.state || coder.count) THE(Results, job.results).is_damaged = 1;
    }
}

// Brings the results to the host, with as many words as the GPU has added to them.
KERNEL void download(Job job) {
    unsigned bytes = job.words - job.results + 2 * THE(Results, job.results).words_used;
    EACH_THREAD(t) for (unsigned at = (TEAM * TEAM_THREADS + t) * sizeof(Vector); at < bytes; at += TEAMS * TEAM_THREADS * sizeof(Vector))
        THE(Vector, job.results_on_host + at) = THE(Vector, job.results + at);
}
