// The micro-kernel of every GEMM. A patch is an MMA tile: the accumulators of one wave for 16 pixels (M) by
// 32 filters (N). A CUTLASS warp tile is a few patches. The main loop goes along K in steps.
//
// A step is 64 bytes of each pixel and filter, and is multiplied in SLICES parts. Pixels lie in shared
// memory as rows of four 16-byte chunks. Filters are packed in the order that the lanes hold them, so
// they are read with plain loads from either memory. One of the other files here follows this one, and
// defines:
//
//   Pixels, load_pixels     a slice of 16 rows, in the registers of a wave
//   Filters, piece_offset   the PIECES chunks of a slice of 32 filters that a lane holds, and where each piece
//                           lies. It has PIECE_CHUNKS chunks, which the lanes take in turn
//   packed_place            where a weight goes to make that so
//   Patch, multiply         the accumulators, and one slice of their product
//   RUNS, run_pixel, run_filter, sums_of    each lane ends with runs of 8 neighbouring filters of one pixel
//
// A filter's gradient sums over pixels, so its operands arrive transposed: a chunk has neighbouring rows at one
// place along K. A step of such chunks is a panel. For those, the file defines:
//
//   load_panel_pixels, load_panel_filters   a slice of the 16 or 32 rows from a chunk on
//   panel_pixel, panel_filter               which of those rows a pixel or a filter of the patch then is

constexpr int ROW_BYTES = 64, PATCH_PIXELS = 16, PATCH_FILTERS = 32;
constexpr int PER_CHUNK = 16 / sizeof(Operand), STEP_DEPTH = ROW_BYTES / sizeof(Operand);
constexpr int PATCH_WEIGHTS = PATCH_FILTERS * STEP_DEPTH;

// Swizzled so that eight rows of one chunk, and two whole rows, each cover all the banks.
DEVICE int chunk_offset(int row, int chunk) { return row * ROW_BYTES + (chunk ^ (row >> 1 & 3)) * 16; }

// Where a panel has a chunk at K = `eights` + `rest`, where `eights` is a constant multiple of 8. Swizzled by the
// chunk's last three bits in reverse, so that 1, 2, 4 or 8 neighbouring chunks at 8, 4, 2 or 1 neighbouring places
// cover all the banks.
DEVICE int panel_offset(int chunk, int eights, int rest) {
    const int swizzle = (chunk & 1) << 2 | (chunk & 2) | (chunk >> 2 & 1);
    return whole((chunk * STEP_DEPTH + (rest ^ swizzle)) * 16) + eights * 16;
}

DEVICE int packed_place(int filter, int k);

// Where a weight is packed: by [group][step][patch of filters], for filters and K as they are padded.
DEVICE Index patch_place(Index filters, Index depth, Index group, Index filter, Index k) {
    const Index patch = (group * (depth / STEP_DEPTH) + k / STEP_DEPTH) * (filters / PATCH_FILTERS) + filter / PATCH_FILTERS;
    return patch * PATCH_WEIGHTS + packed_place(filter % PATCH_FILTERS, k % STEP_DEPTH);
}
