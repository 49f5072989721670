// A convolution or a MatMul on bits, as in BTC-BNN: an implicit GEMM whose rows are the pixels, so that one
// image fills the tiles. A block has WAVES_DOWN × WAVES_ACROSS waves, and each has PATCHES_DOWN × PATCHES_ACROSS
// patches of 16 pixels by 32 filters.
//
// With a for a plane's bits, w for a filter's, and W for those as ±1, a sum is 2·Σ a·W − Σ W, and the plane of zeros
// adds its own Σ a·W once. A tap in the padding is read as no bits, and is left out of Σ W. By what a path counts,
//
//   Σ a·W  =  2·|a and w| − |a|  =  |w| − |a xor w|
//
// The terms without a are the accumulators' first values, from the table that `lower/bits/totals.rs` describes.
// A count is worth 2^WEIGHT_BITS, so a first value is stored rotated right by that much, and is rotated back at the end.

constexpr Index PADDED_FILTERS = 8 * blocks_for(FILTERS, 8);
constexpr int ROWS = 16 * PATCHES_DOWN / QUADS, WAVES = WAVES_DOWN * WAVES_ACROSS;
// How many of a lane's rows the epilogue takes together. They share no loads that have to be tested against the end.
constexpr int GROUP_ROWS = POOLS ? 4 : smaller(ROWS, FILTERS == PADDED_FILTERS ? 4 : 1);
constexpr int WEIGHT_BITS = PATH == AND ? 2 : 1;
// Each wave's vote on the zeros follows the stages.
constexpr int VOTES = STAGES * STAGE_BYTES;
static_assert(VOTES + 8 * WAVES == SHARED_BYTES && (!POOLS || ROWS % 4 == 0), "");

struct Accumulators {
    Counts<ROWS> counts[PATCHES_ACROSS];
    Array<int, ROWS> ones;
};

DEVICE void start_plane(const Arguments& a, Copier& copier, int plane) {
    EACH(step, STAGES - 1) {
        if (step < STEPS) {
            copier.fetch(a, plane, step, step * STAGE_BYTES);
            copier.deposit(step * STAGE_BYTES);
        }
        commit_copies();
    }
}

// The main loop. `row` and `filter` are the wave's first in its block.
DEVICE void count_plane(const Arguments& a, Copier& copier, int plane, int row, int filter, Accumulators& own) {
    const int lane = lane_index(), pixel_start = kept(16 * row + slice_start<false>(PIXEL_PITCH, lane));
    const int filter_start = kept(PIXEL_BYTES + 16 * filter + slice_start<true>(FILTER_PITCH, lane));
    // Knowing the steps, Turing's assembler unrolls the loop against the pragma, and spills. The weights are never null.
    const Index steps = STEPS + (PATH == XOR && !a.weights);
    ROLLED for (Index step = 0; step < steps; ++step) {
        // After the barrier, this step has arrived and the last one's stage is free.
        await_copies<STAGES - 2>();
        barrier();
        const Index next = step + STAGES - 1;
        const int stage = unsigned(step) % STAGES * STAGE_BYTES, free_stage = unsigned(next) % STAGES * STAGE_BYTES;
        if constexpr (!COPIES_ASYNC) copier.fetch(a, plane, smaller(next, STEPS - 1), free_stage);

        EACH(slice, STEP_BLOCKS / SLICE_BLOCKS) {
            const int block = slice * SLICE_BLOCKS;
            const auto pixels = load_slice<ROWS, false>(stage + pixel_start + block * PIXEL_PITCH);
            Slice<FILTER_ROWS> filters[PATCHES_ACROSS];
            EACH(j, PATCHES_ACROSS) filters[j] = load_slice<FILTER_ROWS, true>(stage + filter_start + block * FILTER_PITCH + 16 * 32 * j);
            count_own(own.ones, pixels, lane);
            EACH(j, PATCHES_ACROSS) count<smaller<Index>(blocks_for(CHANNELS, 32), 4)>(own.counts[j], pixels, filters[j]);
        }

        // An asynchronous copy has several steps to arrive, so the products do not wait for its addresses.
        if (COPIES_ASYNC && next < STEPS) copier.fetch(a, plane, next, free_stage);
        copier.deposit(free_stage);
        commit_copies();
    }
}

// Which row of `a.totals` an axis chooses: the taps of the window that lie past the end, less those before the start.
template <class Axis> DEVICE Index padding_case(Index output) {
    Index difference = 0;
    if constexpr (Axis::IS_PADDED) EACH(tap, Axis::TAPS) {
        const Index position = Axis::position(output, tap);
        difference += (position >= Axis::SIZE) - (position < 0);
    }
    return difference;
}

// Eight filters of a row of `a.totals`. Those past the end repeat the last.
DEVICE Array<int, 8> totals_at(const Arguments& a, Index row, Index filter) {
    Array<int, 8> totals;
    EACH(half, 2) {
        const Chunk words = load<16>(a.totals, row * PADDED_FILTERS + smaller(filter, PADDED_FILTERS - 8) + 4 * half);
        EACH(i, 4) totals[4 * half + i] = words[i];
    }
    return totals;
}

// The sum that an accumulator stands for, after it has been rotated back. Its bias is the float 1.5 · 2²³, whose last
// bit is worth 1. That saves a conversion, which has a quarter of an addition's rate on some GPUs.
DEVICE float sum_of(Word biased, int ones) {
    constexpr Word BIAS = 0x4b400000;
    if constexpr (3 * TAPS * CHANNELS >= 1 << 22) return PATH == AND ? int(biased - BIAS) - ones : int(BIAS - biased);
    return PATH == AND ? as_float(biased) - as_float(BIAS + ones) : as_float(BIAS) - as_float(biased);
}

KERNEL void KERNEL_NAME(Arguments a) {
    // Neighbouring blocks share their pixels, which then come from the cache.
    Index rest = block_index();
    const Index first_filter = take(rest, blocks_for(FILTERS, BLOCK_FILTERS)) * BLOCK_FILTERS, first_row = rest * BLOCK_PIXELS;
    const int lane = lane_index(), wave = wave_index();
    const int wave_row = unsigned(wave) / WAVES_ACROSS * PATCHES_DOWN * 16;
    const int wave_filter = unsigned(wave) % WAVES_ACROSS * PATCHES_ACROSS * 32;
    const auto row_of = [&](int i) { return first_row + wave_row + pixel_row(i, lane); };
    const auto filter_of = [&](int j) { return first_filter + wave_filter + 32 * j + lane % 4 * 8; };

    Copier copier(first_row, first_filter);
    start_plane(a, copier, 0);
    if constexpr (Input::PLANES > 1) {
        const Word vote = wave_ballot(copier.finds_zero(a)) != 0;
        if (lane == 0) store_shared(VOTES + 8 * wave, Bits<8>{{vote}});
    }
    Accumulators own{};
    EACH(i, ROWS) {
        const At output = output_of(row_of(i));
        const Index row = INSIDE_ROW + padding_case<Deep>(output.z) * CASE_STRIDE_0
            + padding_case<Down>(output.y) * CASE_STRIDE_1 + padding_case<Across>(output.x) * CASE_STRIDE_2;
        EACH(j, PATCHES_ACROSS) own.counts[j][i] = totals_at(a, row, filter_of(j));
    }
    count_plane(a, copier, 0, wave_row, wave_filter, own);

    // Zeros are rare, so only a block that has one multiplies their plane. Its counts are worth half as much.
    int weight_bits = WEIGHT_BITS;
    if constexpr (Input::PLANES > 1) {
        Word has_zero = 0;
        EACH(i, WAVES) has_zero |= load_shared<8>(VOTES + 8 * i)[0];
        if (has_zero) {
            barrier();
            start_plane(a, copier, 1);
            EACH(j, PATCHES_ACROSS) {
                const Array<int, 8> ones = PATH == AND ? Array<int, 8>{} : totals_at(a, ONES_ROW, filter_of(j));
                EACH(i, ROWS) EACH(f, 8) own.counts[j][i][f] = rotate_left(own.counts[j][i][f], 1) - ones[f];
            }
            EACH(i, ROWS) own.ones[i] *= 2;
            count_plane(a, copier, 1, wave_row, wave_filter, own);
            weight_bits -= 1;
        }
    }

    // A group is stored only when all of it is known, so that its rows share the loads of each filter's operands.
    // The branch keeps a compiler from starting the loads of all the groups at once, for which it would spill.
    EACH(j, PATCHES_ACROSS) EACH(group, ROWS / GROUP_ROWS) {
        const int first = GROUP_ROWS * group;
        if (!wave_ballot(pixel_of(row_of(first)) < PIXELS)) continue;
        At places[GROUP_ROWS];
        Floats<8> values[GROUP_ROWS];
        EACH(i, GROUP_ROWS) {
            At& at = places[i] = output_of(row_of(first + i));
            at.channel = smaller(filter_of(j), PADDED_FILTERS - 8);
            assume(at.channel >= 0 && at.channel <= PADDED_FILTERS - 8);
            const int ones = own.ones[first + i] << weight_bits >> 1;
            EACH(f, 8) values[i][f] = sum_of(rotate_left(own.counts[j][first + i][f], weight_bits), ones);
            values[i] = epilogue<8>(a, at, values[i]);
            if (POOLS && i > 0) EACH(f, 8) values[0][f] = maximum(values[0][f], values[i][f]);
        }
        EACH(i, POOLS ? 1 : GROUP_ROWS) {
            const Index pixel = pixel_of(row_of(first + i));
            places[i].y >>= POOLS, places[i].x >>= POOLS, places[i].channel = filter_of(j);
            put(a.result, places[i], pixel, pixel < PIXELS, after_pooling<8>(a, places[i], values[i]));
        }
    }
}
