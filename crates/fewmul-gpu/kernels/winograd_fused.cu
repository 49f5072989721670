// Fused Winograd on the matrix units: no transformed activation reaches global memory.
//
// Each row of points has WAVES_ACROSS waves, one for each patch of filters (see `matrix/patch.h`). In a step
// they transform that row of the block's tiles into shared memory, then the column with the same number where
// it lies, and then multiply their row. No two waves need the same weights, so those go straight from global
// memory to registers. The next step's inputs arrive meanwhile: in a second buffer if they can be copied
// asynchronously, and else in registers.

constexpr int BLOCK_TILES = PATCHES_DOWN * PATCH_PIXELS;
constexpr Index STEPS = blocks_for(CHANNELS, STEP_DEPTH), FILTER_PATCHES = blocks_for(FILTERS, PATCH_FILTERS);

// A buffer has [point][tile] rows.
constexpr int POINT_BYTES = BLOCK_TILES * ROW_BYTES, BUFFER_BYTES = POINTS * POINTS * POINT_BYTES;
static_assert((COPIES_ASYNC ? 2 : 1) * BUFFER_BYTES == SHARED_BYTES && THREADS == POINTS * WAVES_ACROSS * WAVE, "");

// The waves of a row share out its tiles' bytes in items.
constexpr int ROW_THREADS = WAVES_ACROSS * WAVE, ITEM_BYTES = smaller(16, POINT_BYTES / ROW_THREADS);
constexpr int PASS_BYTES = ROW_THREADS * ITEM_BYTES, PASSES = POINT_BYTES / PASS_BYTES;
using Item = Bits<ITEM_BYTES>;
using Input = decltype(Arguments::input);
static_assert(Input::HAS_CHUNKS<Operand> && (ITEM_BYTES == 16 || !COPIES_ASYNC), "");

// One thread's items of a row of inputs, with all that does not change from step to step.
struct Share {
    int row, within_point;
    Index channel, starts[PASSES];
    // A bit for each column that is an input rather than padding.
    Word columns[PASSES];
    Array<Item, POINTS> held[PASSES];

    DEVICE Share(Index first_tile, int row, int byte)
        : row(row), within_point(chunk_offset(byte / ROW_BYTES, byte / 16 % 4) + byte % 16),
          channel(byte % ROW_BYTES / int(sizeof(Operand))) {
        EACH(pass, PASSES) {
            // Tiles past the end repeat the last one, and their accumulators are dropped.
            const At origin = tile_origin(smaller(first_tile + (pass * PASS_BYTES + byte) / ROW_BYTES, TILES - 1));
            columns[pass] = 0;
            EACH(column, POINTS) {
                At at;
                columns[pass] |= locate(origin, row, column, channel, at) << column;
                if (column == 0) starts[pass] = Input::index(at);
            }
        }
    }

    // Where its item of the point `first + further` lies.
    DEVICE int offset(int buffer, int pass, int first, int further) const {
        return buffer + whole(first * POINT_BYTES + within_point) + further * POINT_BYTES + pass * PASS_BYTES;
    }

    // The step after the last is zeros.
    DEVICE void fetch(const Arguments& a, Index step, int buffer) {
        EACH(pass, PASSES) {
            const bool has_channels = step * STEP_DEPTH + (CHANNELS % STEP_DEPTH == 0 ? 0 : channel) < CHANNELS;
            EACH(column, POINTS) {
                const WideIndex at = beyond(starts[pass] + step * STEP_DEPTH, Input::distance({0, 0, 0, 0, column * Across::DILATION, 0}));
                const bool is_there = has_channels & bool(columns[pass] & 1 << column);
                if constexpr (COPIES_ASYNC) {
                    copy_async(offset(buffer, pass, row * POINTS, column), a.input.buffer, at, is_there);
                } else {
                    held[pass][column] = load_or_zeros<ITEM_BYTES>(a.input.buffer, at, is_there);
                }
            }
        }
        commit_copies();
    }

    // Transforms the points that are `stride` apart from `first` on. No other thread has these items.
    template <bool IS_HELD, bool WIDENS> DEVICE void transform_line(int buffer, int first, int stride) const {
        EACH(pass, PASSES) {
            Array<Item, POINTS> line;
            EACH(i, POINTS) line[i] = IS_HELD ? held[pass][i] : load_shared<ITEM_BYTES>(offset(buffer, pass, first, i * stride));
            const auto matrix = [](int point, int i) { return input_matrix(point, i); };
            line = WIDENS ? transform_widened(line, matrix) : transform<Operand, true>(line, matrix);
            EACH(i, POINTS) store_shared(offset(buffer, pass, first, i * stride), line[i]);
        }
    }
};

// The output transform runs along the rows in registers, and down the columns through shared memory, one
// column of outputs at a time. A slot is one run of each lane of a wave, and one wave finishes it.
constexpr int WAVE_SLOTS = PATCHES_DOWN * RUNS, SLOTS = WAVES_ACROSS * WAVE_SLOTS;
static_assert(WAVE_SLOTS <= POINTS && POINTS * SLOTS * WAVE * 32 <= SHARED_BYTES, "");

DEVICE int slot_offset(int row, int slot, int part, int lane) { return (((row * SLOTS + slot) * 2 + part) * WAVE + lane) * 16; }

DEVICE void finish(const Arguments& a, const Patch (&patches)[POINTS][PATCHES_DOWN], Index first_tile, Index first_patch) {
    const int lane = lane_index(), wave = wave_index();
    const Index tile = first_tile + wave % WAVE_SLOTS / RUNS * PATCH_PIXELS + run_pixel(wave % RUNS, lane);
    // This frees a third or half of the accumulators' registers for the epilogue.
    Floats<8> sums[TILE][WAVE_SLOTS];
    EACH(x, TILE) EACH(own, WAVE_SLOTS) {
        sums[x][own] = transform_back<8>(x, [&](int point) { return sums_of(patches[point][own / RUNS], own % RUNS); });
    }
    Scatter<8> scatter{tile_origin(tile)};
    scatter.origin.channel = (first_patch + wave / WAVE_SLOTS) * PATCH_FILTERS + run_filter(wave % RUNS, lane);
    EACH(x, TILE) {
        barrier();
        EACH(own, WAVE_SLOTS) {
            const Floats<8>& v = sums[x][own];
            EACH(part, 2) {
                const int offset = slot_offset(wave / WAVES_ACROSS, wave % WAVES_ACROSS * WAVE_SLOTS + own, part, lane);
                store_shared(offset, narrow<float, 4>({{v[4 * part], v[4 * part + 1], v[4 * part + 2], v[4 * part + 3]}}));
            }
        }
        barrier();
        if (wave >= SLOTS || tile >= TILES) continue;
        Array<Floats<8>, TILE> column;
        EACH(part, 2) {
            Floats<4> rows[POINTS];
            EACH(row, POINTS) rows[row] = widen<float, 4>(load_shared(slot_offset(row, wave, part, lane)));
            EACH(y, TILE) {
                const Floats<4> v = transform_back<4>(y, [&](int row) { return rows[row]; });
                EACH(i, 4) column[y][4 * part + i] = v[i];
            }
        }
        scatter.column(a, x, column);
    }
}

// The slices of a wave's row of points in one step, and how far ahead their weights are asked for. Inputs that
// wait in registers follow the last weights, when there is room for them.
constexpr int ROW_SLICES = POINTS * SLICES, SLICES_AHEAD = SLICES == 1 || PIECES > 2 ? 1 : 2;

KERNEL void KERNEL_NAME(Arguments a) {
    Index rest = block_index();
    const Index first_patch = take(rest, blocks_for(FILTER_PATCHES, WAVES_ACROSS)) * WAVES_ACROSS;
    const Index first_tile = rest * BLOCK_TILES;
    const int lane = lane_index(), row = wave_index() / WAVES_ACROSS, own_patch = wave_index() % WAVES_ACROSS;
    // A wave past the last filter repeats the patch before it, and its accumulators are dropped.
    const Index patch = smaller(first_patch + own_patch, FILTER_PATCHES - 1);

    const int lane_weight = whole(lane % PIECE_CHUNKS * PER_CHUNK);
    const auto load_filters = [&](Index step, int own) {
        const int column = own / SLICES, slice = own % SLICES;
        const Index start = ((row * POINTS * STEPS + step) * FILTER_PATCHES + patch) * PATCH_WEIGHTS + lane_weight;
        Filters filters;
        EACH(piece, PIECES) {
            const int in_patch = piece_offset(slice, piece) / int(sizeof(Operand));
            filters[piece] = load<16>(a.weights, beyond(start, column * STEPS * FILTER_PATCHES * PATCH_WEIGHTS + in_patch));
        }
        return filters;
    };

    const auto load_points = [&](int buffer, int own) {
        const int rows = buffer + whole(row * POINTS * POINT_BYTES) + own / SLICES * POINT_BYTES;
        Array<Pixels, PATCHES_DOWN> points;
        EACH(i, PATCHES_DOWN) points[i] = load_pixels(rows + i * PATCH_PIXELS * ROW_BYTES, own % SLICES, lane);
        return points;
    };

    Share share(first_tile, row, (own_patch * WAVE + lane) * ITEM_BYTES);
    Patch patches[POINTS][PATCHES_DOWN] = {};
    int buffer = 0;
    share.fetch(a, 0, buffer);
    // Knowing that the steps are few, the assembler merges them with the epilogue, and spills. The weights are never null.
    const Index steps = STEPS + !a.weights;
    ROLLED for (Index step = 0; step < steps; ++step) {
        // A thread starts on the items that it has fetched itself, so a second buffer saves a barrier.
        await_copies<0>();
        if (!COPIES_ASYNC) barrier();
        share.transform_line<!COPIES_ASYNC, false>(buffer, row * POINTS, 1);
        barrier();
        const int other = SHARED_BYTES - BUFFER_BYTES - buffer;
        // The output transform enlarges this pass's roundings along both axes, by too much for F(4,3) on halves.
        share.transform_line<false, TILE == 4 && sizeof(Operand) == 2>(buffer, row, POINTS);
        Filters filters[ROW_SLICES];
        EACH(own, SLICES_AHEAD) filters[own] = load_filters(step, own);
        if (COPIES_ASYNC) share.fetch(a, step + 1, other);
        barrier();

        Array<Pixels, PATCHES_DOWN> points = load_points(buffer, 0), next;
        EACH(own, ROW_SLICES) {
            if (own + SLICES_AHEAD < ROW_SLICES) filters[own + SLICES_AHEAD] = load_filters(step, own + SLICES_AHEAD);
            if (own + 1 < ROW_SLICES) next = load_points(buffer, own + 1);
            if (!COPIES_ASYNC && own + SLICES_AHEAD == ROW_SLICES - 1) share.fetch(a, step + 1, other);
            keep_order();
            EACH(i, PATCHES_DOWN) multiply(patches[own / SLICES][i], points[i], filters[own]);
            points = next;
        }
        buffer = other;
    }
    await_copies<0>();
    finish(a, patches, first_tile, first_patch);
}
