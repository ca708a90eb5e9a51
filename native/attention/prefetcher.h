#pragma once

#include <algorithm>

#include "attention/formats.h"
#include "attention/plan.h"

namespace attention {

// Reads a block's keys and then its values into the processor's caches, a little ahead of the arithmetic.
//
// The processor cannot foresee a list of cells, and stalls on a burst of prefetches. So the products report their
// progress, and a cache line is asked for each time that they have done one line's worth of multiply-adds.
class Prefetcher {
public:
    Prefetcher(const Problem& problem, const Block& block, int first_kv_head, int kv_heads)
        : problem(problem), cells(block.cells.data()), count(int(block.cells.size())), first_kv_head(first_kv_head),
          kv_heads(kv_heads) {}

    // Sets the pace for products of this many rows with a cache.
    void pace(const Cache& cache, int rows) { work_per_line = rows * cache.head_size * LINE_BYTES / head_bytes(cache); }

    // Gets this many cells further ahead.
    void lead(int lead_cells) {
        for (const int goal = std::min(next_cell + lead_cells, 2 * count); next_cell < goal;)
            for (open_next_cell(); line < end; line += LINE_BYTES) prefetch((const char*)line);
    }

    INLINE void progress(int multiply_adds) {
        int left = work + multiply_adds;
        uintptr_t at = line;
        for (; left >= work_per_line; left -= work_per_line, at += LINE_BYTES) {
            if (at >= end) {
                if (next_cell == 2 * count) return;
                open_next_cell();
                at = line;
            }
            prefetch((const char*)at);
        }
        work = left, line = at;
    }

private:
    static constexpr int LINE_BYTES = 64;

    INLINE void open_next_cell() {
        const bool is_key = next_cell < count;
        const Cache& cache = is_key ? problem.keys : problem.values;
        const int32_t cell = cells[is_key ? next_cell : next_cell - count];
        line = uintptr_t(cache.data) + cell * cache.cell_stride + first_kv_head * cache.head_stride;
        end = line + (kv_heads - 1) * cache.head_stride + (is_key ? key_bytes : value_bytes);
        next_cell++;
    }

    const Problem& problem;
    const int32_t* cells;
    const int count, first_kv_head, kv_heads;
    const int key_bytes = head_bytes(problem.keys), value_bytes = head_bytes(problem.values);
    int next_cell = 0;  // It counts through the cells twice: for their keys, and for their values.
    int work = 0, work_per_line = 1;
    uintptr_t line = 0, end = 0;
};

}  // namespace attention
