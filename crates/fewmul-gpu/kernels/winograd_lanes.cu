// Fused F(2×2, 3×3) in fp32, by communication between threads.
//
// A quad is four neighbouring lanes, and each holds one column of a tile. A transform runs down the
// columns in registers, and along the rows by trading values within the quad. EXCHANGE says how:
//
//   LANES    by shuffles or DPP
//   SHARED   through shared memory
//   PRIVATE  not at all. A lane reads the second column that it needs itself, and sums all 16 points of
//            one tile, where it would sum 4 points of four tiles. So it reuses fewer operands.
//
// A block takes 32 tiles and 64 filters, 8 channels in a step.

enum Exchange { LANES, SHARED, PRIVATE };
constexpr Exchange EXCHANGE = Exchange(EXCHANGE_NUMBER);

constexpr int BLOCK_TILES = 32, BLOCK_FILTERS = 64, STEP_CHANNELS = 8;
constexpr Index STEPS = blocks_for(CHANNELS, STEP_CHANNELS);

// Shared memory has the transformed tiles, the stages of weights, and the room for trading.
constexpr int TILE_BYTES = 16 * BLOCK_TILES * STEP_CHANNELS * 4, WEIGHT_BYTES = 16 * BLOCK_FILTERS * STEP_CHANNELS * 4;
constexpr int STAGES = COPIES_ASYNC ? 2 : 1, TRADES = TILE_BYTES + STAGES * WEIGHT_BYTES;
constexpr int WEIGHT_PASSES = WEIGHT_BYTES / 16 / THREADS;
// The passes over the weights that the step before prefetches. With 256 registers, only half can wait
// in them.
constexpr int EARLY_PASSES = COPIES_ASYNC || WAVE == 64 ? WEIGHT_PASSES : WEIGHT_PASSES / 2;
static_assert(THREADS == 256 && TILE == 2 && SHARED_BYTES == TRADES + (EXCHANGE == SHARED ? THREADS * 64 : 0), "");

// A chunk has four channels, which are one part of a step. Neighbouring tiles swap their parts' banks.
DEVICE int tile_offset(int row, int tile, int part, int column) {
    return (((row * BLOCK_TILES + tile) * 2 + (part ^ tile % 2)) * 4 + column) * 16;
}

// `pack.cu` writes this order.
DEVICE int weight_offset(int row, int filter, int part, int column) {
    return (((row * 2 + part) * BLOCK_FILTERS + filter) * 4 + column) * 16;
}

constexpr int sources(int a, int b, int c, int d) { return a | b << 2 | c << 4 | d << 6; }

using Sixteen = Array<Floats<4>, 4>;

// Lane i of each quad gets the values of the lane that SOURCES names for it.
template <int SOURCES> DEVICE Sixteen trade(Sixteen values, int thread) {
    if constexpr (EXCHANGE == LANES) {
        EACH(i, 4) EACH(j, 4) values[i][j] = permute_quad<SOURCES>(values[i][j]);
    } else {
        const int source = thread / 4 * 4 + (SOURCES >> thread % 4 * 2 & 3);
        EACH(i, 4) store_shared(TRADES + (i * THREADS + thread) * 16, narrow<float, 4>(values[i]));
        barrier();
        EACH(i, 4) values[i] = widen<float, 4>(load_shared(TRADES + (i * THREADS + source) * 16));
    }
    return values;
}

// Selects among registers, which indexing would move to memory.
template <class Value> DEVICE float one_of_four(int which, Value value) {
    return which < 2 ? (which == 0 ? value(0) : value(1)) : (which == 2 ? value(2) : value(3));
}

// Each point of the input transform takes its own column and one other.
constexpr int PARTNERS = sources(2, 2, 1, 1);
constexpr int partner(int column) { return PARTNERS >> 2 * column & 3; }

DEVICE Sixteen read_column(const Arguments& a, At origin, int column, Index channel) {
    Sixteen inputs;
    EACH(row, 4) {
        At at;
        const bool is_there = locate(origin, row, column, channel, at);
        inputs[row] = a.input.read<4>(at, is_there);
    }
    return inputs;
}

DEVICE Sixteen transform_down(const Sixteen& inputs) {
    Sixteen points;
    EACH(point, 4) {
        points[point] = empty_sum<4>();
        EACH(row, 4) if (input_matrix(point, row) != 0) add_scaled(points[point], input_matrix(point, row), inputs[row]);
    }
    return points;
}

// A thread's accumulators are [row of points][share][filter]. A share is a tile, or with PRIVATE a column.
using Totals = Floats<8>[4][4];

DEVICE void multiply_step(Totals& totals, int weights, int thread) {
    const int quad_lane = thread % 4, first_tile = thread / 4 % 8, first_filter = thread / 32 * 8;
    ROLLED for (int part = 0; part < 2; ++part) EACH(row, 4) {
        // The lanes of a quad are never on the same column, and so never on the same banks.
        const auto column = [&](int share) { return EXCHANGE == PRIVATE ? quad_lane ^ share : quad_lane; };
        Chunk inputs[4];
        EACH(share, 4) {
            const int tile = first_tile + 8 * (EXCHANGE == PRIVATE ? quad_lane : share);
            inputs[share] = load_shared(tile_offset(row, tile, part, column(share)));
        }
        EACH(filter, 8) {
            Chunk w;
            EACH(share, 4) {
                if (EXCHANGE == PRIVATE || share == 0) {
                    w = load_shared(weights + weight_offset(row, first_filter + filter, part, column(share)));
                }
                EACH(i, 4) totals[row][share][filter] += as_float(inputs[share][i]) * as_float(w[i]);
            }
        }
    }
}

// Two outputs down, for 8 filters, of column `quad_lane ^ DISTANCE` of the tile that this lane finishes.
template <int DISTANCE> DEVICE Sixteen gather_column(const Sixteen (&shares)[4], int thread) {
    if constexpr (EXCHANGE == PRIVATE) return shares[DISTANCE];
    Sixteen values;
    EACH(i, 4) EACH(j, 4) values[i][j] = one_of_four(thread % 4 ^ DISTANCE, [&](int share) { return shares[share][i][j]; });
    if constexpr (DISTANCE == 0) return values;
    if constexpr (EXCHANGE == SHARED) barrier();
    return trade<sources(DISTANCE, 1 ^ DISTANCE, 2 ^ DISTANCE, 3 ^ DISTANCE)>(values, thread);
}

DEVICE void finish(const Arguments& a, const Totals& totals, Index first_tile, Index first_filter, int thread) {
    Sixteen shares[4];
    EACH(share, 4) EACH(y, 2) {
        const Floats<8> sums = transform_back<8>(y, [&](int row) { return totals[row][share]; });
        EACH(i, 8) shares[share][2 * y + i / 4][i % 4] = sums[i];
    }
    const Sixteen columns[4] = {
        gather_column<0>(shares, thread), gather_column<1>(shares, thread),
        gather_column<2>(shares, thread), gather_column<3>(shares, thread),
    };

    const Index tile = first_tile + thread / 4 % 8 + 8 * (thread % 4);
    if (tile >= TILES) return;
    Scatter<8> scatter{tile_origin(tile)};
    scatter.origin.channel = first_filter + thread / 32 * 8;
    EACH(x, 2) {
        Array<Floats<8>, 2> outputs{{empty_sum<8>(), empty_sum<8>()}};
        EACH(distance, 4) {
            const float factor = one_of_four(thread % 4 ^ distance, [&](int column) { return output_matrix(x, column); });
            // A column that has no part in an output may hold the NaN of an input that has none either.
            if (factor != 0) EACH(y, 2) EACH(i, 8) outputs[y][i] += factor * columns[distance][2 * y + i / 4][i % 4];
        }
        scatter.column(a, x, outputs);
    }
}

KERNEL void KERNEL_NAME(Arguments a) {
    Index rest = block_index();
    const Index filter_block = take(rest, blocks_for(FILTERS, BLOCK_FILTERS)), first_tile = rest * BLOCK_TILES;
    const int thread = thread_index(), column = thread % 4, part = thread / 4 % 2, tile = thread / 8;
    const auto read = [&](int column, Index step) {
        // Tiles past the end repeat the last one, and their accumulators are dropped.
        const At origin = tile_origin(smaller(first_tile + afresh(tile), TILES - 1));
        return read_column(a, origin, column, step * STEP_CHANNELS + 4 * part);
    };
    const float own_factor = one_of_four(column, [](int i) { return input_matrix(i, i); });
    const float other_factor = one_of_four(column, [](int i) { return input_matrix(i, partner(i)); });

    Sixteen own;
    Chunk weights[WEIGHT_PASSES];
    const auto stage = [](Index step) { return TILE_BYTES + int(step % STAGES) * WEIGHT_BYTES; };
    const auto fetch_weights = [&](Index step, int first, int end) {
        EACH(pass, WEIGHT_PASSES) if (pass >= first && pass < end) {
            const int chunk = pass * THREADS + thread;
            const Index at = (filter_block * STEPS + step) * (WEIGHT_BYTES / 4) + 4 * chunk;
            if constexpr (COPIES_ASYNC) {
                copy_async(stage(step) + 16 * chunk, a.weights, at, true);
            } else {
                weights[pass] = load<16>(a.weights, at);
            }
        }
    };
    const auto fetch = [&](Index step) {
        own = read(column, step);
        fetch_weights(step, 0, EARLY_PASSES);
        commit_copies();
    };

    Totals totals = {};
    fetch(0);
    ROLLED for (Index step = 0; step < STEPS; ++step) {
        own = transform_down(own);
        Sixteen other;
        if constexpr (EXCHANGE == PRIVATE) {
            // Its neighbour has just brought this into the cache.
            other = transform_down(read(partner(column), step));
        } else {
            other = trade<PARTNERS>(own, thread);
        }
        // The last step's GEMM has to be over. Trading through shared memory has waited for that already.
        if constexpr (EXCHANGE != SHARED) barrier();
        fetch_weights(step, EARLY_PASSES, WEIGHT_PASSES);
        EACH(row, 4) {
            Floats<4> point = empty_sum<4>();
            add_scaled(point, own_factor, own[row]);
            add_scaled(point, other_factor, other[row]);
            store_shared(tile_offset(row, tile, part, column), narrow<float, 4>(point));
        }
        if constexpr (!COPIES_ASYNC) {
            EACH(pass, WEIGHT_PASSES) store_shared(stage(step) + 16 * (pass * THREADS + thread), weights[pass]);
        }
        await_copies<0>();
        barrier();
        if (step + 1 < STEPS) fetch(step + 1);
        multiply_step(totals, stage(step), thread);
    }
    finish(a, totals, first_tile, filter_block * BLOCK_FILTERS, thread);
}
