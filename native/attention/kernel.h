// Blocked attention for a batch of any shape, on threads that the caller provides.
//
// A token's output depends only on its query, and on the keys and values that it sees, in their order. It is the same
// to the last bit whatever else is in the batch, wherever its cells lie, and however many threads there are. That holds
// because its segments (plan.h) are each computed alone (block.h), and are then always folded together in order.
#pragma once

#include <atomic>
#include <vector>

#include "attention/block.h"
#include "barrier.h"

namespace attention {

// The working memory of the threads of one context.
class Kernel {
public:
    // Computes a share of the problem. All the threads must call this together, and return before any calls it again.
    //
    // Masks with the same identity must be equal, until `forget_masks`. A model's layers then share a plan.
    void run(const Problem& problem, int thread, int threads);

    void forget_masks() { plans.clear(); }

private:
    // The largest score so far of one token's head, and the sum of its weights relative to that.
    struct Total {
        float top_score, weight;
    };

    void prepare(const Problem& problem, int threads);
    Heads heads_of(const Problem& problem, int share) const;
    void compute_tile(const Problem& problem, const Tile& tile, Heads heads, Scratch& scratch);
    Partials stored_partials(const Problem& problem, const Block& block) const;

    std::vector<std::pair<Mask, Plan>> plans;
    const Plan* plan = nullptr;
    int share_heads = 0, shares = 0;  // A task takes one share of the query heads.
    bool splits_keys = false;         // Whether a task is one block, whose partials are stored, or a whole tile.
    Buffer partials_buffer;
    float* partials = nullptr;
    std::vector<Scratch> scratches;
    Barrier barrier;
    alignas(64) std::atomic<int> next_task{0};
};

}  // namespace attention
