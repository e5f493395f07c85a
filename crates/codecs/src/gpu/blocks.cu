// Encodes blocks straight from their pages, and decodes them into theirs. `../block` has the
// formats and explains the arithmetic, which this repeats bit for bit.

enum { RAW, LOSSLESS, FP8, BY_CHANNEL = 0x10, BY_TOKEN = 0x20, BYTES = 0x30 };
enum { MAX_ROWS = 32, MAX_WIDTH = 1024, LANES = 8, RANGE_BITS = 24, ROW_THREADS = TEAM_THREADS / MAX_ROWS };
enum { TOO_LARGE = (127 + 120) << 7, REBIAS = (127 - 7) << 23, STEP_SHIFT = 20 };
#define ROUNDER 8388608.0f
#define LEAST_STEP 1e-30f
#define SMALLEST_NORMAL 0.015625f
#define SUBNORMAL_GRID 16384.0f

typedef struct {
    unsigned offset, row_stride, column_stride;
    int last_row;
    unsigned short width, rows, element, tag;
} Shape;
// Where a piece's bytes lie from `start` on, up to the next run's.
typedef struct { u64 address, start; } Run;
// `place` is where in the staged bytes its slot or its code lies.
typedef struct { Shape shape; unsigned first_run, runs, place; } Block;

// A lane's bits are sections, each with `ranges` ranges and then `pairs` pairs of values.
typedef struct { unsigned kind, bits, pair_bits, sections, ranges, pairs, section_bits, first_word, words; } Format;

typedef struct {
    Block block;
    u64 runs, rows[MAX_ROWS];
    unsigned largest, exceptions, own_exceptions[TEAM_THREADS];
    float least[TEAM_THREADS], most[TEAM_THREADS];
    // By channel or by token: the range as it is stored, and the inverse of its step.
    unsigned ranges[MAX_WIDTH];
    float factors[MAX_WIDTH];
} Team;

FUNCTION float even_of(unsigned pair) { return FLOAT(pair << 16); }
FUNCTION float odd_of(unsigned pair) { return FLOAT(pair & 0xffff0000); }
FUNCTION unsigned narrow(float value) { return (BITS(value) + 0x8000) >> 16; }
FUNCTION unsigned larger(unsigned a, unsigned b) { return a > b ? a : b; }
FUNCTION unsigned less_or_zero(unsigned a, unsigned b) { return larger(a, b) - b; }

// Pages.

FUNCTION unsigned element_bytes(const Shape *shape) { return shape->element == F32 ? 4 : 2; }

FUNCTION u64 address_of(const Team *team, unsigned offset) {
    u64 run = team->runs + team->block.first_run * sizeof(Run);
    for (unsigned left = team->block.runs; left > 1; left -= left / 2)
        if (THE(Run, run + left / 2 * sizeof(Run)).start <= offset) run += left / 2 * sizeof(Run);
    Run found = THE(Run, run);
    return found.address + (offset - found.start);
}

FUNCTION unsigned row_offset(const Shape *shape, int row) {
    return shape->offset + (row < shape->last_row ? row : shape->last_row) * shape->row_stride;
}

FUNCTION void open_block(Team *team, Launch launch) {
    EACH_THREAD(t) if (!t) {
        team->block = THE(Block, launch.list + TEAM * sizeof(Block));
        team->runs = launch.runs, team->largest = team->exceptions = 0;
    }
    const Shape *shape = &team->block.shape;
    EACH_THREAD(t) if (t < shape->rows) team->rows[t] = address_of(team, row_offset(shape, t));
}

// A row without gaps lies in one run. Keys by channel may not.
FUNCTION u64 value_address(const Team *team, unsigned row, unsigned column) {
    const Shape *shape = &team->block.shape;
    unsigned along = column * shape->column_stride;
    return shape->column_stride == element_bytes(shape) ? team->rows[row] + along
                                                        : address_of(team, row_offset(shape, row) + along);
}

FUNCTION int has_words(const Team *team, unsigned row) {
    return team->block.shape.column_stride == 2 && team->rows[row] % 4 == 0;
}

FUNCTION unsigned to_bf16(unsigned element, unsigned bits) { return element == BF16 ? bits : round_to(BF16, widen(element, bits)); }
FUNCTION unsigned from_bf16(unsigned element, unsigned bits) { return element == BF16 ? bits : round_to(element, widen(BF16, bits)); }

FUNCTION unsigned load_value(const Team *team, unsigned row, unsigned column) {
    u64 address = value_address(team, row, column);
    unsigned bits = 0;
    for (unsigned at = element_bytes(&team->block.shape); at--;) bits = bits << 8 | THE(unsigned char, address + at);
    return to_bf16(team->block.shape.element, bits);
}

FUNCTION void store_value(const Team *team, unsigned row, unsigned column, unsigned value) {
    u64 address = value_address(team, row, column);
    unsigned bits = from_bf16(team->block.shape.element, value);
    for (unsigned at = 0; at < element_bytes(&team->block.shape); at++) THE(unsigned char, address + at) = bits >> 8 * at;
}

FUNCTION unsigned load_pair(const Team *team, unsigned row, unsigned pair) {
    if (!has_words(team, row)) return load_value(team, row, 2 * pair) | load_value(team, row, 2 * pair + 1) << 16;
    unsigned word = THE(unsigned, team->rows[row] + 4 * pair), element = team->block.shape.element;
    return element == BF16 ? word : to_bf16(F16, word & 0xffff) | to_bf16(F16, word >> 16) << 16;
}

FUNCTION void store_pair(const Team *team, unsigned row, unsigned pair, unsigned even, unsigned odd) {
    unsigned element = team->block.shape.element;
    if (has_words(team, row))
        THE(unsigned, team->rows[row] + 4 * pair) = from_bf16(element, even) | from_bf16(element, odd) << 16;
    else
        store_value(team, row, 2 * pair, even), store_value(team, row, 2 * pair + 1, odd);
}

// Formats.

FUNCTION Format format_of(const Shape *shape, unsigned tag) {
    Format it;
    unsigned columns = shape->width / (2 * LANES), by_channel = (tag & 0xf0) == BY_CHANNEL;
    it.kind = tag < BY_CHANNEL ? tag : tag & 0xf0;
    it.bits = tag == RAW ? 16 : tag == LOSSLESS ? 12 : tag == FP8 ? 8 : (tag & 0xf) * (it.kind == BYTES ? 2 : 1);
    it.pair_bits = 2 * it.bits;
    it.sections = by_channel ? columns : shape->rows;
    it.pairs = by_channel ? shape->rows : columns;
    it.ranges = by_channel ? 2 : 0;
    it.section_bits = it.ranges * RANGE_BITS + it.pairs * it.pair_bits;
    it.first_word = it.kind == BY_TOKEN ? shape->rows : 0;
    it.words = it.first_word + (it.sections * it.section_bits + 31) / 32 * LANES;
    return it;
}

FUNCTION float fp8_unit(unsigned exponent) { return FLOAT((larger(exponent, 32) - 7) << 23); }

FUNCTION unsigned to_e4m3(float value) {
    float magnitude = fabsf(value);
    unsigned bits = BITS(magnitude), normal = (bits - (REBIAS - 0x7ffff) + (bits >> 20 & 1)) >> 20;
    return (magnitude < SMALLEST_NORMAL ? BITS(magnitude + SUBNORMAL_GRID) & 0xf : normal) | (BITS(value) >> 24 & 0x80);
}

FUNCTION float from_e4m3(unsigned code) {
    unsigned magnitude = code & 0x7f;
    float normal = FLOAT((magnitude << 20) + REBIAS);
    float value = normal < SMALLEST_NORMAL ? FLOAT(magnitude | BITS(SUBNORMAL_GRID)) - SUBNORMAL_GRID : normal;
    return FLOAT(BITS(value) | (code & 0x80) << 24);
}

// Of an fp8 cache, two bytes count as one value here.
FUNCTION unsigned escape_of(const Format *it) { return (1 << (it->bits / 2 - 1)) - 1; }

FUNCTION unsigned encode_byte(const Format *it, unsigned own, unsigned byte) {
    unsigned place = (byte & 0x7f) - (own & 0xff);
    return (place < escape_of(it) ? place : escape_of(it)) | (byte & 0x80) >> (8 - it->bits / 2);
}

FUNCTION unsigned decode_byte(const Format *it, unsigned own, unsigned code) {
    return (((code & escape_of(it)) + own) & 0x7f) | (code << (8 - it->bits / 2) & 0x80);
}

// The pairs that a thread takes where their order matters.
FUNCTION unsigned stretch_start(const Shape *shape, unsigned t) {
    return shape->rows * shape->width / 2 * t / TEAM_THREADS;
}

FUNCTION unsigned exceptions_before(const Team *team, unsigned t) {
    unsigned before = 0;
    while (t--) before += team->own_exceptions[t];
    return before;
}

FUNCTION float least_of(unsigned kind, unsigned range) { return FLOAT((kind == BY_CHANNEL ? range >> 8 : range) << 16); }

FUNCTION float step_of(unsigned kind, unsigned range, unsigned own) {
    return FLOAT(kind == BY_CHANNEL ? ((range & 0xff) + own) << STEP_SHIFT : range & 0xffff0000);
}

// Encoding. `own` is the scheme's part of the header.

FUNCTION void find_largest(Team *team) {
    unsigned pairs = team->block.shape.width / 2, all = team->block.shape.rows * pairs;
    EACH_THREAD(t) {
        unsigned largest = 0;
        for (unsigned at = t; at < all; at += TEAM_THREADS) {
            unsigned pair = load_pair(team, at / pairs, at % pairs);
            largest = larger(largest, larger(pair & 0x7fff, pair >> 16 & 0x7fff));
        }
        atomicMax(&team->largest, largest);
    }
}

// Counts the exceptions in a thread's stretch of the block, and stores `room` of them from `to` on.
FUNCTION unsigned scan_exceptions(const Team *team, unsigned t, unsigned lowest, u64 to, unsigned room) {
    unsigned pairs = team->block.shape.width / 2, found = 0;
    for (unsigned at = stretch_start(&team->block.shape, t); at < stretch_start(&team->block.shape, t + 1); at++) {
        unsigned pair = load_pair(team, at / pairs, at % pairs);
        for (unsigned index = 2 * at; index < 2 * at + 2; index++, pair >>= 16) {
            if ((pair & 0x7fff) >= lowest << 7) continue;
            if (found < room) THE(unsigned, to + 4 * found) = index | pair << 16;
            found++;
        }
    }
    // If the page has changed since they were counted, no earlier request's bytes may stay here.
    for (unsigned at = found; at < room; at++) THE(unsigned, to + 4 * at) = load_pair(team, 0, 0) << 16;
    return found;
}

FUNCTION unsigned count_exceptions(Team *team) {
    unsigned lowest = less_or_zero(team->largest >> 7, 15);
    EACH_THREAD(t) {
        unsigned found = team->own_exceptions[t] = scan_exceptions(team, t, lowest, 0, 0);
        if (found) atomicAdd(&team->exceptions, found);
    }
    return team->exceptions << 8 | lowest;
}

// Like `scan_exceptions`.
FUNCTION unsigned scan_escapes(const Team *team, const Format *it, unsigned t, unsigned start, u64 to, unsigned room) {
    unsigned pairs = team->block.shape.width / 2, found = 0;
    for (unsigned at = stretch_start(&team->block.shape, t); at < stretch_start(&team->block.shape, t + 1); at++) {
        unsigned bytes = load_pair(team, at / pairs, at % pairs);
        for (unsigned left = 4; left--; bytes >>= 8) {
            if ((bytes & 0x7f) - start < escape_of(it)) continue;
            if (found < room) THE(unsigned char, to + found) = bytes;
            found++;
        }
    }
    for (unsigned at = found; at < room; at++) THE(unsigned char, to + at) = 0;
    return found;
}

// Returns the rank of the best window, whose low byte has its bits and its start.
FUNCTION unsigned choose_window(Team *team) {
    unsigned pairs = team->block.shape.width / 2, sampled = (team->block.shape.rows + 3) / 4 * pairs, *counts = team->ranges;
    EACH_THREAD(magnitude) counts[magnitude] = 0;
    EACH_THREAD(t) for (unsigned at = t; at < sampled; at += TEAM_THREADS)
        for (unsigned bytes = load_pair(team, at / pairs * 4, at % pairs), left = 4; left--; bytes >>= 8) atomicAdd(&counts[bytes & 0x7f], 1);
    EACH_THREAD(start) for (unsigned bits = 6, at = start, inside = 0; bits <= 7; bits++) {
        unsigned end = start + (1 << (bits - 1)) - 1;
        if (end > 128) break;
        while (at < end) inside += counts[at++];
        atomicMax(&team->largest, (8 * inside + (8 - bits) * 4 * sampled) << 8 | (bits - 6) << 7 | (127 - start));
    }
    return team->largest;
}

FUNCTION unsigned count_escapes(Team *team, const Format *it) {
    unsigned start = 127 - (team->largest & 127);
    EACH_THREAD(t) atomicAdd(&team->exceptions, team->own_exceptions[t] = scan_escapes(team, it, t, start, 0, 0));
    return team->exceptions << 8 | start;
}

FUNCTION unsigned find_channel_ranges(Team *team, float per_step) {
    float widest = 2.0f * FLOAT(team->largest << 16) * per_step;
    unsigned round_up = (1 << STEP_SHIFT) - 1;
    unsigned lowest = larger(less_or_zero((BITS(widest) + round_up) >> STEP_SHIFT, 255), BITS(LEAST_STEP) >> STEP_SHIFT);
    EACH_THREAD(t) for (unsigned channel = t; channel < team->block.shape.width; channel += TEAM_THREADS) {
        float least = FLOAT(0x7f7fffff), most = -least;
        for (unsigned row = 0; row < team->block.shape.rows; row++) {
            float value = even_of(load_pair(team, row, channel / 2) >> channel % 2 * 16);
            least = fminf(least, value), most = fmaxf(most, value);
        }
        least += 0.0f, most += 0.0f;
        unsigned step = larger((BITS((most - least) * per_step) + round_up) >> STEP_SHIFT, lowest);
        team->ranges[channel] = BITS(least) >> 8 | (step - lowest);
        team->factors[channel] = 1.0f / FLOAT(step << STEP_SHIFT);
    }
    return lowest;
}

FUNCTION void find_token_ranges(Team *team, float per_step) {
    const Shape *shape = &team->block.shape;
    EACH_THREAD(t) if (t / ROW_THREADS < shape->rows) {
        float least = FLOAT(0x7f7fffff), most = -least;
        for (unsigned at = t % ROW_THREADS; at < shape->width / 2; at += ROW_THREADS) {
            unsigned pair = load_pair(team, t / ROW_THREADS, at);
            least = fminf(least, fminf(even_of(pair), odd_of(pair)));
            most = fmaxf(most, fmaxf(even_of(pair), odd_of(pair)));
        }
        team->least[t] = least, team->most[t] = most;
    }
    EACH_THREAD(row) if (row < shape->rows) {
        float least = FLOAT(0x7f7fffff), most = -least;
        for (unsigned t = row * ROW_THREADS; t < (row + 1) * ROW_THREADS; t++)
            least = fminf(least, team->least[t]), most = fmaxf(most, team->most[t]);
        least += 0.0f;
        unsigned step = (BITS(fmaxf((most - least) * per_step, LEAST_STEP)) + 0xffff) & 0xffff0000;
        team->ranges[row] = BITS(least) >> 16 | step;
        team->factors[row] = 1.0f / FLOAT(step);
    }
}

FUNCTION unsigned encode_value(const Team *team, const Format *it, unsigned own, unsigned group, unsigned value) {
    unsigned kind = it->kind;
    if (kind == BYTES) return encode_byte(it, own, value) | encode_byte(it, own, value >> 8) << it->bits / 2;
    if (kind == RAW) return value;
    if (kind == LOSSLESS) return less_or_zero(value & 0x7fff, (own & 0xff) << 7) | (value & 0x8000) >> 4;
    // The inverse of a power of two, without a division.
    if (kind == FP8) return to_e4m3(even_of(value) * FLOAT((254u << 23) - BITS(fp8_unit(own))));
    return BITS((even_of(value) - least_of(kind, team->ranges[group])) * team->factors[group] + ROUNDER) & 0xff;
}

// A thread makes whole words, so a field that straddles two is made twice.
FUNCTION unsigned encode_word(const Team *team, const Format *it, unsigned own, unsigned word) {
    unsigned lane = word % LANES, bit = word / LANES * 32, range_bits = it->ranges * RANGE_BITS, made = 0;
    unsigned section = bit / it->section_bits, at = bit % it->section_bits;
    unsigned field = at < range_bits ? at / RANGE_BITS : it->ranges + (at - range_bits) / it->pair_bits;
    int shift = -(int)(at < range_bits ? at % RANGE_BITS : (at - range_bits) % it->pair_bits);
    while (shift < 32 && section < it->sections) {
        unsigned code, by_channel = it->kind == BY_CHANNEL;
        if (field < it->ranges) {
            code = team->ranges[2 * (section * LANES + lane) + field];
        } else {
            unsigned row = by_channel ? field - it->ranges : section, pair = (by_channel ? section : field) * LANES + lane;
            unsigned values = load_pair(team, row, pair), group = by_channel ? 2 * pair : row;
            code = encode_value(team, it, own, group, values & 0xffff) |
                   encode_value(team, it, own, group + by_channel, values >> 16) << it->bits;
        }
        made |= shift < 0 ? code >> -shift : code << shift;
        shift += field < it->ranges ? (unsigned)RANGE_BITS : it->pair_bits;
        if (++field == it->ranges + it->pairs) field = 0, section++;
    }
    return made;
}

// Fills each block's slot with the length of its code, and then the code.
KERNEL void encode(Launch launch) {
    SHARED Team team;
    open_block(&team, launch);
    const Shape *shape = &team.block.shape;
    unsigned tag = shape->tag, raw_words = shape->rows * shape->width / 2, own = 0;
    if ((tag & 0xf0) == BYTES) tag = BYTES | (6 + (choose_window(&team) >> 7 & 1));
    else find_largest(&team);
    Format it = format_of(shape, tag);
    int fits = it.words < raw_words && (it.kind == BYTES || team.largest < TOO_LARGE);
    float per_step = 1.0f / ((1 << it.bits) - 1);
    if (fits && it.kind == LOSSLESS) own = count_exceptions(&team);
    else if (fits && it.kind == BYTES) own = count_escapes(&team, &it);
    else if (fits && it.kind == FP8) own = team.largest >> 7;
    else if (fits && it.kind == BY_CHANNEL) own = find_channel_ranges(&team, per_step);
    else if (fits && it.kind == BY_TOKEN) find_token_ranges(&team, per_step);
    unsigned exceptions = it.kind == LOSSLESS ? own >> 8 : it.kind == BYTES ? ((own >> 8) + 3) / 4 : 0;
    if (!fits || it.words + exceptions > raw_words) own = exceptions = 0, it = format_of(shape, tag = RAW);

    u64 slot = launch.staged + team.block.place, body = slot + 8;
    EACH_THREAD(t) {
        if (!t) THE(unsigned, slot) = 4 * (1 + it.words + exceptions), THE(unsigned, slot + 4) = own << 8 | tag;
        for (unsigned word = t; word < it.words; word += TEAM_THREADS)
            THE(unsigned, body + 4 * word) =
                word < it.first_word ? team.ranges[word] : encode_word(&team, &it, own, word - it.first_word);
        u64 rest = body + 4 * it.words;
        unsigned count = exceptions ? team.own_exceptions[t] : 0;
        if (count && it.kind == LOSSLESS) scan_exceptions(&team, t, own & 0xff, rest + 4 * exceptions_before(&team, t), count);
        if (count && it.kind == BYTES) scan_escapes(&team, &it, t, own & 0xff, rest + exceptions_before(&team, t), count);
        if (it.kind == BYTES && (own >> 8) + t < 4 * exceptions) THE(unsigned char, rest + (own >> 8) + t) = 0;
    }
}

// Decoding.

FUNCTION unsigned read_field(u64 lane, unsigned bit, unsigned bits) {
    u64 at = lane + bit / 32 * LANES * 4, field = THE(unsigned, at);
    if (bit % 32 + bits > 32) field |= (u64)THE(unsigned, at + LANES * 4) << 32;
    return field >> bit % 32 & ((1ull << bits) - 1);
}

FUNCTION unsigned decode_value(unsigned kind, unsigned own, unsigned range, unsigned code) {
    if (kind == RAW) return code;
    if (kind == LOSSLESS) return ((code & 0x7ff) + ((own & 0xff) << 7)) | (code & 0x800) << 4;
    if (kind == FP8) return narrow(from_e4m3(code) * fp8_unit(own & 0xff));
    return narrow(fmaf(code, step_of(kind, range, own), least_of(kind, range)));
}

// Decodes a thread's stretch if `escapes` is not 0, and returns how many escapes it has.
FUNCTION unsigned decode_bytes(const Team *team, const Format *it, unsigned t, unsigned own, u64 body, u64 escapes) {
    unsigned pairs = team->block.shape.width / 2, found = 0;
    u64 end = body + 4 * (it->words + ((own >> 8) + 3) / 4);
    for (unsigned at = stretch_start(&team->block.shape, t); at < stretch_start(&team->block.shape, t + 1); at++) {
        unsigned codes = read_field(body + 4 * (at % LANES), at / LANES * it->pair_bits, it->pair_bits), bytes = 0;
        for (unsigned shift = 0; shift < 32; shift += 8, codes >>= it->bits / 2) {
            unsigned byte = decode_byte(it, own, codes), is_escape = (codes & escape_of(it)) == escape_of(it);
            if (is_escape && escapes) byte = escapes + found < end ? THE(unsigned char, escapes + found) : 0;
            bytes |= byte << shift, found += is_escape;
        }
        if (escapes) store_pair(team, at / pairs, at % pairs, bytes & 0xffff, bytes >> 16);
    }
    return found;
}

// The host has checked each block's header, its length and its exceptions.
KERNEL void decode(Launch launch) {
    SHARED Team team;
    open_block(&team, launch);
    const Shape *shape = &team.block.shape;
    u64 body = launch.staged + team.block.place + 4;
    unsigned header = THE(unsigned, body - 4), own = header >> 8, pairs = shape->width / 2;
    Format it = format_of(shape, header & 0xff);
    if (it.kind == BYTES) {
        EACH_THREAD(t) team.own_exceptions[t] = decode_bytes(&team, &it, t, own, body, 0);
        EACH_THREAD(t) decode_bytes(&team, &it, t, own, body, body + 4 * it.words + exceptions_before(&team, t));
        return;
    }
    EACH_THREAD(t) for (unsigned at = t; at < shape->rows * pairs; at += TEAM_THREADS) {
        unsigned row = at / pairs, pair = at % pairs, even = 0, odd = 0;
        unsigned bit = (at / LANES) * it.pair_bits;
        u64 lane = body + 4 * (it.first_word + pair % LANES);
        if (it.kind == BY_TOKEN) even = odd = THE(unsigned, body + 4 * row);
        if (it.kind == BY_CHANNEL) {
            bit = pair / LANES * it.section_bits;
            even = read_field(lane, bit, RANGE_BITS), odd = read_field(lane, bit + RANGE_BITS, RANGE_BITS);
            bit += 2 * RANGE_BITS + row * it.pair_bits;
        }
        unsigned codes = read_field(lane, bit, it.pair_bits);
        store_pair(&team, row, pair, decode_value(it.kind, own, even, codes & ((1 << it.bits) - 1)),
                   decode_value(it.kind, own, odd, codes >> it.bits));
    }
    if (it.kind == LOSSLESS && own >> 8) EACH_THREAD(t) for (unsigned at = t; at < own >> 8; at += TEAM_THREADS) {
        unsigned exception = THE(unsigned, body + 4 * (it.words + at)), index = exception & 0xffff;
        store_value(&team, index / shape->width, index % shape->width, exception >> 16);
    }
}
