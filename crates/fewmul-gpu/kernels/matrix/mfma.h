// `patch.h` on the matrix cores of AMD's CDNA: the filters are two tiles of 16 rows, and the pixels the
// columns.

constexpr int SLICES = 1, PIECES = 2, RUNS = 1;

// A lane's chunk feeds two instructions. That reorders K, alike for both operands.
using Pixels = Chunk;
using Patch = Array<Sums<4>, 2>;

DEVICE Pixels load_pixels(int rows, int, int lane) { return load_shared(rows + chunk_offset(lane % 16, lane / 16)); }

DEVICE int piece_offset(int, int piece, int lane) { return (piece * 64 + lane) * 16; }

// A lane gets rows 4q to 4q + 3 of each tile, so those are the filters from 8q + 4 * tile on.
DEVICE int packed_place(int filter, int k) {
    const int tile = filter % 8 / 4, row = filter / 8 * 4 + filter % 4;
    return (tile * 64 + k / 8 * 16 + row) * 8 + k % 8;
}

DEVICE int filter_in_row(int row) { return row % 16 / 4 * 8 + row / 16 * 4 + row % 4; }

DEVICE Array<Chunk, PIECES> load_filters(int rows, int, int lane) {
    Array<Chunk, PIECES> filters;
    EACH(tile, 2) filters[tile] = load_pixels(rows + 16 * tile * ROW_BYTES, 0, lane);
    return filters;
}

DEVICE void multiply(Patch& patch, const Pixels& b, const Array<Chunk, PIECES>& a) {
    EACH(k, 2) EACH(tile, 2) {
        mfma_16x16x16(patch[tile], {{a[tile][2 * k], a[tile][2 * k + 1]}}, {{b[2 * k], b[2 * k + 1]}});
    }
}

DEVICE int run_pixel(int, int lane) { return lane % 16; }
DEVICE int run_filter(int, int lane) { return lane / 16 * 8; }

DEVICE Floats<8> sums_of(const Patch& patch, int) {
    Floats<8> sums;
    EACH(i, 8) sums[i] = patch[i / 4][i % 4];
    return sums;
}
