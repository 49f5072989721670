// The three ways to count a patch, which is an MMA tile of 16 pixels by 32 filters. Each leaves a lane
// runs of 8 filters.
//
//   XOR       Turing's bit MMA
//   AND       that of Ampere to Hopper, which emulates xor. The pixels' own ones are counted beside it
//   POPCOUNT  the same sums on any GPU's ordinary units

enum Path { XOR, AND, POPCOUNT };
constexpr Path PATH = Path(PATH_NUMBER);

constexpr int RUNS = 64 / WAVE, STEP_BLOCKS = PATH == AND ? 2 : 1;

// What a lane reads of a row's 128 bits, and the rows of filters that it reads.
constexpr int PART_BYTES = PATH == POPCOUNT ? 16 : 4, FILTER_ROWS = PATH == POPCOUNT ? 8 : 4;
using Part = Bits<PART_BYTES>;
using Pixels = Array<Array<Part, STEP_BLOCKS>, RUNS>;
using Filters = Array<Array<Part, STEP_BLOCKS>, FILTER_ROWS>;

DEVICE int part_start(int lane) { return PATH == POPCOUNT ? 0 : lane % 4; }
DEVICE int run_pixel(int run, int lane) { return 8 * run + lane / 4; }

// Filter 8t + 2j + e of a patch is packed in row 8j + 2t + e, where an MMA gives it to lane t of each quad.
DEVICE int filter_row(int i, int lane) { return PATH == POPCOUNT ? i / 2 * 8 + lane % 4 * 2 + i % 2 : 8 * i + lane / 4; }

using Counts = Array<Array<int, 8>, RUNS>;

DEVICE int ones_in(const Array<Part, STEP_BLOCKS>& row) {
    int ones = 0;
    EACH(block, STEP_BLOCKS) EACH(i, PART_BYTES / 4) ones += count_ones(row[block][i]);
    return ones;
}

DEVICE void count(Counts& counts, const Pixels& a, const Filters& b) {
#if PATH_NUMBER == 0
    EACH(tile, 4) EACH(run, 2) {
        Array<int, 2> c{{counts[run][2 * tile], counts[run][2 * tile + 1]}};
        bmma_xor_m8n8k128(c, a[run][0], b[tile][0]);
        EACH(i, 2) counts[run][2 * tile + i] = c[i];
    }
#elif PATH_NUMBER == 1
    EACH(tile, 4) {
        Array<int, 4> c;
        EACH(i, 4) c[i] = counts[i / 2][2 * tile + i % 2];
        bmma_and_m16n8k256(c, {{a[0][0][0], a[1][0][0], a[0][1][0], a[1][1][0]}}, {{b[tile][0][0], b[tile][1][0]}});
        EACH(i, 4) counts[i / 2][2 * tile + i % 2] = c[i];
    }
#else
    EACH(run, RUNS) EACH(filter, 8) EACH(i, 4) counts[run][filter] += count_ones(a[run][0][i] & b[filter][0][i]);
#endif
}

// A whole row's count, from that of the part that this lane has read.
DEVICE int of_row(int own) {
    if constexpr (PATH == POPCOUNT) return own;
    own += as_word(permute_quad<0b10110001>(as_float(own)));
    return own + as_word(permute_quad<0b01001110>(as_float(own)));
}
