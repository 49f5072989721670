// The gradient of a filter by WinRS, for one stretch of the output's columns, in one kernel.
//
// The stretch is cut into units of LENGTH columns. A unit of the output's gradient and the POINTS inputs
// under it give TAPS neighbouring taps, by POINTS products. WAVES_DOWN × WAVES_ACROSS waves sum those of one
// point over the units, which are the K of a GEMM of the inputs' rows by the filters. `winrs/units.h` says
// what those are, and `winrs/share.h` fetches and transforms them.
//
// Without Winograd, the points are just neighbouring outputs, all of which add to one tap. That is a
// GEMM with split-K among the waves, and it takes any stride.
//
// The units are shared out among SEGMENTS groups of blocks. The first sums into the result, and each
// other into a bucket of its own.

constexpr int POINT_WAVES = WAVES_DOWN * WAVES_ACROSS;
static_assert(THREADS == POINTS * POINT_WAVES * WAVE, "");

using Patches = Patch[PATCHES_DOWN][PATCHES_ACROSS];

// The output transform, across the points. It takes a patch at a time, and adds that to a bucket. The waves
// of point t take tap t. `first` has the wave's first filter and row.
DEVICE void deposit(const Arguments& a, const Patches& patches, At first, Index segment, bool adds) {
    static_assert(THREADS * RUNS * 32 <= SHARED_BYTES, "");
    const int lane = afresh(lane_index()), tap = wave_index() / POINT_WAVES, in_point = wave_index() % POINT_WAVES;
    const auto offset = [&](int point, int run, int part) {
        return ((((point * POINT_WAVES + in_point) * RUNS + run) * 2 + part) * WAVE + lane) * 16;
    };
    float* const bucket = segment == 0 ? a.result.buffer : a.buckets;
    EACH(i, PATCHES_DOWN) EACH(j, PATCHES_ACROSS) {
        barrier();
        EACH(run, RUNS) EACH(part, 2) {
            const Floats<8> v = sums_of(patches[i][j], run);
            store_shared(offset(tap, run, part), narrow<float, 4>({{v[4 * part], v[4 * part + 1], v[4 * part + 2], v[4 * part + 3]}}));
        }
        barrier();
        if (tap >= TAPS) continue;
        ROLLED for (int quad = 0; quad < 2 * RUNS; ++quad) {
            Floats<4> sums = empty_sum<4>();
            EACH(point, POINTS) {
                const float factor = output_matrix(tap, point);
                // A point that has no part in a tap may hold the NaN of an input that has none either.
                if (factor != 0) add_scaled(sums, factor, widen<float, 4>(load_shared(offset(point, quad / 2, quad % 2))));
            }
            const Index row = first.channel + (SLIDES ? 0 : i * PATCH_PIXELS) + panel_pixel(run_pixel(quad / 2, lane));
            At at = row_place(row);
            at.group = first.group;
            at.x += tap;
            if (SLIDES) at.y = i;
            EACH(k, 4) {
                at.n = first.n + j * PATCH_FILTERS + panel_filter(run_filter(quad / 2, lane) + quad % 2 * 4 + k);
                if (row >= ROWS || at.channel >= CHANNELS || at.x >= Across::TAPS || at.n >= FILTERS) continue;
                const Index place = a.result.index(at) + (segment == 0 ? 0 : (segment - 1) * BUCKET_SIZE);
                store<4>(bucket, place, {{as_word(sums[k] + (adds ? reload(bucket, place) : 0))}});
            }
        }
    }
}

KERNEL void KERNEL_NAME(Arguments a) {
    // Neighbouring blocks take the same units, which then come from the cache.
    Index rest = block_index();
    const Index first_row = take(rest, blocks_for(ROWS, BLOCK_ROWS)) * BLOCK_ROWS;
    const Index first_filter = take(rest, blocks_for(FILTERS, BLOCK_FILTERS)) * BLOCK_FILTERS;
    const Index group = take(rest, GROUPS), segment = rest;
    const Index begin = (long long)STEPS * segment / SEGMENTS, end = (long long)STEPS * (segment + 1) / SEGMENTS;
    const int own_point = wave_index() / POINT_WAVES * POINT_BYTES;
    const int wave_row = wave_index() / WAVES_ACROSS % WAVES_DOWN * WAVE_ROWS;
    const int wave_filter = wave_index() % WAVES_ACROSS * WAVE_FILTERS;

    const auto multiply_slice = [&](Patches& patches, Index step, int slice, int lane) {
        // The swizzle repeats every 8 chunks, so the patches that are that far apart share their addresses.
        const auto skipped = [&](int rows) { return own_point + rows / PER_CHUNK / 8 * 8 * STEP_DEPTH * 16; };
        const auto chunk = [&](int first, int rows) { return first / PER_CHUNK + rows / PER_CHUNK % 8; };
        Pixels pixels[PATCHES_DOWN];
        EACH(i, PATCHES_DOWN) {
            const int rows = SLIDES ? 0 : i * PATCH_PIXELS, panel = panel_of<InputRows>(SLIDES ? step - LEAD + i : step);
            pixels[i] = load_panel_pixels(panel + skipped(rows), chunk(wave_row, rows), slice, lane);
        }
        EACH(j, PATCHES_ACROSS) {
            const int rows = j * PATCH_FILTERS, panel = panel_of<GradientRows>(step);
            const Filters filters = load_panel_filters(panel + skipped(rows), chunk(wave_filter, rows), slice, lane);
            EACH(i, PATCHES_DOWN) multiply(patches[i][j], pixels[i], filters);
        }
        keep_order();
    };

    // Sums the steps of a strip from `first` up to `last`.
    const auto sum_steps = [&](Patches& patches, Index strip, Index first, Index last) {
        Share<InputRows> inputs(first_row + afresh(0));
        Share<GradientRows> gradients(first_filter + afresh(0));
        const auto fetch = [&](Index step) {
            inputs.fetch(a, group, strip, step, last);
            gradients.fetch(a, group, strip, step, last);
            commit_copies();
        };
        barrier();
        fetch(first - LEAD);
        ROLLED for (Index step = first - LEAD; step < last; ++step) {
            // A thread starts on the items that it has fetched itself, so a second stage saves a barrier.
            await_copies<0>();
            if (STAGES == 1) barrier();
            inputs.finish(a, group, strip, step);
            gradients.finish(a, group, strip, step);
            barrier();
            fetch(step + 1);
            if (SLIDES && step < first) continue;
            if constexpr (SLICES <= 2) {
                // Without spare registers, the fragments' addresses are worked out again in each step.
                const int lane = HAS_SPARE_REGISTERS ? lane_index() : afresh(lane_index());
                EACH(slice, SLICES) multiply_slice(patches, step, slice, lane);
            } else {
                // The registers hold only one slice of the ordinary units' fragments.
                ROLLED for (int slice = 0; slice < SLICES; ++slice) multiply_slice(patches, step, slice, afresh(lane_index()));
            }
        }
        await_copies<0>();
    };

    // A sum's error grows with its length, so each MOST_STEPS go to the bucket. An empty segment clears it.
    Index step = begin;
    do {
        const bool adds = ADDS || step > begin;
        const Index last = smaller(step + MOST_STEPS, end);
        Patches patches = {};
        if constexpr (SLIDES) {
            ROLLED while (step < last) {
                const Index strip = UnsignedIndex(step) / STRIP_STEPS, start = strip * STRIP_STEPS;
                const Index stop = smaller(start + STRIP_STEPS, last);
                sum_steps(patches, strip, step - start, stop - start);
                step = stop;
            }
        } else {
            sum_steps(patches, 0, step, last);
            step = last;
        }
        const At first{first_filter + wave_filter + afresh(0), group, 0, 0, 0, first_row + wave_row + afresh(0)};
        deposit(a, patches, first, segment, adds);
    } while (step < end);
}
