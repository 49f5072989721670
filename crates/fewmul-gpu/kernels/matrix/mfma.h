// `patch.h` on the matrix cores of AMD's CDNA: the filters are two tiles of 16 rows, and the pixels the
// columns.

constexpr int SLICES = 1, PIECES = 2, PIECE_CHUNKS = 64, RUNS = 1;

// A lane's chunk feeds two instructions. That reorders K, alike for both operands.
using Pixels = Chunk;
using Filters = Array<Chunk, PIECES>;
using Patch = Array<Sums<4>, 2>;

DEVICE Pixels load_pixels(int rows, int, int lane) { return load_shared(rows + whole(chunk_offset(lane % 16, lane / 16))); }

DEVICE int piece_offset(int slice, int piece) { return (slice * PIECES + piece) * PIECE_CHUNKS * 16; }

// A lane gets rows 4q to 4q + 3 of each tile, so those are the filters from 8q + 4 * tile on.
DEVICE int packed_place(int filter, int k) {
    const int tile = filter % 8 / 4, row = filter / 8 * 4 + filter % 4;
    return (tile * 64 + k / 8 * 16 + row) * 8 + k % 8;
}

DEVICE void multiply(Patch& patch, const Pixels& b, const Filters& a) {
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

// No load transposes, so a lane reads a pair of rows at each of its 8 places along K. The quarters of the wave
// take turns along it, which keeps them on different banks.
DEVICE Bits<32> load_panel_pairs(int panel, int chunk, int pair, int lane) {
    const int start = panel + pair % 4 * 4;
    Bits<32> pairs;
    EACH(i, 8) pairs[i] = load_shared<4>(start + panel_offset(chunk + pair / 4, i / 2 * 8, i % 2 * 4 + lane / 16))[0];
    return pairs;
}

DEVICE Pixels load_panel_pixels(int panel, int chunk, int, int lane) {
    const Bits<32> pairs = load_panel_pairs(panel, chunk, lane % 16 / 2, lane);
    Pixels pixels;
    EACH(i, 4) pixels[i] = pick_halves(pairs[2 * i], pairs[2 * i + 1], lane % 2);
    return pixels;
}

DEVICE Filters load_panel_filters(int panel, int chunk, int, int lane) {
    const Bits<32> pairs = load_panel_pairs(panel, chunk, lane % 16, lane);
    Filters filters;
    EACH(tile, 2) EACH(i, 4) filters[tile][i] = pick_halves(pairs[2 * i], pairs[2 * i + 1], tile);
    return filters;
}

DEVICE int panel_pixel(int pixel) { return pixel; }
DEVICE int panel_filter(int filter) { return (filter / 8 * 4 + filter % 4) * 2 + filter % 8 / 4; }
