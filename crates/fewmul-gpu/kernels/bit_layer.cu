// A convolution or a MatMul on bits, as in BTC-BNN. Pixels are the rows, so one image fills the
// patches (MMA tiles of 16 pixels by 32 filters). Operands come straight from global memory, in whole lines.
//
// With a for a plane's bits and W for the weights as ±1, a sum is 2·Σ a·W − Σ W, and the plane of zeros
// adds its own Σ a·W once. A tap in the padding is read as no bits, and its Σ W is left out.
//
// A wave has PATCHES patches of pixels for one patch of filters. With POOLS those are the four corners of the
// same 2×2 blocks, so a lane takes their maximum by itself.

using Input = decltype(Arguments::input);
constexpr Index TAPS = Deep::TAPS * Down::TAPS * Across::TAPS, BLOCKS = TAPS * Input::BLOCKS;
constexpr Index STEPS = blocks_for(BLOCKS, STEP_BLOCKS), FILTER_PATCHES = blocks_for(FILTERS, 32);
constexpr Index HEIGHT = Down::OUTPUTS >> POOLS, WIDTH = Across::OUTPUTS >> POOLS, PIXELS = BATCH * Deep::OUTPUTS * HEIGHT * WIDTH;
constexpr int WAVE_PIXELS = POOLS ? 16 : 16 * PATCHES;
constexpr bool IS_PADDED = Deep::IS_PADDED || Down::IS_PADDED || Across::IS_PADDED;
static_assert(!POOLS || PATCHES == 4, "");

// Pixels past the end repeat the last one, and are dropped.
DEVICE At stored_at(Index pixel) {
    pixel = smaller(pixel, PIXELS - 1);
    const Index x = take(pixel, WIDTH), y = take(pixel, HEIGHT), z = take(pixel, Deep::OUTPUTS);
    return {pixel, 0, z, y, x, 0};
}

// Finds the input pixel of a tap, and tells whether it is one rather than padding.
DEVICE bool locate(At output, Index tap, Index& pixel) {
    const Index x = Across::position(output.x, take(tap, Across::TAPS)), y = Down::position(output.y, take(tap, Down::TAPS));
    const Index z = Deep::position(output.z, tap);
    const bool is_inside = Deep::has_tap(z) && Down::has_tap(y) && Across::has_tap(x);
    pixel = is_inside ? ((output.n * Deep::SIZE + z) * Down::SIZE + y) * Across::SIZE + x : 0;
    return is_inside;
}

DEVICE Pixels load_pixels(const Arguments& a, const At (&outputs)[RUNS], int plane, Index step, int lane) {
    Pixels pixels{};
    EACH(run, RUNS) EACH(i, STEP_BLOCKS) {
        Index tap = step * STEP_BLOCKS + i, pixel;
        const Index block = take(tap, Input::BLOCKS);
        if (tap < TAPS && locate(outputs[run], tap, pixel)) {
            pixels[run][i] = load<PART_BYTES>(a.input.buffer, Input::index(plane, pixel, 4 * block) + part_start(lane));
        }
    }
    return pixels;
}

DEVICE Filters load_filters(const Arguments& a, Index patch, Index step, int lane) {
    Filters filters{};
    EACH(row, FILTER_ROWS) EACH(i, STEP_BLOCKS) {
        const Index block = step * STEP_BLOCKS + i, start = block_start<BLOCKS>(32 * patch + filter_row(row, lane), block);
        if (BLOCKS % STEP_BLOCKS == 0 || block < BLOCKS) filters[row][i] = load<PART_BYTES>(a.weights, start + part_start(lane));
    }
    return filters;
}

KERNEL void KERNEL_NAME(Arguments a) {
    // The waves of a block share their pixels, which then come from the cache.
    Index rest = block_index() * (THREADS / WAVE) + wave_index();
    const Index patch = take(rest, FILTER_PATCHES), first_pixel = rest * WAVE_PIXELS;
    if (first_pixel >= PIXELS) return;
    const int lane = lane_index();
    const auto pixel_of = [&](int i, int run) { return first_pixel + (POOLS ? 0 : 16 * i) + run_pixel(run, lane); };
    At outputs[PATCHES][RUNS];
    EACH(i, PATCHES) EACH(run, RUNS) {
        At& at = outputs[i][run] = stored_at(pixel_of(i, run));
        if (POOLS) at.y = 2 * at.y + i / 2, at.x = 2 * at.x + i % 2;
    }

    // Both counts end as twice those of the first plane, plus those of the zeros.
    Counts counts[PATCHES] = {};
    int ones[PATCHES][RUNS] = {};
    ROLLED for (Index step = 0; step < STEPS; ++step) {
        const Filters filters = load_filters(a, patch, step, lane);
        EACH(i, PATCHES) {
            const Pixels pixels = load_pixels(a, outputs[i], 0, step, lane);
            count(counts[i], pixels, filters);
            if (PATH != XOR) EACH(run, RUNS) ones[i][run] += ones_in(pixels[run]);
        }
    }
    EACH(i, PATCHES) EACH(run, RUNS) {
        ones[i][run] *= 2;
        EACH(filter, 8) counts[i][run][filter] *= 2;
    }

    // Zeros are rare, so only the patches and steps that have one are multiplied again.
    if constexpr (Input::PLANES > 1) ROLLED for (Index step = 0; step < STEPS; ++step) EACH(i, PATCHES) {
        const Pixels zeros = load_pixels(a, outputs[i], 1, step, lane);
        int own[RUNS], any = 0;
        EACH(run, RUNS) any |= own[run] = ones_in(zeros[run]);
        if (!wave_ballot(any)) continue;
        const Filters filters = load_filters(a, patch, step, lane);
        count(counts[i], zeros, filters);
        if constexpr (PATH == XOR) {
            // -Σ a·W is a xor w less the ones of w, and those are 128 less its xor with all ones.
            Pixels all;
            EACH(run, RUNS) all[run][0][0] = ~0u, own[run] = 128;
            count(counts[i], all, filters);
        }
        EACH(run, RUNS) ones[i][run] += own[run];
    }

    // `a.totals` has Σ W of each tap, and after them that of the whole filter.
    const Index filter = 32 * patch + lane % 4 * 8;
    const auto total = [&](Index tap) { return a.totals.read<8>({0, 0, 0, 0, tap, filter}); };
    EACH(run, RUNS) {
        Floats<8> largest;
        EACH(i, PATCHES) {
            At at = outputs[i][run];
            at.channel = filter;
            Floats<8> sums = PATH == XOR ? filled<8>(0) : total(TAPS);
            const int base = PATH == XOR ? int(TAPS * CHANNELS) + ones[i][run] : -of_row(ones[i][run]);
            EACH(f, 8) sums[f] = base + (PATH == XOR ? -1 : 2) * counts[i][run][f] - sums[f];
            if constexpr (IS_PADDED) ROLLED for (Index tap = 0, pixel; tap < TAPS; ++tap) {
                if (!locate(at, tap, pixel)) add_scaled(sums, 1.0f, total(tap));
            }
            const Floats<8> values = epilogue<8>(a, at, sums);
            EACH(f, 8) largest[f] = POOLS && i > 0 ? maximum(largest[f], values[f]) : values[f];
            if (POOLS && i < 3) continue;
            at.y >>= POOLS, at.x >>= POOLS;
            put(a.result, at, pixel_of(i, run), pixel_of(i, run) < PIXELS, after_pooling<8>(a, at, largest));
        }
    }
}
