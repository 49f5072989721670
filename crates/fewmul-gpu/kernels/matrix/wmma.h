// `patch.h` on the matrix cores of AMD's RDNA 3: the filters are two tiles of 16 rows, and the pixels the
// columns. Both halves of the wave have to hold the same operands.

constexpr int SLICES = 2, PIECES = 4, RUNS = 2;

using Pixels = Bits<32>;
using Patch = Array<Sums<8>, 2>;

DEVICE Bits<32> joined(Chunk low, Chunk high) {
    return {{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}};
}

DEVICE Pixels load_pixels(int rows, int slice, int lane) {
    const Chunk low = load_shared(rows + chunk_offset(lane % 16, 2 * slice));
    return joined(low, load_shared(rows + chunk_offset(lane % 16, 2 * slice + 1)));
}

DEVICE int piece_offset(int slice, int piece, int lane) { return ((slice * PIECES + piece) * 16 + lane % 16) * 16; }

// Half h of the wave gets every other row from h on, so those are the filters from 16 * tile + 8h on.
DEVICE int packed_place(int filter, int k) {
    const int piece = filter / 16 * 2 + k / 8 % 2, row = filter % 8 * 2 + filter / 8 % 2;
    return ((k / 16 * PIECES + piece) * 16 + row) * 8 + k % 8;
}

DEVICE int filter_in_row(int row) { return row / 16 * 16 + row % 2 * 8 + row % 16 / 2; }

DEVICE Array<Chunk, PIECES> load_filters(int rows, int slice, int lane) {
    Array<Chunk, PIECES> filters;
    EACH(i, PIECES) filters[i] = load_shared(rows + chunk_offset(i / 2 * 16 + lane % 16, 2 * slice + i % 2));
    return filters;
}

DEVICE void multiply(Patch& patch, const Pixels& b, const Array<Chunk, PIECES>& a) {
    EACH(tile, 2) wmma_16x16x16(patch[tile], joined(a[2 * tile], a[2 * tile + 1]), b);
}

DEVICE int run_pixel(int, int lane) { return lane % 16; }
DEVICE int run_filter(int run, int lane) { return 16 * run + lane / 16 * 8; }

DEVICE Floats<8> sums_of(const Patch& patch, int run) {
    Floats<8> sums;
    EACH(i, 8) sums[i] = patch[run][i];
    return sums;
}
