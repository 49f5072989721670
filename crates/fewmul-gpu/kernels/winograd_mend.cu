// Follows every Winograd layer, and recomputes the outputs that a value outside their own window has
// spoiled. `fewmul_winograd::guard` has the rule.
//
// A thread checks one stored pixel, which with POOLS is the largest of a block of outputs. Nearly always
// that is all. Otherwise its wave sums that pixel directly, with a filter in each lane.

constexpr int SIDE = POOLS ? 2 : 1, CORNERS = SIDE * SIDE, BLOCKS = TILE / SIDE;

// One of the outputs of a stored pixel.
struct Output {
    At tile;
    int row, column;

    DEVICE At at() const {
        return {tile.n, 0, 0, tile.y + row * Down::DILATION, tile.x + column * Across::DILATION, 0};
    }
};

DEVICE Output output_of(Index item, int corner) {
    const int column = take(item, BLOCKS) * SIDE + corner % SIDE, row = take(item, BLOCKS) * SIDE + corner / SIDE;
    return {tile_origin(item), row, column};
}

// The energy of a square of the tile's inputs.
template <int SIZE> DEVICE float energy_of(const Arguments& a, At tile, int row, int column) {
    float total = 0;
    ROLLED for (int i = 0; i < SIZE; ++i) EACH(j, SIZE) {
        At at;
        const bool is_there = locate(tile, row + i, column + j, 0, at);
        total += a.energies.read<1>(at, is_there)[0];
    }
    return total;
}

DEVICE float direct_sum(const Arguments& a, const Output& output, Index filter) {
    float total = 0;
    ROLLED for (int tap = 0; tap < 9; ++tap) {
        At at;
        if (!locate(output.tile, output.row + tap / 3, output.column + tap % 3, 0, at)) continue;
        float sum = 0;
        ROLLED for (; at.channel < CHANNELS; at.channel += PER_CHUNK) {
            const Floats<PER_CHUNK> inputs = a.input.read<PER_CHUNK>(at);
            EACH(i, PER_CHUNK) if (at.channel + i < CHANNELS) {
                const Index place = patch_place(PADDED_FILTERS, PADDED_DEPTH, 0, filter, tap * TAP_DEPTH + at.channel + i);
                sum += inputs[i] * widen<Operand, 1>(load<sizeof(Operand)>(a.weights, place))[0];
            }
        }
        total += sum;
    }
    return total;
}

KERNEL void KERNEL_NAME(Arguments a) {
    const Index item = item_index();
    const At last = output_of(item, CORNERS - 1).at();
    const bool is_stored = last.n < BATCH && last.y < Down::OUTPUTS && last.x < Across::OUTPUTS;
    const float total = is_stored ? energy_of<POINTS>(a, output_of(item, 0).tile, 0, 0) : 0;
    const bool is_sound = total >= as_float(LEAST_ENERGY_BITS) && total <= as_float(MOST_ENERGY_BITS);
    bool is_spoiled = false;
    // A tile of zeros gives exact zeros.
    if (total != 0) EACH(corner, CORNERS) {
        const Output output = output_of(item, corner);
        is_spoiled |= !is_sound || energy_of<3>(a, output.tile, output.row, output.column) < total * as_float(LEAST_SHARE_BITS);
    }

    const unsigned long long spoiled = wave_ballot(is_spoiled);
    if (spoiled == 0) return;
    ROLLED for (int lane = 0; lane < WAVE; ++lane) {
        if (!(spoiled >> lane & 1)) continue;
        ROLLED for (Index filter = lane_index(); filter < FILTERS; filter += WAVE) {
            At at;
            float stored = 0;
            ROLLED for (int corner = 0; corner < CORNERS; ++corner) {
                const Output output = output_of(item - lane_index() + lane, corner);
                // The sum of a window of zeros, or of one with a NaN, is its energy.
                const float window = energy_of<3>(a, output.tile, output.row, output.column);
                const float sum = window > 0 ? direct_sum(a, output, filter) : window;
                at = output.at();
                at.channel = filter;
                const float value = epilogue<1>(a, at, {{sum}})[0];
                stored = corner == 0 ? value : maximum(stored, value);
            }
            a.result.write<1>({at.n, 0, 0, at.y / SIDE, at.x / SIDE, filter}, {{stored}});
        }
    }
}
