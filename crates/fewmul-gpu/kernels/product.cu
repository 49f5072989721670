// Implicit GEMM: a convolution as a product of [pixels, taps × channels] by [taps × channels, filters],
// whose first factor is gathered on the way into shared memory. A dense layer is a 1×1 convolution, and
// unfused Winograd has a batched GEMM, with a group for each point.
//
// A block has WAVES_DOWN × WAVES_ACROSS waves, and each has PATCHES_DOWN × PATCHES_ACROSS patches (see
// `matrix/patch.h`). Split-K's SPLITS partial sums are stored one after another along the batch.

constexpr int BLOCK_PIXELS = WAVES_DOWN * PATCHES_DOWN * PATCH_PIXELS;
constexpr int BLOCK_PATCHES = WAVES_ACROSS * PATCHES_ACROSS;
constexpr Index PIXELS = BATCH * Deep::OUTPUTS * Down::OUTPUTS * Across::OUTPUTS;
constexpr Index DEPTH = Deep::TAPS * Down::TAPS * Across::TAPS * CHANNELS;
constexpr Index STEPS = blocks_for(DEPTH, STEP_DEPTH), SPLIT_STEPS = blocks_for(STEPS, SPLITS);
constexpr Index FILTER_PATCHES = blocks_for(FILTERS, PATCH_FILTERS);

// A stage of shared memory has one step of the pixels, and then one of the filters.
constexpr int PATCH_BYTES = PATCH_FILTERS * ROW_BYTES, PIXEL_BYTES = BLOCK_PIXELS * ROW_BYTES;
constexpr int STAGE_BYTES = PIXEL_BYTES + BLOCK_PATCHES * PATCH_BYTES;
static_assert(STAGES * STAGE_BYTES == SHARED_BYTES, "");

constexpr int PIXEL_CHUNKS = PIXEL_BYTES / 16, FILTER_CHUNKS = BLOCK_PATCHES * PATCH_BYTES / 16;
constexpr int PIXEL_PASSES = blocks_for(PIXEL_CHUNKS, THREADS), FILTER_PASSES = blocks_for(FILTER_CHUNKS, THREADS);
constexpr bool COPIES_PIXELS_ASYNC = COPIES_ASYNC && READS_CHUNKS;

DEVICE At output_at(Index pixel, Index group) {
    const Index x = take(pixel, Across::OUTPUTS), y = take(pixel, Down::OUTPUTS), z = take(pixel, Deep::OUTPUTS);
    return {pixel, group, z, y, x, 0};
}

// Finds element k of an output's window, and tells whether it is an input rather than padding.
DEVICE bool locate(At output, Index k, At& input) {
    const bool is_inside = DEPTH % STEP_DEPTH == 0 || k < DEPTH;
    input = output;
    input.channel = take(k, CHANNELS);
    input.x = Across::position(output.x, take(k, Across::TAPS));
    input.y = Down::position(output.y, take(k, Down::TAPS));
    input.z = Deep::position(output.z, k);
    return is_inside && Deep::has_tap(input.z) && Down::has_tap(input.y) && Across::has_tap(input.x);
}

// One thread's part in bringing a step into shared memory. What cannot be copied asynchronously waits
// in registers from `fetch` to `deposit`, so that the MMAs between them hide its latency.
struct Copier {
    int thread;
    Index group, first_patch;
    At outputs[PIXEL_PASSES];
    Chunk pixels[PIXEL_PASSES], filters[FILTER_PASSES];

    DEVICE Copier(Index group, Index first_pixel, Index first_patch)
        : thread(thread_index()), group(group), first_patch(first_patch) {
        // Rows past the end repeat the last one, and their accumulators are dropped.
        EACH(pass, PIXEL_PASSES) outputs[pass] = output_at(smaller(first_pixel + item(pass) / 4, PIXELS - 1), group);
    }

    DEVICE int item(int pass) const { return pass * THREADS + thread; }
    DEVICE bool has(int pass, int chunks) const { return chunks % THREADS == 0 || item(pass) < chunks; }
    DEVICE int pixel_offset(int stage, int pass) const { return stage + chunk_offset(item(pass) / 4, thread % 4); }
    DEVICE int filter_offset(int stage, int pass) const { return stage + PIXEL_BYTES + 16 * item(pass); }

    DEVICE void fetch(const Arguments& a, Index step, int stage) {
        const Index k = step * STEP_DEPTH + thread % 4 * PER_CHUNK;
        EACH(pass, PIXEL_PASSES) if (has(pass, PIXEL_CHUNKS)) {
            At at;
            if constexpr (COPIES_PIXELS_ASYNC) {
                const bool is_there = locate(outputs[pass], k, at);
                copy_async(pixel_offset(stage, pass), a.input.buffer, is_there ? a.input.index(at) : 0, is_there);
            } else if constexpr (READS_CHUNKS) {
                pixels[pass] = locate(outputs[pass], k, at) ? load<16>(a.input.buffer, a.input.index(at)) : Chunk{};
            } else {
                Floats<PER_CHUNK> values;
                EACH(i, PER_CHUNK) {
                    const bool is_there = locate(outputs[pass], k + i, at);
                    values[i] = a.input.read<1>(at, is_there)[0];
                }
                pixels[pass] = narrow<Operand, PER_CHUNK>(values);
            }
        }
        const Index start = ((group * STEPS + step) * FILTER_PATCHES + first_patch) * PATCH_WEIGHTS;
        EACH(pass, FILTER_PASSES) if (has(pass, FILTER_CHUNKS)) {
            const bool is_there = FILTER_PATCHES % BLOCK_PATCHES == 0
                || first_patch + item(pass) / (PATCH_BYTES / 16) < FILTER_PATCHES;
            const Index at = is_there ? start + item(pass) * PER_CHUNK : 0;
            if constexpr (COPIES_ASYNC) {
                copy_async(filter_offset(stage, pass), a.weights, at, is_there);
            } else {
                filters[pass] = load<16>(a.weights, at);
            }
        }
    }

    DEVICE void deposit(int stage) const {
        if constexpr (!COPIES_PIXELS_ASYNC) {
            EACH(pass, PIXEL_PASSES) if (has(pass, PIXEL_CHUNKS)) store_shared(pixel_offset(stage, pass), pixels[pass]);
        }
        if constexpr (!COPIES_ASYNC) {
            EACH(pass, FILTER_PASSES) if (has(pass, FILTER_CHUNKS)) store_shared(filter_offset(stage, pass), filters[pass]);
        }
    }
};

KERNEL void KERNEL_NAME(Arguments a) {
    // Neighbouring blocks share their pixels, which then come from the cache.
    Index rest = block_index();
    const Index first_patch = take(rest, blocks_for(FILTER_PATCHES, BLOCK_PATCHES)) * BLOCK_PATCHES;
    const Index first_pixel = take(rest, blocks_for(PIXELS, BLOCK_PIXELS)) * BLOCK_PIXELS;
    const Index group = take(rest, GROUPS), split = SPLITS > 1 ? rest : 0;
    const Index first_step = split * SPLIT_STEPS, steps = smaller(SPLIT_STEPS, STEPS - first_step);
    const int lane = lane_index();
    const int wave_row = wave_index() / WAVES_ACROSS * PATCHES_DOWN * PATCH_PIXELS;
    const int wave_patch = wave_index() % WAVES_ACROSS * PATCHES_ACROSS;

    Copier copier(group, first_pixel, first_patch);
    EACH(step, STAGES - 1) {
        if (step < steps) {
            copier.fetch(a, first_step + step, step * STAGE_BYTES);
            copier.deposit(step * STAGE_BYTES);
        }
        commit_copies();
    }

    Patch patches[PATCHES_DOWN][PATCHES_ACROSS] = {};
    int stage = 0, free_stage = (STAGES - 1) * STAGE_BYTES;
    ROLLED for (Index step = 0; step < steps; ++step) {
        // After the barrier, this step has arrived and the last one's stage is free.
        await_copies<STAGES - 2>();
        barrier();
        const bool has_more = step + STAGES - 1 < steps;
        if (has_more) copier.fetch(a, first_step + step + STAGES - 1, free_stage);
        commit_copies();

        SLICE_BY_SLICE for (int slice = 0; slice < SLICES; ++slice) {
            Array<Chunk, PIECES> filters[PATCHES_ACROSS];
            EACH(j, PATCHES_ACROSS) EACH(piece, PIECES) {
                const int patch = stage + PIXEL_BYTES + (wave_patch + j) * PATCH_BYTES;
                filters[j][piece] = load_shared(patch + piece_offset(slice, piece, lane));
            }
            EACH(i, PATCHES_DOWN) {
                const Pixels pixels = load_pixels(stage + (wave_row + i * PATCH_PIXELS) * ROW_BYTES, slice, lane);
                EACH(j, PATCHES_ACROSS) multiply(patches[i][j], pixels, filters[j]);
            }
        }

        if (has_more) copier.deposit(free_stage);
        free_stage = stage;
        stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
    }

    EACH(i, PATCHES_DOWN) EACH(run, RUNS) {
        const Index pixel = first_pixel + wave_row + i * PATCH_PIXELS + run_pixel(run, lane);
        if (pixel >= PIXELS) continue;
        At at = output_at(pixel, group);
        at.n += split * BATCH;
        EACH(j, PATCHES_ACROSS) {
            at.channel = (first_patch + wave_patch + j) * PATCH_FILTERS + run_filter(run, lane);
            a.result.write<8>(at, epilogue<8>(a, at, sums_of(patches[i][j], run)));
        }
    }
}
