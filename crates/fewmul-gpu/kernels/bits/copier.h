// Brings a binary layer's operands into shared memory, a step at a time. A step is STEP_BLOCKS blocks of 128
// bits along K. A stage has the first of them for all the pixels, then the next, and after those the filters
// likewise. So any 8 neighbouring rows cover all the banks.

using Input = decltype(Arguments::input);
constexpr int BLOCK_PIXELS = WAVES_DOWN * PATCHES_DOWN * 16, BLOCK_FILTERS = WAVES_ACROSS * PATCHES_ACROSS * 32;
constexpr Index TAPS = Deep::TAPS * Down::TAPS * Across::TAPS, BLOCKS = TAPS * Input::BLOCKS, STEPS = blocks_for(BLOCKS, STEP_BLOCKS);
constexpr Index HEIGHT = Down::OUTPUTS >> POOLS, WIDTH = Across::OUTPUTS >> POOLS, PIXELS = BATCH * Deep::OUTPUTS * HEIGHT * WIDTH;

constexpr int PIXEL_PITCH = 16 * BLOCK_PIXELS, FILTER_PITCH = 16 * BLOCK_FILTERS;
constexpr int PIXEL_BYTES = STEP_BLOCKS * PIXEL_PITCH, STAGE_BYTES = PIXEL_BYTES + STEP_BLOCKS * FILTER_PITCH;

// Hides how a value was worked out before the loop, so that the compiler has to hold it in a register.
template <class T> DEVICE T kept(T value) {
    if constexpr (sizeof(T) == 4) return afresh(value);
    return value;
}

// The stored pixel of one of the GEMM's rows. With POOLS, four successive rows of a lane are the corners of a 2×2
// block, so the lane takes their maximum by itself.
DEVICE Index pixel_of(Index row) {
    if constexpr (!POOLS) return row;
    const Index quad = take(row, QUADS);
    return (row >> 2) * QUADS + quad;
}

// The output of a row. Pixels past the end repeat the last one, and are dropped.
DEVICE At output_of(Index row) {
    Index pixel = smaller(pixel_of(row), PIXELS - 1);
    const Index x = take(pixel, WIDTH), y = take(pixel, HEIGHT), z = take(pixel, Deep::OUTPUTS);
    const Index corner = POOLS ? UnsignedIndex(row) / QUADS % 4 : 0;
    return {pixel, 0, z, (y << POOLS) + corner / 2, (x << POOLS) + corner % 2, 0};
}

// The inputs of one output.
struct Window {
    // The mask has room for the taps after the last, which fill the last step.
    static constexpr bool HAS_MASK = TAPS + STEP_BLOCKS <= 32;
    At output;
    // The pixel of the first tap, as if the padding were there, and a bit for each tap that is not padding.
    Index origin;
    Word mask;

    // A bit for each tap of an axis that is not padding, with STRIDE bits from one to the next.
    template <class Axis, int STRIDE> static DEVICE Word mask_of(Index output) {
        Word mask = 0;
        EACH(tap, Axis::TAPS) mask |= Word(Axis::has_tap(Axis::position(output, tap))) << STRIDE * tap;
        return mask;
    }

    static DEVICE Window of(At output) {
        const Index plane = output.n * Deep::SIZE + Deep::position(output.z, 0);
        const Index origin = (plane * Down::SIZE + Down::position(output.y, 0)) * Across::SIZE + Across::position(output.x, 0);
        Window window{output, kept(origin)};
        if constexpr (HAS_MASK) {
            window.mask = mask_of<Across, 1>(output.x) * mask_of<Down, Across::TAPS>(output.y)
                * mask_of<Deep, Down::TAPS * Across::TAPS>(output.z);
        }
        return window;
    }

    // Tells whether block k of the window is an input rather than padding, and if so at which word it starts.
    DEVICE bool locate(int plane, Index k, Index& start) const {
        const Index block = take(k, Input::BLOCKS), tap = k;
        const Index x = take(k, Across::TAPS), y = Deep::TAPS > 1 ? take(k, Down::TAPS) : k, z = Deep::TAPS > 1 ? k : 0;
        const bool is_inside = HAS_MASK ? mask & 1u << tap
            : tap < TAPS && Deep::has_tap(Deep::position(output.z, z)) && Down::has_tap(Down::position(output.y, y))
                && Across::has_tap(Across::position(output.x, x));
        const Index pixel = origin + (z * Deep::DILATION * Down::SIZE + y * Down::DILATION) * Across::SIZE + x * Across::DILATION;
        start = plane * Input::PLANE_WORDS + block_start<Input::BLOCKS>(pixel, block);
        return is_inside;
    }
};

// One thread's part. It takes the same block of each step, for one row in every PASS_ROWS. What cannot be copied
// asynchronously waits in registers from `fetch` to `deposit`, so that the products between them hide its latency.
struct Copier {
    static constexpr int PASS_ROWS = THREADS / STEP_BLOCKS;
    static constexpr int PIXEL_PASSES = blocks_for(BLOCK_PIXELS, PASS_ROWS), FILTER_PASSES = blocks_for(BLOCK_FILTERS, PASS_ROWS);
    int row, block, pixel_place, filter_place;
    Window windows[PIXEL_PASSES];
    Index filter_starts[FILTER_PASSES];
    Chunk pixels[PIXEL_PASSES], filters[FILTER_PASSES];

    DEVICE Copier(Index first_row, Index first_filter)
        : row(unsigned(thread_index()) % PASS_ROWS), block(unsigned(thread_index()) / PASS_ROWS % STEP_BLOCKS) {
        pixel_place = kept(block * PIXEL_PITCH + 16 * row), filter_place = kept(PIXEL_BYTES + block * FILTER_PITCH + 16 * row);
        EACH(pass, PIXEL_PASSES) windows[pass] = Window::of(output_of(first_row + pass * PASS_ROWS + row));
        EACH(pass, FILTER_PASSES) {
            // Filters past the end repeat the last one. Their blocks are padded with zeros to whole steps of 4.
            const Index filter = smaller(first_filter + pass * PASS_ROWS + row, 32 * blocks_for(FILTERS, 32) - 1);
            filter_starts[pass] = block_start<4 * blocks_for(BLOCKS, 4)>(filter, block);
        }
    }

    DEVICE bool has(int rows) const { return rows >= PASS_ROWS || row < rows; }
    DEVICE int pixel_offset(int stage, int pass) const { return stage + pixel_place + 16 * PASS_ROWS * pass; }
    DEVICE int filter_offset(int stage, int pass) const { return stage + filter_place + 16 * PASS_ROWS * pass; }

    DEVICE void fetch(const Arguments& a, int plane, Index step, int stage) {
        if (has(BLOCK_PIXELS)) EACH(pass, PIXEL_PASSES) {
            Index start;
            const bool is_there = windows[pass].locate(plane, step * STEP_BLOCKS + block, start);
            if constexpr (COPIES_ASYNC) {
                copy_async_cached(pixel_offset(stage, pass), a.input.buffer, start, is_there);
            } else {
                pixels[pass] = load_or_zeros<16>(a.input.buffer, start, is_there);
            }
        }
        if (has(BLOCK_FILTERS)) EACH(pass, FILTER_PASSES) {
            const Index start = filter_starts[pass] + 32 * STEP_BLOCKS * step;
            if constexpr (COPIES_ASYNC) {
                copy_async(filter_offset(stage, pass), a.weights, start, true);
            } else {
                filters[pass] = load<16>(a.weights, start);
            }
        }
    }

    DEVICE void deposit(int stage) const {
        if constexpr (!COPIES_ASYNC) {
            if (has(BLOCK_PIXELS)) EACH(pass, PIXEL_PASSES) store_shared(pixel_offset(stage, pass), pixels[pass]);
            if (has(BLOCK_FILTERS)) EACH(pass, FILTER_PASSES) store_shared(filter_offset(stage, pass), filters[pass]);
        }
    }

    // Whether any of the inputs that this thread copies is a zero. Several loads are under way at a time.
    DEVICE bool finds_zero(const Arguments& a) const {
        constexpr int ROUNDS = blocks_for(STEPS, blocks_for(10, PIXEL_PASSES)), ROUND_STEPS = blocks_for(STEPS, ROUNDS);
        Word any = 0;
        if (has(BLOCK_PIXELS)) ROLLED for (Index round = 0; round < ROUNDS; ++round) EACH(i, ROUND_STEPS) EACH(pass, PIXEL_PASSES) {
            Index start;
            const bool is_there = windows[pass].locate(1, smaller(round * ROUND_STEPS + i, STEPS - 1) * STEP_BLOCKS + block, start);
            const Chunk zeros = load_or_zeros<16>(a.input.buffer, start, is_there);
            any |= zeros[0] | zeros[1] | zeros[2] | zeros[3];
        }
        return any != 0;
    }
};
