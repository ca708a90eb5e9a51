#include "attention/kernel.h"

#include <algorithm>

#include "simd.h"

namespace attention {
namespace {

using namespace simd;

// A model has at most a mask for its sliding windows and one for its other layers, or else a new one in each layer.
constexpr size_t KEPT_PLANS = 2;
// The scores of this many rows stay in the second-level cache.
constexpr int TASK_ROWS = 192;
// With this many tasks for each thread, the threads finish at about the same time.
constexpr int TASKS_PER_THREAD = 4;
constexpr size_t MAX_STORED_FLOATS = 8 << 20;

int divide_up(int a, int b) { return (a + b - 1) / b; }

// Returns the most heads, up to `most`, that make equal shares of whole groups or of parts of a group.
int even_share(const Problem& problem, int most) {
    const int group = problem.group_size();
    int heads = std::clamp(most, 1, problem.heads);
    while (heads > group && (heads % group || problem.heads % heads)) heads--;
    return heads >= group ? heads : divide_up(group, divide_up(group, heads));
}

int count_shares(const Problem& problem, int share_heads) {
    const int group = problem.group_size();
    return share_heads >= group ? problem.heads / share_heads : problem.kv_heads * divide_up(group, share_heads);
}

}  // namespace

void Kernel::run(const Problem& problem, int thread, int threads) {
    barrier.wait(threads, [&] { prepare(problem, threads); });
    Scratch& scratch = scratches[thread];
    const int blocks = int(plan->blocks.size()), tiles = int(plan->tiles.size());
    if (splits_keys) {
        for (int task; (task = next_task++) < blocks * shares;) {
            const Block& block = plan->blocks[task / shares];
            attend(problem, block, heads_of(problem, task % shares), stored_partials(problem, block), scratch);
        }
        barrier.wait(threads, [] {});
        const int first = problem.heads * thread / threads, end = problem.heads * (thread + 1) / threads;
        for (const Tile& tile : plan->tiles) compute_tile(problem, tile, {first, end - first}, scratch);
    } else {
        // The last tiles of a prompt see the most keys, so they go first.
        for (int task; (task = next_task++) < tiles * shares;)
            compute_tile(problem, plan->tiles[tiles - 1 - task / shares], heads_of(problem, task % shares), scratch);
    }
}

// Finds the plan, and cuts it into tasks that are as large as they can be while every thread has enough.
void Kernel::prepare(const Problem& problem, int threads) {
    const auto fits = [&](const auto& kept) { return kept.first.identity() == problem.mask.identity(); };
    auto found = std::find_if(plans.begin(), plans.end(), fits);
    if (found == plans.end()) {
        if (plans.size() == KEPT_PLANS) plans.erase(plans.begin());
        found = plans.emplace(plans.end(), problem.mask, Plan(problem.mask));
    }
    plan = &found->second;

    const int blocks = int(plan->blocks.size()), tiles = int(plan->tiles.size()), wanted = TASKS_PER_THREAD * threads;
    share_heads = even_share(problem, TASK_ROWS / plan->most_block_tokens);
    const Partials all_heads{nullptr, problem.values.head_size, {0, problem.heads}};
    const size_t floats = plan->segments * all_heads.token_floats();
    splits_keys = threads > 1 && blocks > tiles && tiles * count_shares(problem, share_heads) < wanted &&
                  floats <= MAX_STORED_FLOATS;
    // Parting a group reads its keys twice, so that is done only if a thread would otherwise be idle.
    while (share_heads > 1 && threads > 1 &&
           (splits_keys ? blocks : tiles) * count_shares(problem, share_heads) <
               (share_heads > problem.group_size() ? wanted : threads))
        share_heads = even_share(problem, share_heads - 1);
    shares = count_shares(problem, share_heads);

    if (splits_keys) partials = partials_buffer.reserve(floats);
    if (int(scratches.size()) < threads) scratches.resize(threads);
    next_task = 0;
}

Heads Kernel::heads_of(const Problem& problem, int share) const {
    const int group = problem.group_size();
    if (share_heads >= group) return {share * share_heads, share_heads};
    const int parts = divide_up(group, share_heads), offset = share % parts * share_heads;
    return {share / parts * group + offset, std::min(share_heads, group - offset)};
}

Partials Kernel::stored_partials(const Problem& problem, const Block& block) const {
    Partials all{partials, problem.values.head_size, {0, problem.heads}};
    all.data = all.at(block.first_segment, 0);
    return all;
}

// Folds the partials of a tile's blocks into its output. It computes them first, unless they are stored.
void Kernel::compute_tile(const Problem& problem, const Tile& tile, Heads heads, Scratch& scratch) {
    const int size = problem.values.head_size, end_head = heads.first + heads.count;
    const auto output = [&](size_t token, int head) { return problem.output + (token * problem.heads + head) * size; };
    Total* totals = scratch.totals.reserve<Total>(tile.tokens * heads.count);
    const auto total_of = [&](int token, int head) -> Total& {
        return totals[(token - tile.first_token) * heads.count + head - heads.first];
    };

    for (int token = tile.first_token; token < tile.first_token + tile.tokens; token++)
        for (int head = heads.first; head < end_head; head++) {
            std::fill_n(output(token, head), size, 0.f);
            total_of(token, head) = problem.sinks ? Total{problem.sinks[head] * LOG2_E, 1} : Total{-INFINITY, 0};
        }

    for (int index = tile.first_block; index < tile.first_block + tile.blocks; index++) {
        const Block& block = plan->blocks[index];
        Partials parts{nullptr, size, heads};
        if (splits_keys) {
            parts = stored_partials(problem, block);
        } else {
            parts.data = scratch.partials.reserve(block.tokens.size() * parts.token_floats());
            attend(problem, block, heads, parts, scratch);
        }
        for (size_t i = 0; i < block.tokens.size(); i++)
            for (int head = heads.first; head < end_head; head++) {
                const float* part = parts.at(i, head);
                Total& total = total_of(block.tokens[i], head);
                const float top_score = std::max(total.top_score, part[size]);
                const Floats old_scale = exp2(splat(total.top_score - top_score));
                const Floats new_scale = exp2(splat(part[size] - top_score));
                float *sums = output(block.tokens[i], head), weights[LANES];
                for (int d = 0; d < size; d += LANES)
                    store(sums + d, fma(load(part + d), new_scale, load(sums + d) * old_scale));
                store(weights, fma(splat(part[size + 1]), new_scale, splat(total.weight) * old_scale));
                total = {top_score, weights[0]};
            }
    }

    for (int token = tile.first_token; token < tile.first_token + tile.tokens; token++)
        for (int head = heads.first; head < end_head; head++) {
            const float weight = total_of(token, head).weight;
            const Floats scale = splat(weight ? 1 / weight : 0);
            float* sums = output(token, head);
            for (int d = 0; d < size; d += LANES) store(sums + d, load(sums + d) * scale);
        }
}

}  // namespace attention
