// The gradient of a filter by WinRS, for one stretch of the output's columns, in one kernel.
//
// The stretch is cut into units of LENGTH columns. A unit of the output's gradient and the POINTS inputs
// under it give TAPS neighbouring taps, by POINTS products. WAVES_DOWN × WAVES_ACROSS waves sum those of one
// point over the units, which are the K of a GEMM of the inputs' rows by the filters. A row is a channel
// at one place in the filter, so a stem's few channels still fill a patch (see `matrix/patch.h`).
//
// Without Winograd, the points are just neighbouring outputs, all of which add to one tap. That is a
// GEMM with split-K among the waves, and it takes any stride.
//
// The units are shared out among SEGMENTS groups of blocks. The first sums into the result, and each
// other into a bucket of its own.

constexpr int POINT_WAVES = WAVES_DOWN * WAVES_ACROSS;
constexpr int BLOCK_ROWS = WAVES_DOWN * PATCHES_DOWN * PATCH_PIXELS, BLOCK_FILTERS = WAVES_ACROSS * PATCHES_ACROSS * PATCH_FILTERS;
// The channels are padded to whole chunks, so that no chunk has rows of two places.
constexpr Index PIECES_ACROSS = blocks_for(Across::TAPS, TAPS), PLACE_ROWS = blocks_for(CHANNELS, PER_CHUNK) * PER_CHUNK;
constexpr Index ROWS = Deep::TAPS * Down::TAPS * PIECES_ACROSS * PLACE_ROWS;
constexpr Index UNITS = BATCH * Deep::OUTPUTS * Down::OUTPUTS * ROW_UNITS, STEPS = blocks_for(UNITS, STEP_DEPTH);

// A stage of shared memory has a panel of the inputs' rows and then one of the filters, for each point.
constexpr int POINT_BYTES = (BLOCK_ROWS + BLOCK_FILTERS) * ROW_BYTES, STAGE_BYTES = POINTS * POINT_BYTES;
static_assert(STAGES * STAGE_BYTES == SHARED_BYTES && THREADS == POINTS * POINT_WAVES * WAVE, "");

// An item is some neighbouring rows at one column. Wide waves take half chunks, so that every thread has one.
constexpr int ITEM_BYTES = 16 * 32 / WAVE, PER_ITEM = ITEM_BYTES / sizeof(Operand), CHUNK_ITEMS = 16 / ITEM_BYTES;
using Item = Bits<ITEM_BYTES>;

// A unit's first output.
DEVICE At unit_origin(Index unit, Index group) {
    Index across = take(unit, ROW_UNITS);
    const Index y = take(unit, Down::OUTPUTS), z = take(unit, Deep::OUTPUTS), phase = take(across, SPACING);
    return {unit, group, z, y, FIRST_COLUMN + across * SPACING * LENGTH + phase, 0};
}

// No unit starts further right. Tests of the edges that cannot fail there or at the first are left out.
constexpr Index LAST_ORIGIN = FIRST_COLUMN + (ROW_UNITS - 1) / SPACING * SPACING * LENGTH + SPACING - 1;

// Whether column i of a unit is in the stretch. Only without Winograd can a unit reach past it.
DEVICE bool is_in_stretch(At origin, int i) {
    return IS_WINOGRAD || LAST_ORIGIN + i < END_COLUMN || origin.x + i < END_COLUMN;
}

// A row's place in the filter: its first tap on each axis, and its channel.
DEVICE At row_place(Index row) {
    const Index channel = take(row, PLACE_ROWS), piece = take(row, PIECES_ACROSS), y = take(row, Down::TAPS);
    return {0, 0, row, y, piece * TAPS, channel};
}

// The input's rows from `row` on, at the COLUMNS columns of a unit.
struct InputRows {
    using Source = decltype(Arguments::input);
    static constexpr int COLUMNS = POINTS, PANEL_ROWS = BLOCK_ROWS, PANEL = 0;
    static DEVICE Source source(const Arguments& a) { return a.input; }
    static DEVICE float matrix(int point, int i) { return input_matrix(point, i); }

    At place;
    bool is_real;

    static DEVICE InputRows from(Index row) {
        const At place = row_place(row);
        return {place, (ROWS % BLOCK_ROWS == 0 || row < ROWS) && (CHANNELS == PLACE_ROWS || place.channel < CHANNELS)};
    }

    // The unit's part of the sum is the same for all rows, and the row's for all steps.
    DEVICE WideIndex index(At origin, int i) const {
        const At first{origin.n, origin.group, Deep::position(origin.z, 0), Down::position(origin.y, 0), Across::position(origin.x, 0), 0};
        const At tap{0, 0, place.z * Deep::DILATION, place.y * Down::DILATION, place.x * Across::DILATION, place.channel};
        const At column{0, 0, 0, 0, Across::position(i * SPACING, 0) - Across::position(0, 0), 0};
        return beyond(Source::index(first) + Source::distance(tap), Source::distance(column));
    }

    DEVICE bool has(At origin, int i) const {
        const bool is_never_padding = Across::contains(Across::position(FIRST_COLUMN + i * SPACING, 0))
            && Across::contains(Across::position(LAST_ORIGIN + i * SPACING, (PIECES_ACROSS - 1) * TAPS));
        return is_real & Deep::has_tap(Deep::position(origin.z, place.z)) & Down::has_tap(Down::position(origin.y, place.y))
            & (is_never_padding || Across::contains(Across::position(origin.x + i * SPACING, place.x))) & is_in_stretch(origin, i);
    }
};

// Likewise for the output's gradient, whose rows are the filters.
struct GradientRows {
    using Source = decltype(Arguments::gradient);
    static constexpr int COLUMNS = LENGTH, PANEL_ROWS = BLOCK_FILTERS, PANEL = BLOCK_ROWS * ROW_BYTES;
    static DEVICE Source source(const Arguments& a) { return a.gradient; }
    static DEVICE float matrix(int point, int i) { return gradient_matrix(point, i); }

    At place;

    static DEVICE GradientRows from(Index filter) { return {{0, 0, 0, 0, 0, filter}}; }

    DEVICE WideIndex index(At origin, int i) const {
        return beyond(Source::index(origin) + Source::distance(place), Source::distance({0, 0, 0, 0, i * SPACING, 0}));
    }

    DEVICE bool has(At origin, int i) const {
        return (FILTERS % BLOCK_FILTERS == 0 || place.channel < FILTERS) & is_in_stretch(origin, i);
    }
};

// One thread's part in bringing an operand's panels into shared memory. It has one unit of each step, and
// there an item of rows for each pass.
template <class Rows> struct Share {
    using Source = typename Rows::Source;
    using Line = Array<Item, Rows::COLUMNS>;

    // Whole chunks are fetched a step ahead: into the other stage, where they are then transformed, or else into
    // registers if the accumulators leave any. Other layouts are gathered when they are needed.
    static constexpr bool HAS_CHUNKS = Source::template HAS_CHUNKS<Operand>;
    static constexpr bool IS_COPIED = HAS_CHUNKS && STAGES == 2, IS_HELD = HAS_CHUNKS && STAGES == 1 && HAS_SPARE_REGISTERS;

    // Neighbouring lanes take what lies together: up to a line of chunks, or else neighbouring units.
    static constexpr int CHUNKS = Rows::PANEL_ROWS / PER_CHUNK, PASS_CHUNKS = THREADS / CHUNK_ITEMS / STEP_DEPTH;
    static constexpr int PASSES = blocks_for(CHUNKS, PASS_CHUNKS), SIZES = CHUNKS | PASS_CHUNKS | 8;
    static constexpr int TOGETHER = Source::IS_CHANNELS_LAST ? SIZES & -SIZES : 1;

    int unit, first_chunk, within_chunk;
    Rows rows[PASSES];
    Line held[PASSES];

    DEVICE Share(Index first_row) {
        Index rest = thread_index();
        within_chunk = take(rest, CHUNK_ITEMS) * ITEM_BYTES, first_chunk = take(rest, TOGETHER), unit = take(rest, STEP_DEPTH);
        first_chunk += rest * TOGETHER;
        EACH(pass, PASSES) rows[pass] = Rows::from(first_row + chunk(pass) * PER_CHUNK + within_chunk / int(sizeof(Operand)));
    }

    DEVICE int chunk(int pass) const { return pass * PASS_CHUNKS + first_chunk; }
    DEVICE bool has(int pass) const { return (pass + 1) * PASS_CHUNKS <= CHUNKS || chunk(pass) < CHUNKS; }

    DEVICE int offset(int stage, int pass, int point) const {
        return stage + point * POINT_BYTES + Rows::PANEL + panel_offset(chunk(pass), 0, unit) + within_chunk;
    }

    // Units from `end` on are zeros.
    DEVICE Line read(const Arguments& a, Index group, Index step, Index end, int pass) const {
        const Index own = step * STEP_DEPTH + unit;
        const At origin = unit_origin(own, group);
        Line line;
        EACH(i, Rows::COLUMNS) {
            const bool is_there = (own < end) & rows[pass].has(origin, i);
            line[i] = Rows::source(a).template read_packed<Operand, PER_ITEM>(rows[pass].index(origin, i), rows[pass].place.channel, is_there);
        }
        return line;
    }

    DEVICE void fetch(const Arguments& a, Index group, Index step, Index end, int stage) {
        const Index own = step * STEP_DEPTH + unit;
        const At origin = unit_origin(own, group);
        EACH(pass, PASSES) if (has(pass)) {
            if constexpr (IS_HELD) held[pass] = read(a, group, step, end, pass);
            if constexpr (IS_COPIED) EACH(i, Rows::COLUMNS) {
                const bool is_there = (own < end) & rows[pass].has(origin, i);
                copy_async(offset(stage, pass, i), Rows::source(a).buffer, rows[pass].index(origin, i), is_there);
            }
        }
    }

    // Leaves the step's points in its stage.
    DEVICE void finish(const Arguments& a, Index group, Index step, Index end, int stage) const {
        if constexpr (IS_WINOGRAD || !IS_COPIED) EACH(pass, PASSES) if (has(pass)) {
            Line line;
            if constexpr (IS_COPIED) {
                EACH(i, Rows::COLUMNS) line[i] = load_shared<ITEM_BYTES>(offset(stage, pass, i));
            } else {
                line = IS_HELD ? held[pass] : read(a, group, step, end, pass);
            }
            if constexpr (IS_WINOGRAD) {
                const auto points = transform(line, Rows::matrix);
                EACH(point, POINTS) store_shared(offset(stage, pass, point), points[point]);
            } else {
                EACH(point, POINTS) store_shared(offset(stage, pass, point), line[point]);
            }
        }
    }
};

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
            const Index row = first.channel + i * PATCH_PIXELS + panel_pixel(run_pixel(quad / 2, lane));
            At at = row_place(row);
            at.group = first.group;
            at.x += tap;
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
    const int wave_row = wave_index() / WAVES_ACROSS % WAVES_DOWN * PATCHES_DOWN * PATCH_PIXELS;
    const int wave_filter = wave_index() % WAVES_ACROSS * PATCHES_ACROSS * PATCH_FILTERS;

    const auto multiply_slice = [&](Patches& patches, int stage, int slice, int lane) {
        // The swizzle repeats every 8 chunks, so the patches that are that far apart share their addresses.
        const auto panel = [&](int rows) { return stage + own_point + rows / PER_CHUNK / 8 * 8 * STEP_DEPTH * 16; };
        const auto chunk = [&](int first, int rows) { return first / PER_CHUNK + rows / PER_CHUNK % 8; };
        Pixels pixels[PATCHES_DOWN];
        EACH(i, PATCHES_DOWN) pixels[i] = load_panel_pixels(panel(i * PATCH_PIXELS), chunk(wave_row, i * PATCH_PIXELS), slice, lane);
        EACH(j, PATCHES_ACROSS) {
            const int rows = j * PATCH_FILTERS;
            const Filters filters = load_panel_filters(GradientRows::PANEL + panel(rows), chunk(wave_filter, rows), slice, lane);
            EACH(i, PATCHES_DOWN) multiply(patches[i][j], pixels[i], filters);
        }
        keep_order();
    };

    // A sum's error grows with its length, so each MOST_STEPS go to the bucket. An empty segment clears it.
    Index step = begin;
    do {
        const bool adds = ADDS || step > begin;
        const Index last = smaller(step + MOST_STEPS, end), end_unit = smaller(last * STEP_DEPTH, UNITS);
        Share<InputRows> inputs(first_row + afresh(0));
        Share<GradientRows> gradients(first_filter + afresh(0));
        const auto fetch = [&](Index step, int stage) {
            inputs.fetch(a, group, step, end_unit, stage);
            gradients.fetch(a, group, step, end_unit, stage);
            commit_copies();
        };

        Patches patches = {};
        int stage = 0;
        barrier();
        fetch(step, stage);
        ROLLED for (; step < last; ++step) {
            // A thread starts on the items that it has fetched itself, so a second stage saves a barrier.
            await_copies<0>();
            if (STAGES == 1) barrier();
            inputs.finish(a, group, step, end_unit, stage);
            gradients.finish(a, group, step, end_unit, stage);
            barrier();
            const int other = SHARED_BYTES - STAGE_BYTES - stage;
            fetch(step + 1, other);
            if constexpr (SLICES <= 2) {
                // Without spare registers, the fragments' addresses are worked out again in each step.
                const int lane = HAS_SPARE_REGISTERS ? lane_index() : afresh(lane_index());
                EACH(slice, SLICES) multiply_slice(patches, stage, slice, lane);
            } else {
                // The registers hold only one slice of the ordinary units' fragments.
                ROLLED for (int slice = 0; slice < SLICES; ++slice) multiply_slice(patches, stage, slice, afresh(lane_index()));
            }
            stage = other;
        }
        await_copies<0>();
        const At first{first_filter + wave_filter + afresh(0), group, 0, 0, 0, first_row + wave_row + afresh(0)};
        deposit(a, patches, first, segment, adds);
    } while (step < end);
}
