// `patch.h` on NVIDIA's tensor cores: the pixels are the rows, and the filters are four tiles of 8 columns.

constexpr int SLICES = 1, PIECES = 4, RUNS = 2;

using Pixels = Array<Chunk, 2>;
using Patch = Array<Floats<4>, 4>;

DEVICE Pixels load_pixels(int rows, int, int lane) {
    Pixels pixels;
    EACH(k, 2) pixels[k] = ldmatrix_x4(rows + chunk_offset(lane % 16, 2 * k + lane / 16));
    return pixels;
}

DEVICE int piece_offset(int, int piece, int lane) { return (piece * 32 + lane) * 16; }

// A lane gets columns 2t and 2t + 1 of each tile, so those are filters 8t + 2 * tile and the next.
DEVICE int packed_place(int filter, int k) {
    const int tile = filter % 8 / 2, column = filter / 8 * 2 + filter % 2, lane = column * 4 + k % 8 / 2;
    return (tile * 32 + lane) * 8 + k / 8 * 2 + k % 2;
}

DEVICE int filter_in_row(int row) { return row % 8 / 2 * 8 + row / 8 * 2 + row % 2; }

DEVICE Array<Chunk, PIECES> load_filters(int rows, int, int lane) {
    Array<Chunk, PIECES> filters;
    EACH(tile, 4) filters[tile] = ldmatrix_x4(rows + chunk_offset(8 * tile + lane % 8, lane / 8));
    return filters;
}

DEVICE void multiply(Patch& patch, const Pixels& a, const Array<Chunk, PIECES>& b) {
    EACH(k, 2) EACH(tile, 4) {
        if constexpr (MMA_DEPTH == 16) {
            mma_m16n8k16(patch[tile], a[k], {{b[tile][2 * k], b[tile][2 * k + 1]}});
        } else {
            EACH(i, 2) mma_m16n8k8(patch[tile], {{a[k][2 * i], a[k][2 * i + 1]}}, {{b[tile][2 * k + i]}});
        }
    }
}

DEVICE int run_pixel(int run, int lane) { return 8 * run + lane / 4; }
DEVICE int run_filter(int, int lane) { return lane % 4 * 8; }

DEVICE Floats<8> sums_of(const Patch& patch, int run) {
    Floats<8> sums;
    EACH(i, 8) sums[i] = patch[i / 2][2 * run + i % 2];
    return sums;
}
