// Where WinRS's operands lie: the units, which are the K of its GEMMs, and the rows of each operand.
//
// An input's row is a channel at one place in the filter, so a stem's few channels still fill a patch. A step
// takes STEP_DEPTH units, in one of two orders:
//
// - In the order of memory. The rows of each vertical tap are then fetched and transformed by themselves.
// - With SLIDES, side by side in a strip that the steps go down. A transformed line of the input then serves each
//   vertical tap in turn, with a patch for each. LEAD steps before the first only bring lines. Each phase of a
//   dilated layer has units of its own.

constexpr int LEAD = SLIDES ? Down::TAPS - 1 : 0;
constexpr Index PHASES = SLIDES ? Down::DILATION : Down::OUTPUTS, UNITS = BATCH * Deep::OUTPUTS * PHASES * ROW_UNITS;
constexpr Index STRIP_STEPS = Down::OUTPUTS / PHASES, STEPS = blocks_for(UNITS, STEP_DEPTH) * STRIP_STEPS;
static_assert(Down::OUTPUTS % PHASES == 0 && (!SLIDES || PATCHES_DOWN == Down::TAPS), "");

// The channels are padded to whole chunks, so that no chunk has rows of two places.
constexpr Index PIECES_ACROSS = blocks_for(Across::TAPS, TAPS), PLACE_ROWS = blocks_for(CHANNELS, PER_CHUNK) * PER_CHUNK;
constexpr Index ROWS = Deep::TAPS * (Down::TAPS - LEAD) * PIECES_ACROSS * PLACE_ROWS;
constexpr int WAVE_ROWS = (PATCHES_DOWN - LEAD) * PATCH_PIXELS, BLOCK_ROWS = WAVES_DOWN * WAVE_ROWS;
constexpr int WAVE_FILTERS = PATCHES_ACROSS * PATCH_FILTERS, BLOCK_FILTERS = WAVES_ACROSS * WAVE_FILTERS;

// One of a step's units.
struct Unit {
    // Its first output, which is above the first line in the steps that lead a strip.
    At origin;
    bool is_real;

    // With SLIDES, `step` counts from the start of the strip.
    DEVICE Unit(Index group, Index strip, Index step, int within_step) {
        const Index line = SLIDES ? step : 0;
        Index unit = (SLIDES ? strip : step) * STEP_DEPTH + within_step;
        is_real = UNITS % STEP_DEPTH == 0 || unit < UNITS;
        Index across = take(unit, ROW_UNITS);
        const Index y = take(unit, PHASES) + line * PHASES, z = take(unit, Deep::OUTPUTS), phase = take(across, SPACING);
        origin = {unit, group, z, y, FIRST_COLUMN + across * SPACING * LENGTH + phase, 0};
    }
};

// No unit starts further right. Tests of the edges that cannot fail there or at the first are left out.
constexpr Index LAST_ORIGIN = FIRST_COLUMN + (ROW_UNITS - 1) / SPACING * SPACING * LENGTH + SPACING - 1;

// Whether column i of a unit is in the stretch. Only without Winograd can a unit reach past it.
DEVICE bool is_in_stretch(At origin, int i) {
    return IS_WINOGRAD || LAST_ORIGIN + i < END_COLUMN || origin.x + i < END_COLUMN;
}

// A row's place in the filter: its first tap on each axis, and its channel. A sliding line arrives for the last
// vertical tap.
DEVICE At row_place(Index row) {
    const Index channel = take(row, PLACE_ROWS), piece = take(row, PIECES_ACROSS), y = take(row, Down::TAPS - LEAD) + LEAD;
    return {0, 0, row, y, piece * TAPS, channel};
}

// The input's rows from `row` on, at the COLUMNS columns of a unit. For each point, shared memory has PANELS
// panels of them from START on, which the steps take in turn.
struct InputRows {
    using Source = decltype(Arguments::input);
    static constexpr bool IS_INPUT = true;
    static constexpr int COLUMNS = POINTS, PANEL_ROWS = BLOCK_ROWS, PANELS = STAGES + LEAD, START = 0;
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
    static constexpr bool IS_INPUT = false;
    static constexpr int COLUMNS = LENGTH, PANEL_ROWS = BLOCK_FILTERS, PANELS = STAGES;
    static constexpr int START = InputRows::PANELS * BLOCK_ROWS * ROW_BYTES;
    static DEVICE Source source(const Arguments& a) { return a.gradient; }
    static DEVICE float matrix(int point, int i) { return gradient_matrix(point, i); }

    At place;

    static DEVICE GradientRows from(Index filter) { return {{0, 0, 0, 0, 0, filter}}; }

    DEVICE WideIndex index(At origin, int i) const {
        return beyond(Source::index(origin) + Source::distance(place), Source::distance({0, 0, 0, 0, i * SPACING, 0}));
    }

    DEVICE bool has(At origin, int i) const {
        return (FILTERS % BLOCK_FILTERS == 0 || place.channel < FILTERS) & (!SLIDES || origin.y >= 0) & is_in_stretch(origin, i);
    }
};
