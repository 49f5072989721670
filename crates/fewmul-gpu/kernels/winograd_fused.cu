// Fused Winograd on the matrix units: no transformed activation reaches global memory.
//
// Each row of points has WAVES_ACROSS waves, one for each patch of filters (see `matrix/patch.h`).
// In a step they transform that row of the block's tiles into shared memory, and multiply it. No two waves
// need the same weights, so those go straight from global memory to registers. If the input can be copied
// asynchronously, the next step's tiles arrive in a second buffer during the GEMM.

constexpr int BLOCK_TILES = PATCHES_DOWN * PATCH_PIXELS;
constexpr Index STEPS = blocks_for(CHANNELS, STEP_DEPTH), FILTER_PATCHES = blocks_for(FILTERS, PATCH_FILTERS);
constexpr bool IS_STAGED = COPIES_ASYNC && READS_CHUNKS;

// Shared memory has [point][tile] rows, and after them the inputs in the same form.
constexpr int POINT_BYTES = BLOCK_TILES * ROW_BYTES, INPUTS = POINTS * POINTS * POINT_BYTES;
static_assert((IS_STAGED ? 2 : 1) * INPUTS == SHARED_BYTES && THREADS == POINTS * WAVES_ACROSS * WAVE, "");

// The waves of a row share out its tiles' bytes: in chunks to copy them, and in items to transform
// them. Beside the accumulators of the larger tile, there are only the registers for half a chunk.
constexpr int ROW_THREADS = WAVES_ACROSS * WAVE, ITEM_BYTES = TILE == 4 ? 8 : 16, PER_ITEM = ITEM_BYTES / sizeof(Operand);
static_assert(POINT_BYTES % (ROW_THREADS * (IS_STAGED ? 16 : ITEM_BYTES)) == 0, "");

// One thread's part of a tile.
struct Part {
    At origin;
    Index channel;
    int within_point;

    // Tiles past the end repeat the last one, and their accumulators are dropped.
    DEVICE Part(Index first_tile, Index step, unsigned byte)
        : origin(tile_origin(smaller(first_tile + int(byte / ROW_BYTES), TILES - 1))),
          channel(step * STEP_DEPTH + byte % ROW_BYTES / int(sizeof(Operand))),
          within_point(chunk_offset(byte / ROW_BYTES, byte / 16 % 4) + byte % 16) {}

    DEVICE int offset(int row, int column) const { return (row * POINTS + column) * POINT_BYTES + within_point; }

    DEVICE void fetch(const Arguments& a, int row) const {
        EACH(column, POINTS) {
            At at;
            const bool is_there = locate(origin, row, column, channel, at);
            copy_async(INPUTS + offset(row, column), a.input.buffer, is_there ? a.input.index(at) : 0, is_there);
        }
    }

    DEVICE void transform(const Arguments& a, int point_row) const {
        const auto read = [&](int row, int column) {
            if constexpr (IS_STAGED) {
                return widen<Operand, PER_ITEM>(load_shared<ITEM_BYTES>(INPUTS + offset(row, column)));
            } else {
                At at;
                const bool is_there = locate(origin, row, column, channel, at);
                return a.input.read<PER_ITEM>(at, is_there);
            }
        };
        transform_row<PER_ITEM>(point_row, read, [&](int column, const Floats<PER_ITEM>& values) {
            store_shared(offset(point_row, column), narrow<Operand, PER_ITEM>(values));
        });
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

KERNEL void KERNEL_NAME(Arguments a) {
    Index rest = block_index();
    const Index first_patch = take(rest, blocks_for(FILTER_PATCHES, WAVES_ACROSS)) * WAVES_ACROSS;
    const Index first_tile = rest * BLOCK_TILES;
    const int lane = lane_index(), row = wave_index() / WAVES_ACROSS, own_patch = wave_index() % WAVES_ACROSS;
    const unsigned in_row = own_patch * WAVE + lane;
    // A wave past the last filter repeats the patch before it, and its accumulators are dropped.
    const Index patch = smaller(first_patch + own_patch, FILTER_PATCHES - 1);

    const auto fetch = [&](Index step) {
        if constexpr (IS_STAGED) {
            if (step < STEPS) EACH(pass, POINT_BYTES / 16 / ROW_THREADS) {
                Part(first_tile, step, (pass * ROW_THREADS + afresh(in_row)) * 16).fetch(a, row);
            }
            commit_copies();
        }
    };

    Patch patches[POINTS][PATCHES_DOWN] = {};
    fetch(0);
    ROLLED for (Index step = 0; step < STEPS; ++step) {
        await_copies<0>();
        barrier();
        ROLLED for (int pass = 0; pass < POINT_BYTES / ITEM_BYTES / ROW_THREADS; ++pass) {
            Part(first_tile, step, (pass * ROW_THREADS + afresh(in_row)) * ITEM_BYTES).transform(a, row);
        }
        barrier();
        fetch(step + 1);

        EACH(column, POINTS) EACH(slice, SLICES) {
            const int point = row * POINTS + column;
            const Index start = ((point * STEPS + step) * FILTER_PATCHES + patch) * PATCH_WEIGHTS;
            Array<Chunk, PIECES> filters;
            EACH(piece, PIECES) filters[piece] = load<16>(a.weights, start + piece_offset(slice, piece, lane) / int(sizeof(Operand)));
            EACH(i, PATCHES_DOWN) {
                const int rows = point * POINT_BYTES + i * PATCH_PIXELS * ROW_BYTES;
                multiply(patches[column][i], load_pixels(rows, slice, lane), filters);
            }
        }
    }
    finish(a, patches, first_tile, first_patch);
}
