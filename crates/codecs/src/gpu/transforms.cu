// From a block's pages to its symbols and back, as in `../calibrated/transform.rs`. The products
// take f16 on the tensor cores, and add up in f32.
#include "job.h"

#define ROUND_UP_FROM 0.58f
#define LARGEST_SYMBOL 30000.0f
#define LARGEST_COEFFICIENT 4096.0f
enum { SQUARE = 16, WARP_SQUARES = 4, TEAM_SIDE = 128, DEPTH = 32, TILE_STRIDE = DEPTH + 16 };
enum { ROW_VECTORS = DEPTH / 8, FETCHES = TEAM_SIDE * ROW_VECTORS / TEAM_THREADS };

// Each kernel but `multiply` has a team for each row.
typedef struct { unsigned group, token; u64 place; float step; } Row;

FUNCTION Row row_of(const Job *job) {
    Row row = {TEAM / job->tokens, TEAM % job->tokens};
    row.place = place_of(job, row.group, row.token), row.step = THE(float, job->steps + 4 * row.token);
    return row;
}

FUNCTION int is_written(Row row) { return BITS(row.step) != 0x7f800000; }

FUNCTION u64 channel_address(const Job *job, Row row, unsigned channel, unsigned *element) {
    unsigned half = job->width / 2, is_value = channel >= half, at = row.group * half + channel - is_value * half;
    Cells cells = is_value ? job->cells[1] : job->cells[0];
    *element = cells.element;
    return THE(u64, job->addresses + 8 * (is_value * job->tokens + row.token)) +
           at / job->head_dim * cells.head_stride + at % job->head_dim * cells.channel_stride;
}

FUNCTION float read_channel(const Job *job, Row row, unsigned channel) {
    unsigned element;
    u64 address = channel_address(job, row, channel, &element);
    return widen(element, element == F32 ? THE(unsigned, address) : THE(unsigned short, address));
}

// Under RoPE a channel becomes itself times `cos`, and its partner times `sin`.
typedef struct { unsigned partner; float cos, sin; } Turn;

FUNCTION Turn turn_of(const Job *job, Row row, unsigned channel) {
    // A channel before the start wraps around, and so lies beyond the end.
    unsigned at = channel % job->head_dim - job->rotary_start, gap = job->interleaved ? 1 : job->pairs;
    Turn turn = {channel, 1.0f, 0.0f};
    if (channel >= job->width / 2 || at >= 2 * job->pairs) return turn;
    unsigned is_high = job->interleaved ? at % 2 : at >= gap, pair = job->interleaved ? at / 2 : at - is_high * gap;
    sincosf((float)(job->first_token + row.token) * THE(float, job->frequencies + 4 * pair), &turn.sin, &turn.cos);
    turn.partner = is_high ? channel - gap : channel + gap;
    turn.sin = is_high ? turn.sin : -turn.sin;
    return turn;
}

FUNCTION float unit_of(const Job *job, unsigned channel) { return channel < job->width / 2 ? job->units[0] : job->units[1]; }

// A value beyond f16 becomes infinite, and its token then travels exactly.
KERNEL void read_rows(Job job) {
    Row row = row_of(&job);
    EACH_THREAD(t) for (unsigned channel = t; channel < job.width; channel += TEAM_THREADS) {
        Turn turn = turn_of(&job, row, channel);
        float plain = read_channel(&job, row, channel) * turn.cos - read_channel(&job, row, turn.partner) * turn.sin;
        THE(unsigned short, job.rows + 2 * (row.place + channel)) = half_of_float(plain / unit_of(&job, channel));
    }
}

typedef struct { Sums squares[WARP_SQUARES][WARP_SQUARES]; } WarpSums;
typedef struct { Vector inputs[FETCHES], weights[FETCHES]; } Fetched;

// A thread's share of the next `DEPTH` numbers of `rows` rows.
FUNCTION void fetch(Vector *to, unsigned t, u64 from, unsigned rows, unsigned width) {
    UNROLL for (unsigned i = 0; i < FETCHES; i++) {
        unsigned at = t + i * TEAM_THREADS, row = at / ROW_VECTORS;
        Vector none = {{0}};
        to[i] = row < rows ? THE(Vector, from + 2 * row * width + at % ROW_VECTORS * sizeof(Vector)) : none;
    }
}

// Each row of `inputs` times each row of its group's `weights`. A team makes 128 by 128 sums, and
// each warp a quarter of those. Rows beyond the tokens may hold anything, which stays in its row.
KERNEL void multiply(Job job) {
    SHARED ALIGNED(32) unsigned short inputs[TEAM_SIDE][TILE_STRIDE];
    SHARED ALIGNED(32) unsigned short weights[TEAM_SIDE][TILE_STRIDE];
    PRIVATE(WarpSums, sums);
    PRIVATE(Fetched, next);
    unsigned width = job.width, across = (width + TEAM_SIDE - 1) / TEAM_SIDE, down = (job.tokens + TEAM_SIDE - 1) / TEAM_SIDE;
    unsigned group = TEAM / (across * down), token = TEAM / across % down * TEAM_SIDE, output = TEAM % across * TEAM_SIDE;
    u64 first_input = job.inputs + 2 * place_of(&job, group, token);
    u64 first_weight = job.weights + 2 * ((u64)group * width + output) * width;

    EACH_THREAD(t) {
        WarpSums zeros = {};
        OWN(sums, t) = zeros;
        fetch(OWN(next, t).inputs, t, first_input, job.tokens - token, width);
        fetch(OWN(next, t).weights, t, first_weight, width - output, width);
    }
    for (unsigned done = DEPTH; done <= width; done += DEPTH) {
        EACH_THREAD(t) {
            UNROLL for (unsigned i = 0; i < FETCHES; i++) {
                unsigned at = t + i * TEAM_THREADS;
                ((Vector *)inputs[at / ROW_VECTORS])[at % ROW_VECTORS] = OWN(next, t).inputs[i];
                ((Vector *)weights[at / ROW_VECTORS])[at % ROW_VECTORS] = OWN(next, t).weights[i];
            }
            // These arrive while the products below are made.
            if (done < width) {
                fetch(OWN(next, t).inputs, t, first_input + 2 * done, job.tokens - token, width);
                fetch(OWN(next, t).weights, t, first_weight + 2 * done, width - output, width);
            }
        }
        EACH_WARP(t) UNROLL for (unsigned depth = 0; depth < DEPTH; depth += SQUARE) {
            Halves left, right[WARP_SQUARES];
            UNROLL for (unsigned j = 0; j < WARP_SQUARES; j++)
                load_weights(&right[j], &weights[(t / 32 % 2 * WARP_SQUARES + j) * SQUARE][depth], TILE_STRIDE);
            UNROLL for (unsigned i = 0; i < WARP_SQUARES; i++) {
                load_inputs(&left, &inputs[(t / 64 * WARP_SQUARES + i) * SQUARE][depth], TILE_STRIDE);
                UNROLL for (unsigned j = 0; j < WARP_SQUARES; j++) add_products(&OWN(sums, t).squares[i][j], &left, &right[j]);
            }
        }
    }
    EACH_WARP(t) UNROLL for (unsigned i = 0; i < WARP_SQUARES; i++) UNROLL for (unsigned j = 0; j < WARP_SQUARES; j++) {
        unsigned row = token + (t / 64 * WARP_SQUARES + i) * SQUARE, column = output + (t / 32 % 2 * WARP_SQUARES + j) * SQUARE;
        if (row < job.tokens && column < width)
            store_sums(&OWN(sums, t).squares[i][j], job.outputs + 4 * (place_of(&job, group, row) + column), width);
    }
}

// One of a map's outputs, from a product whose inputs were in units of `unit`.
FUNCTION float mapped(const Job *job, Row row, unsigned at, u64 product, float unit, u64 bias) {
    return fmaf(THE(float, product + 4 * (row.place + at)), unit, THE(float, bias + 4 * (row.group * job->width + at)));
}

FUNCTION float guess_at(const Job *job, Row row, unsigned at) {
    return job->has_guess ? mapped(job, row, at, job->guess, job->step, job->prediction_bias) : 0.0f;
}

FUNCTION void keep_known(const Job *job, Row row, unsigned at, float guess, int symbol) {
    float steps = (symbol ? guess + symbol * row.step : guess) * (1.0f / job->step);
    THE(unsigned short, job->known + 2 * (row.place + at)) =
        half_of_float(fminf(fmaxf(steps, -LARGEST_COEFFICIENT), LARGEST_COEFFICIENT));
}

FUNCTION int round_at(const Job *job, Row row, unsigned at, float guess, unsigned *fits) {
    float own = mapped(job, row, at, job->own, 1.0f, job->analysis_bias), size = (own - guess) * (1.0f / row.step);
    if (fabsf(size) < LARGEST_SYMBOL && fabsf(own) < LARGEST_COEFFICIENT * job->step)
        return rintf(size - copysignf(ROUND_UP_FROM - 0.5f, size));
    return *fits = 0;
}

KERNEL void quantise(Job job) {
    SHARED unsigned fits, exact;
    Row row = row_of(&job);
    EACH_THREAD(t) if (!t) fits = 1;
    EACH_THREAD(t) for (unsigned at = t; at < job.width; at += TEAM_THREADS) {
        float guess = guess_at(&job, row, at);
        int symbol = is_written(row) ? round_at(&job, row, at, guess, &fits) : 0;
        THE(short, job.rows + 2 * (row.place + at)) = symbol;
        keep_known(&job, row, at, guess, symbol);
    }
    EACH_THREAD(t) if (!t) THE(unsigned, job.exact + 4 * TEAM) = exact = fits ? 0 : 1 + take_words(&job, 2 * job.width);
    if (!fits) EACH_THREAD(t) for (unsigned at = t; at < job.width; at += TEAM_THREADS) {
        THE(short, job.rows + 2 * (row.place + at)) = 0;
        keep_known(&job, row, at, guess_at(&job, row, at), 0);
        THE(float, job.words + 2 * (exact - 1) + 4 * at) = read_channel(&job, row, at);
    }
}

KERNEL void correct(Job job) {
    Row row = row_of(&job);
    int has_symbols = is_written(row) && row.step > 0.0f;
    EACH_THREAD(t) for (unsigned at = t; at < job.width; at += TEAM_THREADS)
        keep_known(&job, row, at, guess_at(&job, row, at), has_symbols ? THE(short, job.rows + 2 * (row.place + at)) : 0);
}

KERNEL void write_rows(Job job) {
    Row row = row_of(&job);
    unsigned exact = THE(unsigned, job.exact + 4 * TEAM);
    EACH_THREAD(t) for (unsigned channel = t; channel < job.width; channel += TEAM_THREADS) {
        Turn turn = turn_of(&job, row, channel);
        float value = exact ? THE(float, job.words + 2 * (exact - 1) + 4 * channel)
                            : (mapped(&job, row, channel, job.own, job.step, job.synthesis_bias) * turn.cos +
                               mapped(&job, row, turn.partner, job.own, job.step, job.synthesis_bias) * turn.sin) *
                                  unit_of(&job, channel);
        unsigned element;
        u64 address = channel_address(&job, row, channel, &element);
        if (element == F32) THE(float, address) = value;
        else THE(unsigned short, address) = round_to(element, value);
    }
}
