// The three ways to multiply a slice of bits. Each leaves a lane 8 neighbouring filters of a patch of 32,
// for one pixel in every QUADS.
//
//   XOR       Turing's bit MMA, which counts the bits that differ
//   AND       that of Ampere to Hopper, which counts the ones in common. Hopper only emulates xor
//   POPCOUNT  the bits that differ, on any GPU's ordinary units

enum Path { XOR, AND, POPCOUNT };
constexpr Path PATH = Path(PATH_NUMBER);

// A slice has this many blocks of 128 bits.
constexpr int QUADS = WAVE / 4, SLICE_BLOCKS = PATH == AND ? 2 : 1;

// What a lane holds of a row's block, and how many rows of a patch of filters it holds.
constexpr int PART_BYTES = PATH == POPCOUNT ? 16 : 4, FILTER_ROWS = PATH == POPCOUNT ? 8 : 4;
template <int ROWS> using Slice = Array<Array<Bits<PART_BYTES>, SLICE_BLOCKS>, ROWS>;
template <int ROWS> using Counts = Array<Array<int, 8>, ROWS>;

DEVICE int part_start(int lane) { return PATH == POPCOUNT ? 0 : lane % 4; }
DEVICE int pixel_row(int i, int lane) { return QUADS * i + lane / 4; }

// Filter 8t + 2j + e of a patch is packed in row 8j + 2t + e, where an MMA gives it to lane t of each quad.
DEVICE int filter_row(int i, int lane) { return PATH == POPCOUNT ? i / 2 * 8 + lane % 4 * 2 + i % 2 : 8 * i + lane / 4; }

// In shared memory a row's block has 16 bytes, and its next block lies `pitch` further on. This is where a lane
// starts to read a slice. AND's four matrices come in the order of the MMA's operands, so no register has to be moved.
template <bool ARE_FILTERS> DEVICE int slice_start(int pitch, int lane) {
    if constexpr (PATH == XOR) return 16 * lane;
    if constexpr (PATH == POPCOUNT) return 16 * (ARE_FILTERS ? filter_row(0, lane) : pixel_row(0, lane));
    return ARE_FILTERS ? lane / 8 % 2 * pitch + 16 * (lane / 16 * 8 + lane % 8) : lane / 16 * pitch + 16 * (lane % 16);
}

template <int ROWS, bool ARE_FILTERS> DEVICE Slice<ROWS> load_slice(int start) {
    Slice<ROWS> slice;
#if PATH_NUMBER == 0
    EACH(four, ROWS / 4) {
        const Chunk parts = ldmatrix_x4(start + 16 * 32 * four);
        EACH(i, 4) slice[4 * four + i][0][0] = parts[i];
    }
#elif PATH_NUMBER == 1
    EACH(pair, ROWS / 2) {
        const Chunk parts = ldmatrix_x4(start + 16 * 16 * pair);
        EACH(row, 2) EACH(block, 2) slice[2 * pair + row][block][0] = parts[ARE_FILTERS ? 2 * row + block : 2 * block + row];
    }
#else
    EACH(i, ROWS) slice[i][0] = load_shared(start + 16 * (ARE_FILTERS ? filter_row(i, 0) : pixel_row(i, 0)));
#endif
    return slice;
}

#if PATH_NUMBER == 1
template <int ROWS> DEVICE Bits<16> patch_of(const Slice<ROWS>& a, int patch) {
    return {{a[2 * patch][0][0], a[2 * patch + 1][0][0], a[2 * patch][1][0], a[2 * patch + 1][1][0]}};
}
#endif

// Only the first WORDS of a block may have a bit set.
template <int WORDS = 4, int ROWS> DEVICE void count(Counts<ROWS>& counts, const Slice<ROWS>& a, const Slice<FILTER_ROWS>& b) {
#if PATH_NUMBER == 0
    EACH(row, ROWS) EACH(tile, 4) {
        Array<int, 2> c{{counts[row][2 * tile], counts[row][2 * tile + 1]}};
        bmma_xor_m8n8k128(c, a[row][0], b[tile][0]);
        EACH(i, 2) counts[row][2 * tile + i] = c[i];
    }
#elif PATH_NUMBER == 1
    EACH(patch, ROWS / 2) EACH(tile, 4) {
        Array<int, 4> c;
        EACH(i, 4) c[i] = counts[2 * patch + i / 2][2 * tile + i % 2];
        bmma_and_m16n8k256(c, patch_of(a, patch), {{b[tile][0][0], b[tile][1][0]}});
        EACH(i, 4) counts[2 * patch + i / 2][2 * tile + i % 2] = c[i];
    }
#else
    EACH(row, ROWS) EACH(filter, 8) EACH(i, WORDS) add_ones(counts[row][filter], a[row][0][i] ^ b[filter][0][i]);
#endif
}

// Adds the pixels' own ones, which only AND needs. They are the product with a filter of all ones. Two patches
// share a tile of accumulators, by taking its even and its odd columns, of which each lane has one.
template <int ROWS> DEVICE void count_own(Array<int, ROWS>& ones, const Slice<ROWS>& a, int lane) {
#if PATH_NUMBER == 1
    EACH(patch, ROWS / 2) {
        const Word column = lane / 4 % 2 == patch % 2 ? ~0u : 0;
        const auto own = [&](int i) -> int& { return ones[patch / 2 * 4 + i % 2 * 2 + i / 2]; };
        Array<int, 4> c;
        EACH(i, 4) c[i] = own(i);
        bmma_and_m16n8k256(c, patch_of(a, patch), {{column, column}});
        EACH(i, 4) own(i) = c[i];
    }
#endif
}
