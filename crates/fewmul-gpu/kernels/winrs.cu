// The gradient of a filter by WinRS, for one stretch of the output's columns, in one kernel.
//
// The stretch is cut into units of LENGTH columns. A unit of the output's gradient and the POINTS inputs
// under it give TAPS neighbouring taps, by POINTS products. Each wave sums those of one point over the
// units, which are the K of a GEMM of the inputs' rows by the filters. A row is a channel
// at one place in the filter, so a stem's few channels still fill a patch (see `matrix/patch.h`).
//
// Without Winograd, the points are just neighbouring outputs, all of which add to one tap. That is a
// GEMM with split-K among the waves, and it takes any stride.
//
// The units are shared out among SEGMENTS groups of blocks. The first sums into the result, and each
// other into a bucket of its own.

constexpr int BLOCK_ROWS = PATCHES_DOWN * PATCH_PIXELS, BLOCK_FILTERS = PATCHES_ACROSS * PATCH_FILTERS;
constexpr Index PIECES_ACROSS = blocks_for(Across::TAPS, TAPS);
constexpr Index ROWS = Deep::TAPS * Down::TAPS * PIECES_ACROSS * CHANNELS;
constexpr Index UNITS = BATCH * Deep::OUTPUTS * Down::OUTPUTS * ROW_UNITS, STEPS = blocks_for(UNITS, STEP_DEPTH);

// Shared memory has the inputs' rows and then the filters', for each point.
constexpr int POINT_BYTES = (BLOCK_ROWS + BLOCK_FILTERS) * ROW_BYTES;
static_assert(POINTS * POINT_BYTES == SHARED_BYTES && THREADS == POINTS * WAVE, "");

// An item is 8 bytes of a row. Two lanes share a chunk, so a wave's stores have no conflicts.
constexpr int ITEM_UNITS = 8 / sizeof(Operand);

// A unit's first output.
DEVICE At unit_origin(Index unit, Index group) {
    Index across = take(unit, ROW_UNITS);
    const Index y = take(unit, Down::OUTPUTS), z = take(unit, Deep::OUTPUTS), phase = take(across, SPACING);
    return {unit, group, z, y, FIRST_COLUMN + across * SPACING * LENGTH + phase, 0};
}

// A row's place in the filter: its first tap on each axis, and its channel.
DEVICE At row_place(Index row) {
    const Index channel = take(row, CHANNELS), piece = take(row, PIECES_ACROSS), y = take(row, Down::TAPS);
    return {0, 0, row, y, piece * TAPS, channel};
}

// The rows for the points p and -p differ only in some signs, so they share two partial sums.
template <int N, class Matrix> DEVICE Floats<POINTS> transform(const Floats<N>& values, Matrix matrix) {
    Floats<POINTS> points;
    EACH(point, POINTS) {
        const bool is_paired = IS_WINOGRAD && point > 0 && point < POINTS - 1;
        if (is_paired && point % 2 == 0) continue;
        float alike = -0.0f, opposite = -0.0f;
        EACH(i, N) if (matrix(point, i) != 0) {
            (is_paired && matrix(point, i) != matrix(point + 1, i) ? opposite : alike) += matrix(point, i) * values[i];
        }
        points[point] = alike + opposite;
        if (is_paired) points[point + 1] = alike - opposite;
    }
    return points;
}

// Transforms one step of `count` rows, which lie from `first` on in each point. `of_unit(row, origin,
// is_there)` gives the points of one unit.
template <class OfUnit> DEVICE void fill_rows(int first, int count, Index step, Index group, OfUnit of_unit) {
    ROLLED for (unsigned item = afresh(thread_index()); item < unsigned(8 * count); item += THREADS) {
        const int row = item / 2 % count, part = item / 2 / count * 2 + item % 2;
        Floats<ITEM_UNITS> points[POINTS];
        EACH(i, ITEM_UNITS) {
            const Index unit = step * STEP_DEPTH + part * ITEM_UNITS + i;
            const Floats<POINTS> own = of_unit(row, unit_origin(unit, group), unit < UNITS);
            EACH(point, POINTS) points[point][i] = own[point];
        }
        const int offset = chunk_offset(first + row, part / 2) + part % 2 * 8;
        EACH(point, POINTS) store_shared(point * POINT_BYTES + offset, narrow<Operand, ITEM_UNITS>(points[point]));
    }
}

using Patches = Patch[PATCHES_DOWN][PATCHES_ACROSS];

// The output transform, across the waves. It takes a patch at a time, and adds that to a bucket. Wave t
// takes tap t.
DEVICE void deposit(const Arguments& a, const Patches& patches, At first, Index segment, bool adds) {
    const int lane = lane_index(), wave = wave_index();
    const auto offset = [&](int point, int run, int part) { return (((point * RUNS + run) * 2 + part) * WAVE + lane) * 16; };
    float* const bucket = segment == 0 ? a.result.buffer : a.buckets;
    EACH(i, PATCHES_DOWN) EACH(j, PATCHES_ACROSS) {
        barrier();
        EACH(run, RUNS) EACH(part, 2) {
            const Floats<8> v = sums_of(patches[i][j], run);
            store_shared(offset(wave, run, part), narrow<float, 4>({{v[4 * part], v[4 * part + 1], v[4 * part + 2], v[4 * part + 3]}}));
        }
        barrier();
        if (wave >= TAPS) continue;
        ROLLED for (int quad = 0; quad < 2 * RUNS; ++quad) {
            Floats<4> sums = empty_sum<4>();
            EACH(point, POINTS) {
                const float factor = output_matrix(wave, point);
                // A point that has no part in a tap may hold the NaN of an input that has none either.
                if (factor != 0) add_scaled(sums, factor, widen<float, 4>(load_shared(offset(point, quad / 2, quad % 2))));
            }
            const Index row = first.channel + i * PATCH_PIXELS + run_pixel(quad / 2, lane);
            At at = row_place(row);
            at.group = first.group;
            at.x += wave;
            EACH(k, 4) {
                at.n = first.n + j * PATCH_FILTERS + run_filter(quad / 2, lane) + quad % 2 * 4 + k;
                if (row >= ROWS || at.x >= Across::TAPS || at.n >= FILTERS) continue;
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
    const int lane = lane_index(), own_rows = wave_index() * POINT_BYTES;

    const auto of_inputs = [&](int row, At origin, bool is_there) {
        const At place = row_place(first_row + row);
        At at{origin.n, group, Deep::position(origin.z, place.z), Down::position(origin.y, place.y), 0, place.channel};
        is_there = is_there && first_row + row < ROWS && Deep::has_tap(at.z) && Down::has_tap(at.y);
        Floats<POINTS> values;
        EACH(i, POINTS) {
            const Index column = origin.x + i * SPACING;
            at.x = Across::position(column, place.x);
            values[i] = a.input.read<1>(at, is_there && Across::contains(at.x) && (IS_WINOGRAD || column < END_COLUMN))[0];
        }
        return transform(values, [](int point, int i) { return input_matrix(point, i); });
    };
    const auto of_gradient = [&](int row, At at, bool is_there) {
        at.channel = first_filter + row / PATCH_FILTERS * PATCH_FILTERS + filter_in_row(row % PATCH_FILTERS);
        Floats<LENGTH> values;
        EACH(i, LENGTH) {
            values[i] = a.gradient.read<1>(at, is_there && (IS_WINOGRAD || at.x < END_COLUMN))[0];
            at.x += SPACING;
        }
        return transform(values, [](int point, int i) { return gradient_matrix(point, i); });
    };

    // A sum's error grows with its length, so each MOST_STEPS go to the bucket. An empty segment clears it.
    Index step = begin;
    do {
        const bool adds = ADDS || step > begin;
        Patches patches = {};
        ROLLED for (const Index last = smaller(step + MOST_STEPS, end); step < last; ++step) {
            barrier();
            fill_rows(0, BLOCK_ROWS, step, group, of_inputs);
            fill_rows(BLOCK_ROWS, BLOCK_FILTERS, step, group, of_gradient);
            barrier();
            // Beside 128 accumulators, there are the registers for only one slice of one patch of filters.
            ROLLED for (int slice = 0; slice < SLICES; ++slice) EACH(j, PATCHES_ACROSS) {
                const auto filters = load_filters(own_rows + (BLOCK_ROWS + j * PATCH_FILTERS) * ROW_BYTES, slice, lane);
                EACH(i, PATCHES_DOWN) multiply(patches[i][j], load_pixels(own_rows + i * PATCH_PIXELS * ROW_BYTES, slice, lane), filters);
            }
        }
        deposit(a, patches, {first_filter + afresh(0), group, 0, 0, 0, first_row + afresh(0)}, segment, adds);
    } while (step < end);
}
