// The micro-kernel of `patch.h` in fp32, on the ordinary units of any GPU. A slice is one chunk of K.

constexpr int SLICES = 4, PIECES = 8, RUNS = 64 / WAVE;

using Pixels = Array<Chunk, RUNS>;
using Patch = Array<Sums<4>, 2 * RUNS>;

DEVICE int run_pixel(int run, int lane) { return 8 * run + lane / 4; }
DEVICE int run_filter(int, int lane) { return lane % 4 * 8; }

DEVICE Pixels load_pixels(int rows, int slice, int lane) {
    Pixels pixels;
    EACH(run, RUNS) pixels[run] = load_shared(rows + chunk_offset(run_pixel(run, lane), slice));
    return pixels;
}

DEVICE int piece_offset(int slice, int piece, int lane) { return ((slice * PIECES + piece) * 4 + lane % 4) * 16; }

DEVICE int packed_place(int filter, int k) { return ((2 * k + filter % 8 / 4) * 4 + filter / 8) * 4 + filter % 4; }

DEVICE int filter_in_row(int row) { return row % 4 * 8 + row / 4; }

DEVICE Array<Chunk, PIECES> load_filters(int rows, int slice, int lane) {
    Array<Chunk, PIECES> filters;
    EACH(i, 8) {
        const Chunk one = load_shared(rows + chunk_offset(4 * i + lane % 4, slice));
        EACH(k, 4) filters[2 * k + i / 4][i % 4] = one[k];
    }
    return filters;
}

DEVICE void multiply(Patch& patch, const Pixels& pixels, const Array<Chunk, PIECES>& filters) {
    EACH(k, 4) EACH(run, RUNS) EACH(i, 2) fma_x4(patch[2 * run + i], as_float(pixels[run][k]), filters[2 * k + i]);
}

DEVICE Floats<8> sums_of(const Patch& patch, int run) {
    Floats<8> sums;
    EACH(i, 8) sums[i] = patch[2 * run + i / 4][i % 4];
    return sums;
}
