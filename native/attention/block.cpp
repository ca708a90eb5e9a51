// Few rows read the keys and values where they are stored. Many rows share a run that is unpacked to floats.
//
// A row's arithmetic must not depend on the rows beside it, nor on where its keys lie in the block. So on both paths
// lane i of a quad sums every fourth product of a score, the values are added key by key, and the weights are summed
// as integers.

#include "attention/block.h"

#include <algorithm>
#include <type_traits>

#include "attention/formats.h"
#include "attention/prefetcher.h"

namespace attention {
namespace {

constexpr int QUADS = LANES / 4;
// The vectors of sums that a product keeps in registers, and the rows that it takes at once.
constexpr int SUMS = REGISTERS * 3 / 4, UNPACKED_ROWS = SUMS / 4, STORED_ROWS = REGISTERS / 4;
// A run of this many floats leaves half of the first-level cache to the rest.
constexpr int UNPACKED_FLOATS = 4096;
// From this many rows on, unpacking pays.
constexpr int MIN_UNPACKED_ROWS = 2 * STORED_ROWS + 1;

// One KV head's keys or values in consecutive cells of a block, as they are stored.
struct StoredRun {
    const char* data;
    const size_t* offsets;
    INLINE const char* operator[](ptrdiff_t key) const { return data + offsets[key]; }
};

struct UnpackedRun {
    const char* data;
    size_t stride;
    INLINE const char* operator[](ptrdiff_t key) const { return data + key * stride; }
};

// The part of a block that a product covers.
struct Span {
    int first_key, keys, head_size;
};

// Loads `LANES` dimensions of `QUADS` keys, so that vector q has the dimensions' quad q of every key.
template <class Reader>
INLINE void load_quads(const Reader (&keys)[QUADS], int at, Floats (&vectors)[QUADS]) {
    UNROLL for (int q = 0; q < QUADS; q++) vectors[q] = keys[q].load(at);
    transpose_quads(vectors);
}

// Writes the dot products of the rows' queries with stored keys. Quad q of a row's sum i belongs to key 4q + i.
template <class Reader, int ROWS>
NOINLINE void score_stored(const Row* rows, StoredRun keys, Span span, Prefetcher& ahead) {
    constexpr int AT_ONCE = ROWS * 4 <= REGISTERS / 2 ? 4 : 2;
    for (int key = 0; key < span.keys; key += LANES) {
        Floats done[ROWS][4];
        for (int first = 0; first < 4; first += AT_ONCE) {
            ahead.progress(ROWS * AT_ONCE * QUADS * span.head_size);
            Floats sums[ROWS][AT_ONCE];
            UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int i = 0; i < AT_ONCE; i++) sums[r][i] = splat(0);
            for (ptrdiff_t d = 0, offset = 0; d < span.head_size; d += Reader::SIZE, offset += Reader::BYTES) {
                Reader readers[AT_ONCE][QUADS];
                UNROLL for (int i = 0; i < AT_ONCE; i++)
                    UNROLL for (int q = 0; q < QUADS; q++)
                        readers[i][q] = Reader::at(keys[key + 4 * q + first + i] + offset);
                UNROLL for (int at = 0; at < Reader::SIZE; at += LANES) {
                    Floats k[AT_ONCE][QUADS];
                    UNROLL for (int i = 0; i < AT_ONCE; i++) load_quads(readers[i], at, k[i]);
                    UNROLL for (int q = 0; q < QUADS; q++)
                        UNROLL for (int r = 0; r < ROWS; r++) {
                            const Floats query = splat_quad(rows[r].query + d + at + 4 * q);
                            UNROLL for (int i = 0; i < AT_ONCE; i++) sums[r][i] = fma(query, k[i][q], sums[r][i]);
                        }
                }
            }
            UNROLL for (int r = 0; r < ROWS; r++)
                UNROLL for (int i = 0; i < AT_ONCE; i++) done[r][first + i] = sums[r][i];
        }
        UNROLL for (int r = 0; r < ROWS; r++) store(rows[r].scores + span.first_key + key, sum_quads(done[r]));
    }
}

// Unpacks keys in the order in which `score_unpacked` reads them: for each `LANES` keys, four vectors a quad.
template <class Reader>
NOINLINE void unpack_keys(StoredRun keys, Span span, float* unpacked) {
    for (int key = 0; key < span.keys; key += LANES)
        for (int i = 0; i < 4; i++) {
            float* to = unpacked + key * span.head_size + i * LANES;
            const char* blocks[QUADS];
            UNROLL for (int q = 0; q < QUADS; q++) blocks[q] = keys[key + 4 * q + i];
            for (int d = 0; d < span.head_size; d += Reader::SIZE) {
                Reader readers[QUADS];
                UNROLL for (int q = 0; q < QUADS; q++) readers[q] = Reader::at(blocks[q]), blocks[q] += Reader::BYTES;
                UNROLL for (int at = 0; at < Reader::SIZE; at += LANES) {
                    Floats vectors[QUADS];
                    load_quads(readers, at, vectors);
                    UNROLL for (int q = 0; q < QUADS; q++) store(to, vectors[q]), to += 4 * LANES;
                }
            }
        }
}

template <int ROWS>
NOINLINE void score_unpacked(const Row* rows, const float* keys, Span span, Prefetcher& ahead) {
    ahead.progress(ROWS * span.keys * span.head_size);
    const float* queries[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) queries[r] = rows[r].query;
    for (int key = span.first_key; key < span.first_key + span.keys; key += LANES) {
        Floats sums[ROWS][4];
        UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int i = 0; i < 4; i++) sums[r][i] = splat(0);
        for (ptrdiff_t d = 0; d < span.head_size; d += 4, keys += 4 * LANES) {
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
NOINLINE void softmax(const Problem& problem, Row row, int keys) {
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

template <class Reader>
NOINLINE void unpack_values(StoredRun values, Span span, float* unpacked) {
    for (int key = 0; key < span.keys; key++) {
        const char* block = values[key];
        for (int d = 0; d < span.head_size; d += Reader::SIZE, block += Reader::BYTES) {
            const Reader reader = Reader::at(block);
            UNROLL for (int at = 0; at < Reader::SIZE; at += LANES) store(unpacked, reader.load(at)), unpacked += LANES;
        }
    }
}

// Adds the weighted values to the rows' partials, in `DIMENSIONS` dimensions from `d` on, `VECTORS` vectors at a time.
template <class Reader, int ROWS, int VECTORS, int DIMENSIONS, class Run>
INLINE void weigh_dimensions(const Row* rows, Run values, Span span, int d, Prefetcher& ahead) {
    const float* weights[ROWS];
    UNROLL for (int r = 0; r < ROWS; r++) weights[r] = rows[r].scores + span.first_key;
    values.data += d / Reader::SIZE * Reader::BYTES;
    UNROLL for (int start = 0; start < DIMENSIONS; start += VECTORS * LANES) {
        ahead.progress(ROWS * span.keys * VECTORS * LANES);
        Floats sums[ROWS][VECTORS];
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int i = 0; i < VECTORS; i++) sums[r][i] = load(rows[r].partial + d + start + i * LANES);
        for (ptrdiff_t key = 0; key < span.keys; key++) {
            const char* value = values[key];
            Floats splats[ROWS];
            UNROLL for (int r = 0; r < ROWS; r++) splats[r] = splat(weights[r][key]);
            UNROLL for (int i = 0; i < VECTORS; i++) {
                const int at = start + i * LANES;
                const Floats v = Reader::at(value + at / Reader::SIZE * Reader::BYTES).load(at % Reader::SIZE);
                UNROLL for (int r = 0; r < ROWS; r++) sums[r][i] = fma(splats[r], v, sums[r][i]);
            }
        }
        UNROLL for (int r = 0; r < ROWS; r++)
            UNROLL for (int i = 0; i < VECTORS; i++) store(rows[r].partial + d + start + i * LANES, sums[r][i]);
    }
}

// Adds the weighted values to the rows' partials.
template <class Reader, int ROWS, class Run>
NOINLINE void weigh(const Row* rows, Run values, Span span, Prefetcher& ahead) {
    constexpr int VECTORS = ROWS * 8 <= SUMS ? 8 : ROWS * 4 <= SUMS ? 4 : 2;
    constexpr int STEP = std::max(VECTORS * LANES, Reader::SIZE);
    int d = 0;
    for (; d + STEP <= span.head_size; d += STEP)
        weigh_dimensions<Reader, ROWS, VECTORS, STEP>(rows, values, span, d, ahead);
    if constexpr (STEP > Reader::SIZE)
        for (; d < span.head_size; d += Reader::SIZE)
            weigh_dimensions<Reader, ROWS, Reader::SIZE / LANES, Reader::SIZE>(rows, values, span, d, ahead);
}

// Calls `function` with up to `ROWS` rows at a time, and with their number as a constant.
template <int ROWS, class Function>
INLINE void for_rows(const Row* rows, int count, Function function) {
    // One row alone would wait for its own sums, so the last rows are shared out more evenly.
    for (; count >= ROWS && (count != ROWS + 1 || ROWS < 3); rows += ROWS, count -= ROWS)
        function(rows, std::integral_constant<int, ROWS>{});
    if constexpr (ROWS > 1) for_rows<ROWS - 1>(rows, count, function);
}

// One call of `attend`.
struct Task {
    const Block& block;
    Scratch& scratch;
    int first_kv_head, kv_heads, head_rows;
    Prefetcher ahead;

    bool unpacks() const { return head_rows >= MIN_UNPACKED_ROWS; }

    int run_keys(const Cache& cache) const {
        const int fitting = UNPACKED_FLOATS / cache.head_size / BLOCK_KEYS_MULTIPLE;
        return (unpacks() ? std::max(fitting, 1) : 1) * BLOCK_KEYS_MULTIPLE;
    }

    // Calls `product` for each run of the cache. A cell's heads are neighbors in memory, so they take turns on a run.
    template <class Product>
    void for_runs(const Cache& cache, Product product) {
        const int keys = int(block.cells.size()), step = run_keys(cache);
        size_t offsets[MAX_BLOCK_KEYS];
        for (int key = 0; key < keys; key++) offsets[key] = block.cells[key] * cache.cell_stride;
        float* unpacked = unpacks() ? scratch.unpacked.reserve(step * cache.head_size) : nullptr;
        ahead.pace(cache, head_rows);
        with_format(cache.format, [&](auto reader) {
            for (int first = 0; first < keys; first += step)
                for (int h = 0; h < kv_heads; h++) {
                    const StoredRun run{cache.data + (first_kv_head + h) * cache.head_stride, offsets + first};
                    const Span span{first, std::min(step, keys - first), cache.head_size};
                    product(reader, &scratch.rows[h * head_rows], run, span, unpacked);
                }
        });
    }

    void score_keys(const Cache& keys) {
        ahead.lead(run_keys(keys));
        for_runs(keys, [&](auto reader, const Row* all, StoredRun run, Span span, float* unpacked) {
            using Reader = decltype(reader);
            if (!unpacked)
                return for_rows<STORED_ROWS>(all, head_rows, [&](const Row* rows, auto count) {
                    score_stored<Reader, decltype(count)::value>(rows, run, span, ahead);
                });
            unpack_keys<Reader>(run, span, unpacked);
            for_rows<UNPACKED_ROWS>(all, head_rows, [&](const Row* rows, auto count) {
                score_unpacked<decltype(count)::value>(rows, unpacked, span, ahead);
            });
        });
    }

    void weigh_values(const Cache& values) {
        for_runs(values, [&](auto reader, const Row* all, StoredRun run, Span span, float* unpacked) {
            using Reader = decltype(reader);
            if (!unpacked)
                return for_rows<STORED_ROWS>(all, head_rows, [&](const Row* rows, auto count) {
                    weigh<Reader, decltype(count)::value>(rows, run, span, ahead);
                });
            unpack_values<Reader>(run, span, unpacked);
            const UnpackedRun floats{(const char*)unpacked, span.head_size * sizeof(float)};
            for_rows<UNPACKED_ROWS>(all, head_rows, [&](const Row* rows, auto count) {
                weigh<F32, decltype(count)::value>(rows, floats, span, ahead);
            });
        });
    }
};

}  // namespace

void attend(const Problem& problem, const Block& block, Heads heads, Partials partials, Scratch& scratch) {
    static constexpr float NO_BIASES[MAX_BLOCK_KEYS] = {};
    const int keys = int(block.cells.size()), tokens = int(block.tokens.size());
    const int members = std::min(heads.count, problem.group_size());
    const int first_kv_head = heads.first / problem.group_size(), kv_heads = heads.count / members;

    // The rows of each KV head lie together.
    scratch.rows.resize(size_t(tokens) * heads.count);
    Row* next = scratch.rows.data();
    float* scores = scratch.scores.reserve(scratch.rows.size() * MAX_BLOCK_KEYS);
    for (int first = heads.first; first < heads.first + heads.count; first += members)
        for (int i = 0; i < tokens; i++)
            for (int head = first; head < first + members; head++, scores += MAX_BLOCK_KEYS) {
                const float* biases = block.biases.empty() ? NO_BIASES : &block.biases[i * keys];
                *next++ = {problem.query(block.tokens[i], head), biases, scores, partials.at(i, head)};
            }

    Task task{block, scratch, first_kv_head, kv_heads, tokens * members, {problem, block, first_kv_head, kv_heads}};
    task.score_keys(problem.keys);
    for (const Row& row : scratch.rows) {
        softmax(problem, row, keys);
        std::fill_n(row.partial, problem.values.head_size, 0.f);
    }
    task.weigh_values(problem.values);
}

}  // namespace attention
