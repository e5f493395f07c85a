// The argument of the calibrated codec's kernels: one layer of one block. `Job` in `calibrated.rs`.
//
// A row is one group's channels for one token. Arrays of rows are `[groups][padded_tokens][width]`.
#pragma once

typedef struct { u64 head_stride, channel_stride, element; } Cells;
// The tokens that share their streams: those from `first` to `end` that have this class.
typedef struct { unsigned first, end, size_class, tokens; } Segment;
// A row's header has its reference in so many bits, and its class above them.
enum { REFERENCE_BITS = 14 };
// Where a band's code lies among the words.
typedef struct { unsigned start; unsigned short words, table; } Code;
typedef struct { unsigned words_used, is_damaged; } Results;

typedef struct {
    // For the keys and the values: their strides, and `[2][tokens]` addresses of the first head.
    Cells cells[2];
    u64 addresses, steps, segments;
    // These follow each other, and have a copy on the host. `exact` has for each row that travels
    // exactly 1 more than its place among the words, and otherwise 0.
    u64 results, streams, exact, headers, words, results_on_host;
    u64 tables, frequencies, analysis_bias, prediction_bias, synthesis_bias;
    // Channels in f16, and later symbols; two products in f32; and the coefficients that the receiver
    // has, in f16 and counted in steps.
    u64 rows, own, guess, known;
    // For each row: the signs of its residual, and the sum of its symbols' sizes.
    u64 signs, sizes;
    // What `multiply` takes.
    u64 inputs, weights, outputs;
    unsigned tokens, padded_tokens, first_token, groups, width, head_dim, pairs, interleaved, rotary_start;
    unsigned segment_count, has_guess;
    // `units` are those of the keys and of the values.
    float step, units[2];
} Job;

FUNCTION u64 place_of(const Job *job, unsigned group, unsigned token) {
    return ((u64)group * job->padded_tokens + token) * job->width;
}

FUNCTION unsigned short *header_of(const Job *job, unsigned group, unsigned token) {
    return &THE(unsigned short, job->headers + 2 * (group * job->tokens + token));
}

FUNCTION unsigned *size_of(const Job *job, unsigned group, unsigned token) {
    return &THE(unsigned, job->sizes + 4 * (group * job->tokens + token));
}

FUNCTION unsigned take_words(const Job *job, unsigned count) {
    // An even number, which keeps exact rows aligned.
    return atomicAdd(&THE(Results, job->results).words_used, count + count % 2);
}
