#pragma once

#include <cstddef>
#include <memory>

// Working memory that is aligned to a cache line, and only grows.
class Buffer {
public:
    // Returns room for this many items. What the buffer held may be lost.
    template <class Item = float>
    Item* reserve(size_t items) {
        const size_t wanted = (items * sizeof(Item) + sizeof(Line) - 1) / sizeof(Line);
        if (wanted > capacity) lines.reset(new Line[wanted]), capacity = wanted;
        return (Item*)lines.get();
    }

private:
    struct alignas(64) Line {
        unsigned char bytes[64];
    };
    std::unique_ptr<Line[]> lines;
    size_t capacity = 0;
};
