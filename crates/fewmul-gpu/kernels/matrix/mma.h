// `patch.h` on NVIDIA's tensor cores: the pixels are the rows, and the filters are four tiles of 8 columns.
// fp16 and TF32 have the same layout in words, of which a slice has 8 along K.

constexpr int SLICES = 2, PIECES = 2, PIECE_CHUNKS = 32, RUNS = 2, PER_WORD = PER_CHUNK / 4;

using Pixels = Chunk;
using Filters = Array<Chunk, PIECES>;
using Patch = Array<Floats<4>, 4>;

// The tensor cores cut off the bits that TF32 lacks, which would shrink each layer's result by 0.035%. Growing
// a value by that much first makes the cut a rounding without bias, leaves a TF32 value as it is, and keeps
// NaNs. It is one instruction, where `cvt.rna` is several.
DEVICE Chunk rounded(Chunk v) {
    if constexpr (IS_TF32) EACH(i, 4) v[i] = as_word(as_float(v[i]) * 1.0003522f);
    return v;
}

DEVICE Pixels load_pixels(int rows, int slice, int lane) {
    return rounded(ldmatrix_x4(rows + whole(chunk_offset(lane % 16, 2 * slice + lane / 16))));
}

DEVICE int piece_offset(int slice, int piece) { return (slice * PIECES + piece) * PIECE_CHUNKS * 16; }

// A lane gets columns 2t and 2t + 1 of each tile, so those are filters 8t + 2 * tile and the next. A piece
// has two tiles.
DEVICE int packed_place(int filter, int k) {
    const int tile = filter % 8 / 2, column = filter / 8 * 2 + filter % 2, word = k / PER_WORD;
    const int chunk = (word / 8 * PIECES + tile / 2) * 32 + column * 4 + word % 4;
    return (chunk * 4 + tile % 2 * 2 + word / 4 % 2) * PER_WORD + k % PER_WORD;
}

DEVICE void multiply(Patch& patch, const Pixels& a, const Filters& filters) {
    EACH(tile, 4) {
        const Bits<8> b{{filters[tile / 2][tile % 2 * 2], filters[tile / 2][tile % 2 * 2 + 1]}};
        if constexpr (IS_TF32) {
            mma_tf32_m16n8k8(patch[tile], a, b);
        } else if constexpr (MMA_DEPTH == 16) {
            mma_m16n8k16(patch[tile], a, b);
        } else {
            EACH(i, 2) mma_m16n8k8(patch[tile], {{a[2 * i], a[2 * i + 1]}}, {{b[i]}});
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

// `ldmatrix` transposes only halves. In TF32 a lane reads neighbouring rows instead.
DEVICE Pixels load_panel_pixels(int panel, int chunk, int slice, int lane) {
    if constexpr (IS_TF32) {
        const int start = panel + lane / 4 % 2 * 8;
        Bits<8> pairs[2];
        EACH(i, 2) pairs[i] = load_shared<8>(start + panel_offset(chunk + lane / 8, 8 * slice, 4 * i + lane % 4));
        return rounded({{pairs[0][0], pairs[0][1], pairs[1][0], pairs[1][1]}});
    } else {
        return ldmatrix_x4_trans(panel + panel_offset(chunk + lane / 8 % 2, 16 * slice, lane / 16 * 8 + lane % 8));
    }
}

DEVICE Filters load_panel_filters(int panel, int chunk, int slice, int lane) {
    Filters filters;
    EACH(i, 2) {
        if constexpr (IS_TF32) {
            const Chunk tiles = rounded(load_shared(panel + panel_offset(chunk + lane / 4, 8 * slice, 4 * i + lane % 4)));
            EACH(tile, 4) filters[tile / 2][tile % 2 * 2 + i] = tiles[tile];
        } else {
            filters[i] = ldmatrix_x4_trans(panel + panel_offset(chunk + 2 * i + lane / 16, 16 * slice, lane % 16));
        }
    }
    return filters;
}

DEVICE int panel_pixel(int pixel) { return IS_TF32 ? pixel % 8 * 2 + pixel / 8 : pixel; }

DEVICE int panel_filter(int filter) {
    const int tile = filter % 8 / 2, column = filter / 8 * 2 + filter % 2;
    return IS_TF32 ? column * 4 + tile : tile * 8 + column;
}
