// The micro-kernel of `patch.h` in fp32, on the ordinary units of any GPU. A slice is one chunk of K.

constexpr int SLICES = 4, PIECES = 8, PIECE_CHUNKS = 4, RUNS = 64 / WAVE;

using Pixels = Array<Chunk, RUNS>;
using Filters = Array<Chunk, PIECES>;
using Patch = Array<Sums<4>, 2 * RUNS>;

DEVICE int run_pixel(int run, int lane) { return 8 * run + lane / 4; }
DEVICE int run_filter(int, int lane) { return lane % 4 * 8; }

DEVICE Pixels load_pixels(int rows, int slice, int lane) {
    Pixels pixels;
    EACH(run, RUNS) pixels[run] = load_shared(rows + chunk_offset(run_pixel(run, lane), slice));
    return pixels;
}

DEVICE int piece_offset(int slice, int piece) { return (slice * PIECES + piece) * PIECE_CHUNKS * 16; }

DEVICE int packed_place(int filter, int k) { return ((2 * k + filter % 8 / 4) * 4 + filter / 8) * 4 + filter % 4; }

DEVICE void multiply(Patch& patch, const Pixels& pixels, const Filters& filters) {
    EACH(k, 4) EACH(run, RUNS) EACH(i, 2) fma_x4(patch[2 * run + i], as_float(pixels[run][k]), filters[2 * k + i]);
}

DEVICE Floats<8> sums_of(const Patch& patch, int run) {
    Floats<8> sums;
    EACH(i, 8) sums[i] = patch[2 * run + i / 4][i % 4];
    return sums;
}

DEVICE Pixels load_panel_pixels(int panel, int chunk, int slice, int lane) {
    const int row = lane / 4 * RUNS, start = panel + row % 4 * 4;
    Pixels pixels;
    EACH(k, 4) {
        const auto rows = load_shared<4 * RUNS>(start + panel_offset(chunk + row / 4, slice / 2 * 8, slice % 2 * 4 + k));
        EACH(run, RUNS) pixels[run][k] = rows[run];
    }
    return pixels;
}

DEVICE Filters load_panel_filters(int panel, int chunk, int slice, int lane) {
    Filters filters;
    EACH(k, 4) EACH(i, 2) {
        filters[2 * k + i] = load_shared(panel + panel_offset(chunk + lane % 4 * 2 + i, slice / 2 * 8, slice % 2 * 4 + k));
    }
    return filters;
}

DEVICE int panel_pixel(int pixel) { return RUNS == 2 ? pixel % 8 * 2 + pixel / 8 : pixel; }
DEVICE int panel_filter(int filter) { return filter; }
