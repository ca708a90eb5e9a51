#include "attention/plan.h"

#include <algorithm>

#include "simd.h"

namespace attention {
namespace {

constexpr uint16_t HIDDEN = 0xFC00;  // Minus infinity.

// Walks through the keys that one token sees, a segment at a time.
struct Segment {
    int token, next_column = 0, size = 0;
    bool has_bias = false;
    int32_t cells[SEGMENT_KEYS];
    uint16_t biases[SEGMENT_KEYS];

    explicit Segment(int token) : token(token) {}

    // Moves on to the next segment, and tells whether there is one.
    bool advance(const Mask& mask) {
        const size_t slice = token / mask.slice_tokens, offset = token % mask.slice_tokens;
        const int32_t* slice_cells = mask.cells ? mask.cells + slice * mask.columns : nullptr;
        const char* row = mask.biases ? mask.biases + slice * mask.slice_stride + offset * mask.token_stride : nullptr;
        int count = 0, column = next_column, bias_bits = 0;
        for (const int columns = mask.columns; column < columns && count < SEGMENT_KEYS; column++) {
            const int32_t cell = slice_cells ? slice_cells[column] : column;
            const uint16_t bias = row ? ((const uint16_t*)row)[column] : 0;
            if (cell < 0 || bias == HIDDEN) continue;
            cells[count] = cell;
            biases[count++] = bias;
            bias_bits |= bias;
        }
        size = count, next_column = column, has_bias = bias_bits;
        return size;
    }
};

// Returns a list that holds both lists in their order. If they ascend, as libllama's do, it is their union.
std::vector<int32_t> merge(const std::vector<int32_t>& cells, const Segment& segment) {
    std::vector<int32_t> merged;
    merged.reserve(cells.size() + segment.size);
    const int32_t *a = cells.data(), *a_end = a + cells.size(), *b = segment.cells, *b_end = b + segment.size;
    while (a < a_end && b < b_end) {
        const int32_t cell = std::min(*a, *b);
        merged.push_back(cell);
        if (*a == cell) a++;
        if (*b == cell) b++;
    }
    merged.insert(merged.end(), a, a_end);
    merged.insert(merged.end(), b, b_end);
    return merged;
}

// Adds the segment to the block if most of its keys are there already, and tells whether it did.
bool join(Block& block, const Segment& segment) {
    std::vector<int32_t>& cells = block.cells;
    if (!std::equal(cells.begin(), cells.end(), segment.cells, segment.cells + segment.size)) {
        if (!std::binary_search(cells.begin(), cells.end(), segment.cells[(segment.size - 1) / 2])) return false;
        std::vector<int32_t> merged = merge(cells, segment);
        if (merged.size() > std::min<size_t>(cells.size() + segment.size / 4 + 1, MAX_BLOCK_KEYS)) return false;
        cells = std::move(merged);
    }
    block.tokens.push_back(segment.token);
    return true;
}

// Pads a block that has all its tokens, and hides from each the keys that are only the others'.
void complete(Block& block, const Tile& tile, const std::vector<Segment>& segments) {
    const int keys = int(block.cells.size() + BLOCK_KEYS_MULTIPLE - 1) / BLOCK_KEYS_MULTIPLE * BLOCK_KEYS_MULTIPLE;
    block.cells.resize(keys, block.cells.back());
    const auto sees_all = [&](int token) {
        const Segment& segment = segments[token - tile.first_token];
        return segment.size == keys && !segment.has_bias;
    };
    if (std::all_of(block.tokens.begin(), block.tokens.end(), sees_all)) return;
    block.biases.assign(block.tokens.size() * keys, -INFINITY);
    for (size_t i = 0; i < block.tokens.size(); i++) {
        const Segment& segment = segments[block.tokens[i] - tile.first_token];
        for (int key = 0, found = 0; found < segment.size; key++)
            if (block.cells[key] == segment.cells[found])
                block.biases[i * keys + key] = simd::from_half(segment.biases[found++]) * simd::LOG2_E;
    }
}

// Returns the blocks that hold the next segment of each of the tile's tokens.
std::vector<Block> next_blocks(const Mask& mask, const Tile& tile, std::vector<Segment>& segments) {
    std::vector<Block> blocks;
    for (Segment& segment : segments) {
        if (!segment.advance(mask)) continue;
        if (std::none_of(blocks.rbegin(), blocks.rend(), [&](Block& block) { return join(block, segment); }))
            blocks.push_back({{segment.token}, {segment.cells, segment.cells + segment.size}, {}, 0});
    }
    for (Block& block : blocks) complete(block, tile, segments);
    return blocks;
}

}  // namespace

Plan::Plan(const Mask& mask) {
    for (int first = 0; first < mask.tokens(); first += TILE_TOKENS) {
        Tile tile{first, std::min(TILE_TOKENS, mask.tokens() - first), int(blocks.size()), 0};
        std::vector<Segment> current;
        current.reserve(tile.tokens);
        for (int i = 0; i < tile.tokens; i++) current.emplace_back(first + i);
        for (std::vector<Block> next; !(next = next_blocks(mask, tile, current)).empty();)
            for (Block& block : next) {
                block.first_segment = segments;
                segments += int(block.tokens.size());
                most_block_tokens = std::max(most_block_tokens, int(block.tokens.size()));
                blocks.push_back(std::move(block));
                tile.blocks++;
            }
        tiles.push_back(tile);
    }
}

}  // namespace attention
