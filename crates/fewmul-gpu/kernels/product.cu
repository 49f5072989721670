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
constexpr Index FILTER_PATCHES = blocks_for(FILTERS, PATCH_FILTERS), STEP_WEIGHTS = FILTER_PATCHES * PATCH_WEIGHTS;

// A stage of shared memory has one step of the pixels, and then one of the filters.
constexpr int PATCH_BYTES = PATCH_FILTERS * ROW_BYTES, PIXEL_BYTES = BLOCK_PIXELS * ROW_BYTES;
constexpr int STAGE_BYTES = PIXEL_BYTES + BLOCK_PATCHES * PATCH_BYTES;
static_assert(STAGES * STAGE_BYTES == SHARED_BYTES, "");

constexpr int PIXEL_CHUNKS = PIXEL_BYTES / 16, FILTER_CHUNKS = BLOCK_PATCHES * PATCH_BYTES / 16;
constexpr int PIXEL_PASSES = blocks_for(PIXEL_CHUNKS, THREADS), FILTER_PASSES = blocks_for(FILTER_CHUNKS, THREADS);

using Input = decltype(Arguments::input);
constexpr bool COPIES_PIXELS_ASYNC = COPIES_ASYNC && Input::HAS_CHUNKS<Operand>;

DEVICE At output_at(Index pixel, Index group) {
    const Index x = take(pixel, Across::OUTPUTS), y = take(pixel, Down::OUTPUTS), z = take(pixel, Deep::OUTPUTS);
    return {pixel, group, z, y, x, 0};
}

// A mask has a bit for each tap of each axis that is padded, so that one instruction tests all three axes.
// Its last bit stands for the end of K. A window with more taps than that compares positions instead.
template <class Axis> constexpr int MASK_BITS = Axis::IS_PADDED ? smaller(Axis::TAPS, Index(32)) : 0;
constexpr int DOWN_BIT = MASK_BITS<Across>, DEEP_BIT = DOWN_BIT + MASK_BITS<Down>;
constexpr bool HAS_MASKS = DEEP_BIT + MASK_BITS<Deep> < 32;
constexpr Word PAST_THE_END = 1u << 31;

template <class Axis> DEVICE Word mask_of(Index tap, int first_bit) {
    return HAS_MASKS && Axis::IS_PADDED ? 1u << first_bit << tap : 0;
}

// Element k of every window. Those from `end` on are zeros.
struct Element {
    At tap;
    Index distance;
    Word mask;

    DEVICE Element(Index k, Index end) : tap{}, mask(k < end ? 0 : PAST_THE_END) {
        tap.channel = take(k, CHANNELS), tap.x = take(k, Across::TAPS), tap.y = take(k, Down::TAPS);
        tap.z = take(k, Deep::TAPS);
        mask |= mask_of<Across>(tap.x, 0) | mask_of<Down>(tap.y, DOWN_BIT) | mask_of<Deep>(tap.z, DEEP_BIT);
        distance = Input::distance({0, 0, tap.z * Deep::DILATION, tap.y * Down::DILATION, tap.x * Across::DILATION, tap.channel});
    }
};

// One output's window: where it starts, and the mask of its taps that are padding.
struct Window {
    At output;
    Index start;
    Word padding;

    template <class Axis> static DEVICE Word padding_of(Index output, int first_bit) {
        Word mask = 0;
        if constexpr (HAS_MASKS) EACH(tap, MASK_BITS<Axis>) {
            mask |= Axis::contains(Axis::position(output, tap)) ? 0 : mask_of<Axis>(tap, first_bit);
        }
        return mask;
    }

    static DEVICE Window of(At at) {
        const At first{at.n, at.group, Deep::position(at.z, 0), Down::position(at.y, 0), Across::position(at.x, 0), 0};
        const Word padding = padding_of<Across>(at.x, 0) | padding_of<Down>(at.y, DOWN_BIT) | padding_of<Deep>(at.z, DEEP_BIT);
        return {at, Input::index(first), padding | PAST_THE_END};
    }

    DEVICE bool has(const Element& element) const {
        if (padding & element.mask) return false;
        const At tap = element.tap;
        return HAS_MASKS || (Deep::has_tap(Deep::position(output.z, tap.z)) && Down::has_tap(Down::position(output.y, tap.y))
            && Across::has_tap(Across::position(output.x, tap.x)));
    }
};

// One thread's part in bringing a step into shared memory. What cannot be copied asynchronously waits
// in registers from `fetch` to `deposit`, so that the MMAs between them hide its latency. A step from
// `end_step` on is zeros, which keeps the main loop free of branches.
struct Copier {
    int thread;
    Index end_step, first_weight, chunks_left;
    Window windows[PIXEL_PASSES];
    Chunk pixels[PIXEL_PASSES], filters[FILTER_PASSES];

    DEVICE Copier(Index group, Index first_pixel, Index first_patch, Index end_step)
        : thread(thread_index()), end_step(end_step) {
        // Pixels past the end repeat the last one, and their accumulators are dropped.
        EACH(pass, PIXEL_PASSES) windows[pass] = Window::of(output_at(smaller(first_pixel + item(pass) / 4, PIXELS - 1), group));
        first_weight = group * STEPS * STEP_WEIGHTS + first_patch * PATCH_WEIGHTS + thread * PER_CHUNK;
        chunks_left = (FILTER_PATCHES - first_patch) * (PATCH_BYTES / 16);
    }

    DEVICE int item(int pass) const { return pass * THREADS + thread; }
    DEVICE bool has(int pass, int chunks) const { return (pass + 1) * THREADS <= chunks || item(pass) < chunks; }
    DEVICE int filter_offset(int stage, int pass) const { return stage + whole(16 * thread) + PIXEL_BYTES + 16 * THREADS * pass; }

    DEVICE int pixel_offset(int stage, int pass) const {
        return stage + whole(chunk_offset(thread / 4, thread % 4)) + 16 * THREADS * pass;
    }

    // The steps from `step` on that differ only in their channels, and so share their taps and their padding.
    DEVICE Index run_from(Index step) const {
        if (!Input::HAS_CHUNKS<Operand> || CHANNELS % STEP_DEPTH != 0) return 1;
        constexpr Index TAP_STEPS = blocks_for(CHANNELS, STEP_DEPTH);
        return step < end_step ? smaller(TAP_STEPS - step % TAP_STEPS, end_step - step) : end_step + STAGES - step;
    }

    // Fetches the step that is `further` into the run from `step` on.
    DEVICE void fetch(const Arguments& a, Index step, Index further, int stage) {
        const Index k = step * STEP_DEPTH + thread % 4 * PER_CHUNK, end = smaller(end_step * STEP_DEPTH, DEPTH);
        EACH(pass, PIXEL_PASSES) if (has(pass, PIXEL_CHUNKS)) {
            const Window& window = windows[pass];
            if constexpr (Input::HAS_CHUNKS<Operand>) {
                const Element element(k, end);
                const Index at = window.start + element.distance + further * STEP_DEPTH;
                if constexpr (COPIES_ASYNC) {
                    copy_async(pixel_offset(stage, pass), a.input.buffer, at, window.has(element));
                } else {
                    pixels[pass] = load_or_zeros<16>(a.input.buffer, at, window.has(element));
                }
            } else {
                Floats<PER_CHUNK> values;
                EACH(i, PER_CHUNK) {
                    const Element element(k + i, end);
                    values[i] = as_float(a.input.read_packed<float, 1>(window.start + element.distance, 0, window.has(element))[0]);
                }
                pixels[pass] = narrow<Operand, PER_CHUNK>(values);
            }
        }
        EACH(pass, FILTER_PASSES) if (has(pass, FILTER_CHUNKS)) {
            const bool is_there = step < end_step && (FILTER_PATCHES % BLOCK_PATCHES == 0 || item(pass) < chunks_left);
            const WideIndex at = beyond(first_weight + (step + further) * STEP_WEIGHTS, pass * THREADS * PER_CHUNK);
            if constexpr (COPIES_ASYNC) {
                copy_async(filter_offset(stage, pass), a.weights, at, is_there);
            } else {
                filters[pass] = load_or_zeros<16>(a.weights, at, is_there);
            }
        }
        commit_copies();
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

// A wave's operands for one slice.
struct Fragments {
    Pixels pixels[PATCHES_DOWN];
    Filters filters[PATCHES_ACROSS];

    DEVICE Fragments(int stage, int slice, int wave_row, int wave_patch, int lane) {
        const int weights = stage + whole(PIXEL_BYTES + wave_patch * PATCH_BYTES + lane % PIECE_CHUNKS * 16);
        EACH(j, PATCHES_ACROSS) EACH(piece, PIECES) {
            filters[j][piece] = load_shared(weights + j * PATCH_BYTES + piece_offset(slice, piece));
        }
        const int rows = stage + whole(wave_row * ROW_BYTES);
        EACH(i, PATCHES_DOWN) pixels[i] = load_pixels(rows + i * PATCH_PIXELS * ROW_BYTES, slice, lane);
    }
};

KERNEL void KERNEL_NAME(Arguments a) {
    // Neighbouring blocks share their pixels, which then come from the cache.
    Index rest = block_index();
    const Index first_patch = take(rest, blocks_for(FILTER_PATCHES, BLOCK_PATCHES)) * BLOCK_PATCHES;
    const Index first_pixel = take(rest, blocks_for(PIXELS, BLOCK_PIXELS)) * BLOCK_PIXELS;
    const Index group = take(rest, GROUPS), split = SPLITS > 1 ? rest : 0;
    const Index first_step = split * SPLIT_STEPS, end_step = smaller(first_step + SPLIT_STEPS, STEPS);
    const int lane = lane_index();
    const int wave_row = wave_index() / WAVES_ACROSS * PATCHES_DOWN * PATCH_PIXELS;
    const int wave_patch = wave_index() % WAVES_ACROSS * PATCHES_ACROSS;

    Copier copier(group, first_pixel, first_patch, end_step);
    EACH(stage, STAGES) {
        if (stage > 0) copier.deposit((stage - 1) * STAGE_BYTES);
        copier.fetch(a, first_step + stage, 0, stage * STAGE_BYTES);
    }
    await_copies<STAGES - 1>();
    barrier();

    // With LOADS_AHEAD, each slice's fragments are loaded while the slice before is multiplied.
    Patch patches[PATCHES_DOWN][PATCHES_ACROSS] = {};
    const auto load_fragments = [&](int stage, int slice) { return Fragments(stage, slice, wave_row, wave_patch, lane); };
    Fragments next = load_fragments(0, 0);
    int stage = 0, filling = (STAGES - 1) * STAGE_BYTES;
    const auto advance = [&](Index ahead, Index further) {
        EACH(slice, SLICES) {
            const Fragments own = LOADS_AHEAD ? next : load_fragments(stage, slice);
            if (slice == SLICES - 1) {
                // After the barrier, the next step has arrived, and every wave has all of this one in registers.
                copier.deposit(filling);
                await_copies<STAGES - 2>();
                barrier();
                filling = stage;
                stage = stage == (STAGES - 1) * STAGE_BYTES ? 0 : stage + STAGE_BYTES;
            }
            if (LOADS_AHEAD) next = load_fragments(stage, (slice + 1) % SLICES);
            if (slice == SLICES - 1) copier.fetch(a, ahead, further, filling);
            EACH(i, PATCHES_DOWN) EACH(j, PATCHES_ACROSS) multiply(patches[i][j], own.pixels[i], own.filters[j]);
            keep_order();
        }
    };
    // The loops go by the step that is fetched, so that the inner one has no taps to work out.
    ROLLED for (Index ahead = first_step + STAGES; ahead < end_step + STAGES;) {
        const Index run = copier.run_from(ahead);
        Index further = 0;
        ROLLED do advance(ahead, further); while (++further < run);
        ahead += run;
    }
    await_copies<0>();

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
