// Measures how the stride between the rows of a bit MMA's operands decides its rate.
//
// Each wave multiplies 32 rows by 32, over and over. A matrix's rows are STRIDE blocks of 128 bits
// apart, so with a stride of 1 this reads the fixed-stride format, and otherwise row-major matrices.

KERNEL void KERNEL_NAME(Arguments a) {
    const int lane = lane_index();
    const Index wave = block_index() * (THREADS / WAVE) + wave_index();
    const auto part = [&](int row, Index block) {
        block = (block + wave) % WIDTH;
        const Index tile = (row / 8 * (WIDTH / STRIDE) + block / STRIDE) * 8 * STRIDE;
        return load<PART_BYTES>(a.bits, 4 * (tile + row % 8 * STRIDE + block % STRIDE) + part_start(lane));
    };
    constexpr int ROWS = 32 / QUADS;
    Counts<ROWS> counts{};
    ROLLED for (Index block = 0; block < BLOCKS; block += SLICE_BLOCKS) {
        Slice<FILTER_ROWS> filters;
        EACH(row, FILTER_ROWS) EACH(i, SLICE_BLOCKS) filters[row][i] = part(32 + filter_row(row, lane), block + i);
        Slice<ROWS> pixels;
        EACH(row, ROWS) EACH(i, SLICE_BLOCKS) pixels[row][i] = part(pixel_row(row, lane), block + i);
        count(counts, pixels, filters);
    }
    int total = 0;
    EACH(row, ROWS) EACH(filter, 8) total += counts[row][filter];
    store<4>(a.result, item_index(), {{Word(total)}});
}
