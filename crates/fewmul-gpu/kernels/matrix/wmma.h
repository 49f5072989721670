// `patch.h` on the matrix cores of AMD's RDNA 3: the filters are two tiles of 16 rows, and the pixels the
// columns. Both halves of the wave have to hold the same operands.

constexpr int SLICES = 2, PIECES = 4, PIECE_CHUNKS = 16, RUNS = 2;

using Pixels = Bits<32>;
using Filters = Array<Chunk, PIECES>;
using Patch = Array<Sums<8>, 2>;

DEVICE Bits<32> joined(Chunk low, Chunk high) {
    return {{low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]}};
}

DEVICE Pixels load_pixels(int rows, int slice, int lane) {
    const Chunk low = load_shared(rows + whole(chunk_offset(lane % 16, 2 * slice)));
    return joined(low, load_shared(rows + whole(chunk_offset(lane % 16, 2 * slice + 1))));
}

DEVICE int piece_offset(int slice, int piece) { return (slice * PIECES + piece) * PIECE_CHUNKS * 16; }

// Half h of the wave gets every other row from h on, so those are the filters from 16 * tile + 8h on.
DEVICE int packed_place(int filter, int k) {
    const int piece = filter / 16 * 2 + k / 8 % 2, row = filter % 8 * 2 + filter / 8 % 2;
    return ((k / 16 * PIECES + piece) * 16 + row) * 8 + k % 8;
}

DEVICE void multiply(Patch& patch, const Pixels& b, const Filters& a) {
    EACH(tile, 2) wmma_16x16x16(patch[tile], joined(a[2 * tile], a[2 * tile + 1]), b);
}

DEVICE int run_pixel(int, int lane) { return lane % 16; }
DEVICE int run_filter(int run, int lane) { return 16 * run + lane / 16 * 8; }

DEVICE Floats<8> sums_of(const Patch& patch, int run) {
    Floats<8> sums;
    EACH(i, 8) sums[i] = patch[run][i];
    return sums;
}

// No load transposes, so a lane reads a pair of rows at each place along K.
DEVICE Bits<64> load_panel_pairs(int panel, int chunk, int slice, int pair) {
    const int start = panel + pair % 4 * 4;
    Bits<64> pairs;
    EACH(k, 16) pairs[k] = load_shared<4>(start + panel_offset(chunk + pair / 4, 16 * slice + k / 8 * 8, k % 8))[0];
    return pairs;
}

DEVICE Pixels load_panel_pixels(int panel, int chunk, int slice, int lane) {
    const Bits<64> pairs = load_panel_pairs(panel, chunk, slice, lane % 16 / 2);
    Pixels pixels;
    EACH(i, 8) pixels[i] = pick_halves(pairs[2 * i], pairs[2 * i + 1], lane % 2);
    return pixels;
}

DEVICE Filters load_panel_filters(int panel, int chunk, int slice, int lane) {
    const Bits<64> pairs = load_panel_pairs(panel, chunk, slice, lane % 16);
    Filters filters;
    EACH(tile, 2) EACH(i, 8) filters[2 * tile + i / 4][i % 4] = pick_halves(pairs[2 * i], pairs[2 * i + 1], tile);
    return filters;
}

DEVICE int panel_pixel(int pixel) { return pixel; }
DEVICE int panel_filter(int filter) { return (filter % 8 * 2 + filter / 8 % 2) * 2 + filter / 16; }
