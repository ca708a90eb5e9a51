// A row's arithmetic must not depend on the rows beside it, nor on where its keys lie in the block. So every score adds
// its products in one order, the values are added key by key, and the weights are summed as integers.

#include "attention/block.h"

#include <algorithm>
#include <type_traits>

#include "simd.h"

namespace attention {
namespace {

using namespace simd;

constexpr int QUADS = LANES / 4;
// Both products keep four vectors of sums for each row in registers.
constexpr int REGISTER_ROWS = REGISTERS == 32 ? 6 : 3;
// Keys and values are unpacked this many floats at a time, which leaves half of the first-level cache to the rest.
constexpr int UNPACKED_FLOATS = 4096;
// With no more rows than this, memory is the limit, and short runs keep it busy while the rows are computed.
constexpr int FEW_ROWS = 16;

// Each format reads one of ggml's blocks of `SIZE` numbers in `BYTES` bytes.

struct F16 {
    static constexpr int SIZE = 16, BYTES = 32;
    const uint16_t* halves;
    static INLINE F16 at(const char* block) { return {(const uint16_t*)block}; }
    INLINE Floats load(int i) const { return load_halves(halves + i); }
};

struct Q8_0 {
    static constexpr int SIZE = 32, BYTES = 34;
    Floats scale;
    const int8_t* bytes;
    static INLINE Q8_0 at(const char* block) { return {splat(from_half(*(const uint16_t*)block)), (const int8_t*)block + 2}; }
    INLINE Floats load(int i) const { return load_bytes(bytes + i) * scale; }
};

struct Q4_0 {
    static constexpr int SIZE = 32, BYTES = 18;
    Floats scale, offset;
    const uint8_t* bytes;
    static INLINE Q4_0 at(const char* block) {
        const Floats scale = splat(from_half(*(const uint16_t*)block));
        return {scale, scale * splat(-8), (const uint8_t*)block + 2};
    }
    INLINE Floats load(int i) const {
        return fma(i < 16 ? load_nibbles<0>(bytes + i) : load_nibbles<4>(bytes + i - 16), scale, offset);
    }
};

template <class Function>
INLINE void with_format(Format format, Function function) {
    format == Format::F16 ? function(F16{}) : format == Format::Q8_0 ? function(Q8_0{}) : function(Q4_0{});
}

// One KV head's keys or values in consecutive cells of a block.
struct Run {
    const char* data;
    size_t cell_stride;
    const int32_t* cells;
    int count;

    INLINE const char* operator[](int i) const { return data + cells[i] * cell_stride; }
};

Run run_of(const Cache& cache, int kv_head, const Block& block, int first, int most) {
    const int count = std::min(most, int(block.cells.size()) - first);
    return {cache.data + kv_head * cache.head_stride, cache.cell_stride, block.cells.data() + first, count};
}

// Where to prefetch from while a run is unpacked: the run that will be unpacked next for this head.
struct Ahead {
    Run run;
    int bytes;

    INLINE void prefetch(int i) const {
        if (i >= run.count) return;
        const char* row = run[i];
        for (int offset = 0; offset < bytes; offset += 64) simd::prefetch(row + offset);
    }
};

int head_bytes(const Cache& cache) {
    int bytes = 0;
    with_format(cache.format, [&](auto format) { bytes = cache.head_size / format.SIZE * format.BYTES; });
    return bytes;
}

// Unpacks keys for `score`. Each `LANES` keys become four vectors for every four dimensions, and quad q of vector i
// holds those dimensions of key 4q + i.
template <class Reader>
void unpack_keys(Run keys, int head_size, Ahead ahead, float* unpacked) {
    for (int first = 0; first < keys.count; first += LANES)
        for (int i = 0; i < 4; i++) {
            const char* rows[QUADS];
            UNROLL for (int q = 0; q < QUADS; q++) rows[q] = keys[first + 4 * q + i], ahead.prefetch(first + i * QUADS + q);
            float* to = unpacked + first * head_size + i * LANES;
            for (int d = 0, offset = 0; d < head_size; d += Reader::SIZE, offset += Reader::BYTES) {
                Reader readers[QUADS];
                UNROLL for (int q = 0; q < QUADS; q++) readers[q] = Reader::at(rows[q] + offset);
                UNROLL for (int at = 0; at < Reader::SIZE; at += LANES) {
                    Floats vectors[QUADS];
                    UNROLL for (int q = 0; q < QUADS; q++) vectors[q] = readers[q].load(at);
                    transpose_quads(vectors);
                    UNROLL for (int q = 0; q < QUADS; q++) store(to, vectors[q]), to += 4 * LANES;
                }
            }
        }
}

template <class Reader>
void unpack_values(Run values, int head_size, Ahead ahead, float* unpacked) {
    for (int i = 0; i < values.count; i++) {
        ahead.prefetch(i);
        const char* row = values[i];
        for (int d = 0; d < head_size; d += Reader::SIZE, row += Reader::BYTES) {
            const Reader reader = Reader::at(row);
            UNROLL for (int at = 0; at < Reader::SIZE; at += LANES) store(unpacked, reader.load(at)), unpacked += LANES;
        }
    }
}

// Writes the dot products of the rows' queries with the unpacked keys from `first` on.
template <int ROWS>
void score(const Row* rows, const float* keys, int head_size, int first, int count) {
    const float* queries[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) queries[r] = rows[r].query;
    for (int key = first; key < first + count; key += LANES) {
        Floats sums[ROWS][4];
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int i = 0; i < 4; i++) sums[r][i] = splat(0);
        for (ptrdiff_t d = 0; d < head_size; d += 4, keys += 4 * LANES) {
            Floats quads[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) quads[r] = splat_quad(queries[r] + d);
            UNROLL for (int i = 0; i < 4; i++) {
                const Floats k = load(keys + i * LANES);
                UNROLL for (int r = 0; r < ROWS; r++) sums[r][i] = fma(quads[r], k, sums[r][i]);
            }
        }
        UNROLL for (int r = 0; r < ROWS; r++) store(rows[r].scores + key, sum_quads(sums[r]));
    }
}

// Turns a row's dot products into weights, and writes the largest score and the weights' sum to its partial.
void softmax(const Problem& problem, Row row, int keys) {
    Floats scale = splat(problem.scale * LOG2_E), top = splat(-INFINITY);
    if (problem.soft_cap) {
        const Floats inner = splat(2 * LOG2_E * problem.scale / problem.soft_cap), zero = splat(0), one = splat(1);
        for (int key = 0; key < keys; key += LANES) {
            const Floats power = exp2(zero - max(splat(-64), zero - load(row.scores + key) * inner));
            store(row.scores + key, (power - one) / (power + one));
        }
        scale = splat(problem.soft_cap * LOG2_E);
    }
    for (int key = 0; key < keys; key += LANES) {
        const Floats scores = fma(load(row.scores + key), scale, load(row.biases + key));
        store(row.scores + key, scores);
        top = max(top, scores);
    }
    const float top_score = largest(top);
    // The bits of 1 + weight are those of 1, plus the weight in units of 2^-23. A segment's weights fit in 32 bits.
    Floats total = splat(0);
    for (int key = 0; key < keys; key += LANES) {
        const Floats weights = exp2(load(row.scores + key) - splat(top_score));
        store(row.scores + key, weights);
        total = add_bits(total, weights + splat(1));
    }
    uint32_t lanes[LANES], units = 0u - uint32_t(keys) * 0x3F800000u;
    std::memcpy(lanes, &total, sizeof lanes);
    for (uint32_t lane : lanes) units += lane;
    row.partial[problem.values.head_size] = top_score;
    row.partial[problem.values.head_size + 1] = float(units) * 0x1p-23f;
}

// Adds the weighted values from `first` on to `VECTORS` vectors of the rows' partials, from dimension `d` on.
template <int ROWS, int VECTORS>
INLINE void weigh_dimensions(const Row* rows, const float* values, int head_size, int first, int count, int d) {
    Floats sums[ROWS][VECTORS];
    const float* weights[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) {
        weights[r] = rows[r].scores + first;
        UNROLL for (int i = 0; i < VECTORS; i++) sums[r][i] = load(rows[r].partial + d + i * LANES);
    }
    values += d;
    for (ptrdiff_t key = 0; key < count; key++, values += head_size) {
        Floats splats[ROWS];
        UNROLL for (int r = 0; r < ROWS; r++) splats[r] = splat(weights[r][key]);
        UNROLL for (int i = 0; i < VECTORS; i++) {
            const Floats v = load(values + i * LANES);
            UNROLL for (int r = 0; r < ROWS; r++) sums[r][i] = fma(splats[r], v, sums[r][i]);
        }
    }
    UNROLL for (int r = 0; r < ROWS; r++)
        UNROLL for (int i = 0; i < VECTORS; i++) store(rows[r].partial + d + i * LANES, sums[r][i]);
}

template <int ROWS>
void weigh(const Row* rows, const float* values, int head_size, int first, int count) {
    int d = 0;
    for (; d + 4 * LANES <= head_size; d += 4 * LANES) weigh_dimensions<ROWS, 4>(rows, values, head_size, first, count, d);
    for (; d < head_size; d += LANES) weigh_dimensions<ROWS, 1>(rows, values, head_size, first, count, d);
}

// Calls `function` with as many rows at a time as the registers hold, and with their number as a constant.
template <int ROWS = REGISTER_ROWS, class Function>
INLINE void for_register_rows(const Row* rows, int count, Function function) {
    // One row alone would wait for its own sums, so the last rows are shared out more evenly.
    for (; count >= ROWS && (count != ROWS + 1 || ROWS < 3); rows += ROWS, count -= ROWS)
        function(rows, std::integral_constant<int, ROWS>{});
    if constexpr (ROWS > 1) for_register_rows<ROWS - 1>(rows, count, function);
}

int run_keys(const Cache& cache, int rows) {
    const int fitting = UNPACKED_FLOATS / cache.head_size / BLOCK_KEYS_MULTIPLE * BLOCK_KEYS_MULTIPLE;
    return rows <= FEW_ROWS ? BLOCK_KEYS_MULTIPLE : std::max(fitting, BLOCK_KEYS_MULTIPLE);
}

}  // namespace

void attend(const Problem& problem, const Block& block, Heads heads, Partials partials, Scratch& scratch) {
    static constexpr float NO_BIASES[MAX_BLOCK_KEYS] = {};
    const Cache &k = problem.keys, &v = problem.values;
    const int keys = int(block.cells.size()), tokens = int(block.tokens.size());
    const int members = std::min(heads.count, problem.group_size()), kv_heads = heads.count / members;
    const int first_kv_head = heads.first / problem.group_size(), head_rows = tokens * members;

    // The rows of each KV head lie together.
    scratch.rows.resize(size_t(kv_heads) * head_rows);
    Row* next = scratch.rows.data();
    float* scores = scratch.scores.reserve(scratch.rows.size() * MAX_BLOCK_KEYS);
    for (int first = heads.first; first < heads.first + heads.count; first += members)
        for (int i = 0; i < tokens; i++)
            for (int head = first; head < first + members; head++, scores += MAX_BLOCK_KEYS) {
                const float* biases = block.biases.empty() ? NO_BIASES : &block.biases[i * keys];
                *next++ = {problem.query(block.tokens[i], head), biases, scores, partials.at(i, head)};
            }

    // A cell's heads are neighbors in memory, so the heads take turns on each run of cells.
    const int key_run = run_keys(k, head_rows), value_run = run_keys(v, head_rows);
    const int key_bytes = head_bytes(k), value_bytes = head_bytes(v);
    float* unpacked = scratch.unpacked.reserve(std::max(key_run * k.head_size, value_run * v.head_size));
    for (int first = 0; first < keys; first += key_run)
        for (int h = 0; h < kv_heads; h++) {
            const int kv_head = first_kv_head + h;
            const Run run = run_of(k, kv_head, block, first, key_run);
            const Ahead ahead = first + key_run < keys
                                    ? Ahead{run_of(k, kv_head, block, first + key_run, key_run), key_bytes}
                                    : Ahead{run_of(v, kv_head, block, 0, value_run), value_bytes};
            with_format(k.format, [&](auto format) { unpack_keys<decltype(format)>(run, k.head_size, ahead, unpacked); });
            for_register_rows(&scratch.rows[h * head_rows], head_rows, [&](const Row* rows, auto count) {
                score<decltype(count)::value>(rows, unpacked, k.head_size, first, run.count);
            });
        }
    for (const Row& row : scratch.rows) {
        softmax(problem, row, keys);
        std::fill_n(row.partial, v.head_size, 0.f);
    }
    for (int first = 0; first < keys; first += value_run)
        for (int h = 0; h < kv_heads; h++) {
            const int kv_head = first_kv_head + h;
            const Run run = run_of(v, kv_head, block, first, value_run);
            const Ahead ahead{run_of(v, kv_head, block, first + run.count, value_run), value_bytes};
            with_format(v.format, [&](auto format) { unpack_values<decltype(format)>(run, v.head_size, ahead, unpacked); });
            for_register_rows(&scratch.rows[h * head_rows], head_rows, [&](const Row* rows, auto count) {
                weigh<decltype(count)::value>(rows, unpacked, v.head_size, first, run.count);
            });
        }
}

}  // namespace attention
