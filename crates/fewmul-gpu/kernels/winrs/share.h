// Brings WinRS's operands into shared memory, and transforms them there.

constexpr int POINT_BYTES = GradientRows::START + GradientRows::PANELS * BLOCK_FILTERS * ROW_BYTES;
static_assert(POINTS * POINT_BYTES == SHARED_BYTES, "");

// Where a step's panel of the first point lies.
template <class Rows> DEVICE int panel_of(Index step) {
    return Rows::START + unsigned(step + LEAD) % Rows::PANELS * Rows::PANEL_ROWS * ROW_BYTES;
}

// An item is some neighbouring rows at one column. Wide waves take half chunks, so that every thread has one.
constexpr int ITEM_BYTES = 16 * 32 / WAVE, PER_ITEM = ITEM_BYTES / sizeof(Operand), CHUNK_ITEMS = 16 / ITEM_BYTES;
using Item = Bits<ITEM_BYTES>;

// One thread's part in bringing an operand's panels into shared memory. It has one unit of each step, and
// there an item of rows for each pass.
template <class Rows> struct Share {
    using Source = typename Rows::Source;
    using Line = Array<Item, Rows::COLUMNS>;

    // Whole chunks are fetched a step ahead: into the next panel, where they are then transformed, or else into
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
        // A sliding input has few rows, and takes the threads that the gradient leaves idle.
        Index rest = SLIDES && Rows::IS_INPUT ? THREADS - 1 - thread_index() : thread_index();
        within_chunk = take(rest, CHUNK_ITEMS) * ITEM_BYTES, first_chunk = take(rest, TOGETHER), unit = take(rest, STEP_DEPTH);
        first_chunk += rest * TOGETHER;
        EACH(pass, PASSES) rows[pass] = Rows::from(first_row + chunk(pass) * PER_CHUNK + within_chunk / int(sizeof(Operand)));
    }

    DEVICE int chunk(int pass) const { return pass * PASS_CHUNKS + first_chunk; }
    DEVICE bool has(int pass) const { return (pass + 1) * PASS_CHUNKS <= CHUNKS || chunk(pass) < CHUNKS; }

    DEVICE int offset(Index step, int pass, int point) const {
        return panel_of<Rows>(step) + point * POINT_BYTES + panel_offset(chunk(pass), 0, unit) + within_chunk;
    }

    DEVICE Line read(const Arguments& a, const Unit& own, int pass) const {
        Line line;
        EACH(i, Rows::COLUMNS) {
            const bool is_there = own.is_real & rows[pass].has(own.origin, i);
            line[i] = Rows::source(a).template read_packed<Operand, PER_ITEM>(rows[pass].index(own.origin, i), rows[pass].place.channel, is_there);
        }
        return line;
    }

    // A step from `end` on is zeros.
    DEVICE void fetch(const Arguments& a, Index group, Index strip, Index step, Index end) {
        Unit own(group, strip, step, unit);
        own.is_real &= step < end;
        EACH(pass, PASSES) if (has(pass)) {
            if constexpr (IS_HELD) held[pass] = read(a, own, pass);
            if constexpr (IS_COPIED) EACH(i, Rows::COLUMNS) {
                const bool is_there = own.is_real & rows[pass].has(own.origin, i);
                copy_async(offset(step, pass, i), Rows::source(a).buffer, rows[pass].index(own.origin, i), is_there);
            }
        }
    }

    // Leaves the step's points in its panels.
    DEVICE void finish(const Arguments& a, Index group, Index strip, Index step) const {
        if constexpr (IS_WINOGRAD || !IS_COPIED) EACH(pass, PASSES) if (has(pass)) {
            Line line;
            if constexpr (IS_COPIED) {
                EACH(i, Rows::COLUMNS) line[i] = load_shared<ITEM_BYTES>(offset(step, pass, i));
            } else {
                line = IS_HELD ? held[pass] : read(a, Unit(group, strip, step, unit), pass);
            }
            if constexpr (IS_WINOGRAD) {
                const auto points = [&] {
                    // Eight points on halves alone would pass the error limit on small inputs.
                    if constexpr (Rows::IS_INPUT && POINTS == 8 && sizeof(Operand) == 2) return transform_widened(line, Rows::matrix);
                    else return transform<Operand, Rows::IS_INPUT>(line, Rows::matrix);
                }();
                EACH(point, POINTS) store_shared(offset(step, pass, point), points[point]);
            } else {
                EACH(point, POINTS) store_shared(offset(step, pass, point), line[point]);
            }
        }
    }
};
