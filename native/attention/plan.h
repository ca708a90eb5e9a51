// Turns a mask into blocks: tokens that see nearly the same keys, and so can share each read of them.
//
// The keys that a token sees are counted off in segments of `SEGMENT_KEYS`, whatever columns they are in, and a block
// holds one segment of each of its tokens. Hidden keys are therefore never read, and the tokens of a prompt, of a draft
// and of sequences with a common prefix all come together by the same rule.
#pragma once

#include <vector>

#include "attention/problem.h"

namespace attention {

constexpr int SEGMENT_KEYS = 256;
constexpr int MAX_BLOCK_KEYS = 320;  // This leaves room for a sliding window to move through a tile.
constexpr int BLOCK_KEYS_MULTIPLE = 16;
constexpr int TILE_TOKENS = 64;

struct Block {
    std::vector<int> tokens;
    std::vector<int32_t> cells;  // Padded to `BLOCK_KEYS_MULTIPLE` with a cell that is hidden.
    std::vector<float> biases;   // For each token and cell, in powers of two. Empty if all are zero.
    int first_segment;           // Numbers the segments of all blocks, one for each of their tokens.
};

// Consecutive tokens and their blocks. Each token's segments come in order.
struct Tile {
    int first_token, tokens, first_block, blocks;
};

struct Plan {
    explicit Plan(const Mask& mask);

    std::vector<Tile> tiles;
    std::vector<Block> blocks;
    int segments = 0;
    int most_block_tokens = 1;
};

}  // namespace attention
