// From a block's pages to its symbols and back, as in `../calibrated/transform.rs` and
// `references.rs`. The products take f16 on the tensor cores, and add up in f32.
#include "job.h"

#define ROUND_UP_FROM 0.58f
#define LARGEST_RESIDUAL 2000.0f
#define LARGEST_COEFFICIENT 4096.0f
enum { WAVES = 16, WINDOW = 1024, COMPARED = 256, FULL_GAIN = 15, STRIP = 32, PART = 8 };
enum { SQUARE = 16, WARP_SQUARES = 4, TEAM_SIDE = 128, DEPTH = 32, TILE_STRIDE = DEPTH + 16 };
enum { ROW_VECTORS = DEPTH / 8, FETCHES = TEAM_SIDE * ROW_VECTORS / TEAM_THREADS };

typedef struct { unsigned group, token; u64 place; float step; } Row;

FUNCTION Row row_at(const Job *job, unsigned group, unsigned token) {
    Row row = {group, token, place_of(job, group, token), THE(float, job->steps + 4 * token)};
    return row;
}

// In a kernel that has a team for each row.
FUNCTION Row row_of(const Job *job) { return row_at(job, TEAM / job->tokens, TEAM % job->tokens); }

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

FUNCTION int has_symbols(Row row) { return is_written(row) && row.step > 0.0f; }

// From `subtract` on, the residuals take the place of the analysis's product.
FUNCTION float *residual_at(const Job *job, u64 place) { return &THE(float, job->own + 4 * place); }

typedef struct ALIGNED(16) { unsigned words[COMPARED / 32]; } Signs;

FUNCTION Signs *signs_of(const Job *job, unsigned row) { return &THE(Signs, job->signs + row * sizeof(Signs)); }

// Leaves each row's residual and its signs. Both are 0 in a row that is unwritten or travels exactly.
KERNEL void subtract(Job job) {
    SHARED unsigned fits, exact;
    Row row = row_of(&job);
    EACH_THREAD(t) if (!t) fits = has_symbols(row);
    EACH_THREAD(t) for (unsigned at = t; at < job.width; at += TEAM_THREADS) {
        float own = mapped(&job, row, at, job.own, 1.0f, job.analysis_bias), residual = own - guess_at(&job, row, at);
        if (!(fabsf(own) < LARGEST_COEFFICIENT * job.step && fabsf(residual) < LARGEST_RESIDUAL * job.step)) fits = 0;
        *residual_at(&job, row.place + at) = residual;
    }
    EACH_THREAD(t) if (!t) {
        THE(unsigned, job.exact + 4 * TEAM) = exact = fits || !is_written(row) ? 0 : 1 + take_words(&job, 2 * job.width);
        *size_of(&job, row.group, row.token) = 0;
    }
    if (!fits) EACH_THREAD(t) for (unsigned at = t; at < job.width; at += TEAM_THREADS) {
        *residual_at(&job, row.place + at) = 0.0f;
        if (exact) THE(float, job.words + 2 * (exact - 1) + 4 * at) = read_channel(&job, row, at);
    }
    EACH_THREAD(t) if (t < COMPARED / 32) {
        unsigned word = 0;
        if (32 * t < job.width) UNROLL for (unsigned at = 0; at < 32; at++)
            word = word << 1 | BITS(*residual_at(&job, row.place + 32 * t + at)) >> 31;
        signs_of(&job, TEAM)->words[t] = word;
    }
}

// A thread for each row.
KERNEL void choose_references(Job job) {
    EACH_THREAD(t) {
        unsigned index = TEAM * TEAM_THREADS + t, group = index / job.tokens, token = index % job.tokens;
        if (group >= job.groups) continue;
        unsigned first = token / WINDOW * WINDOW, end = first + WINDOW < job.tokens ? first + WINDOW : job.tokens;
        unsigned nearest = first, least = COMPARED + 1;
        Signs own = *signs_of(&job, index);
        for (unsigned wave = 0; wave < token % WAVES; wave++) for (unsigned other = first + wave; other < end; other += WAVES) {
            Signs theirs = *signs_of(&job, group * job.tokens + other);
            unsigned distance = 0;
            UNROLL for (unsigned at = 0; at < COMPARED / 32; at++) distance += __popc(own.words[at] ^ theirs.words[at]);
            if (distance < least) least = distance, nearest = other;
        }
        float products = 0.0f, squares = 0.0f;
        if (token % WAVES) for (unsigned at = 0; at < job.width && at < COMPARED; at++) {
            float theirs = *residual_at(&job, place_of(&job, group, nearest) + at);
            products += theirs * *residual_at(&job, place_of(&job, group, token) + at), squares += theirs * theirs;
        }
        unsigned gain = products > 0.0f ? fminf(products / squares * FULL_GAIN + 0.5f, FULL_GAIN) : 0.0f;
        *header_of(&job, group, token) = gain ? gain * WINDOW + nearest - first : 0;
    }
}

// Turns `PART` of a row's residuals into what the receiver has. The sender makes their symbols first.
FUNCTION void rebuild_part(const Job *job, Row row, unsigned first, int is_sender) {
    unsigned reference = *header_of(job, row.group, row.token) % (1 << REFERENCE_BITS), sizes = 0;
    u64 target = place_of(job, row.group, row.token / WINDOW * WINDOW + reference % WINDOW);
    float factor = (float)(reference / WINDOW) / FULL_GAIN;
    UNROLL for (unsigned at = first; at < first + PART; at++) {
        short *symbol = &THE(short, job->rows + 2 * (row.place + at));
        float residual = 0.0f;
        if (has_symbols(row)) {
            float expected = reference ? factor * *residual_at(job, target + at) : 0.0f;
            if (is_sender) {
                float size = (*residual_at(job, row.place + at) - expected) * (1.0f / row.step);
                *symbol = rintf(size - copysignf(ROUND_UP_FROM - 0.5f, size)), sizes += abs(*symbol);
            }
            residual = expected + *symbol * row.step;
        }
        *residual_at(job, row.place + at) = residual;
        float steps = (guess_at(job, row, at) + residual) * (1.0f / job->step);
        THE(unsigned short, job->known + 2 * (row.place + at)) =
            half_of_float(fminf(fmaxf(steps, -LARGEST_COEFFICIENT), LARGEST_COEFFICIENT));
    }
    if (sizes) atomicAdd(size_of(job, row.group, row.token), sizes);
}

// A team takes `STRIP` coefficients through the waves, which no other team reads or writes.
FUNCTION void rebuild(const Job *job, int is_sender) {
    enum { PARTS = STRIP / PART };
    unsigned group = TEAM * STRIP / job->width, first = TEAM * STRIP % job->width;
    for (unsigned wave = 0; wave < WAVES; wave++)
        EACH_THREAD(t) for (unsigned token = wave + t / PARTS * WAVES; token < job->tokens; token += TEAM_THREADS / PARTS * WAVES)
            rebuild_part(job, row_at(job, group, token), first + t % PARTS * PART, is_sender);
}

KERNEL void quantise(Job job) { rebuild(&job, 1); }
KERNEL void correct(Job job) { rebuild(&job, 0); }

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
