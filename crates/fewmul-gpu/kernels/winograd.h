// Tiles of F(TILE × TILE, 3 × 3) at any dilation, as in TC-DWC.
//
// The outputs that are a dilation apart read only inputs that are a dilation apart. So the input and
// output transforms have that stride, and the tiles of all the phases are rows of one GEMM.

constexpr int POINTS = TILE + 2;
constexpr Index TILES = BATCH * TILES_DOWN * TILES_ACROSS;

// A tile's first output. The phases take turns, as in `fewmul_winograd::Tiling`.
DEVICE At tile_origin(Index tile) {
    Index across = take(tile, TILES_ACROSS), down = take(tile, TILES_DOWN);
    const Index x = take(across, Across::DILATION), y = take(down, Down::DILATION);
    return {tile, 0, 0, down * Down::DILATION * TILE + y, across * Across::DILATION * TILE + x, 0};
}

// Finds one of a tile's inputs, and tells whether it is one rather than padding.
DEVICE bool locate(At origin, int row, int column, Index channel, At& input) {
    input = {origin.n, 0, 0, Down::position(origin.y, row), Across::position(origin.x, column), channel};
    return Down::contains(input.y) && Across::contains(input.x) && channel < CHANNELS;
}

// One row of a tile's input transform, for N channels. `read(row, column)` gives an input, and `write(column,
// values)` takes a point. A thread has a row rather than a tile, which leaves it the registers for
// wide accesses. A row of points draws on TILE rows of inputs, which `term_row` names.
template <int N, class Read, class Write> DEVICE void transform_row(int point_row, Read read, Write write) {
    int rows[TILE];
    float factors[TILE];
    EACH(term, TILE) rows[term] = term_row(point_row, term), factors[term] = term_factor(point_row, term);
    const auto down = [&](int column) {
        Floats<N> sum = empty_sum<N>();
        EACH(term, TILE) add_scaled(sum, factors[term], read(rows[term], column));
        return sum;
    };
    // The outer columns serve one point each, and so are never held.
    Floats<N> inner[TILE];
    EACH(i, TILE) inner[i] = down(i + 1);
    EACH(point, POINTS) {
        Floats<N> sum = empty_sum<N>();
        if (point == 0 || point == POINTS - 1) add_scaled(sum, input_matrix(point, point), down(point));
        EACH(i, TILE) if (input_matrix(point, i + 1) != 0) add_scaled(sum, input_matrix(point, i + 1), inner[i]);
        write(point, sum);
    }
}

// One result of the output transform along an axis. `read(point)` gives an accumulator.
template <int N, class Read> DEVICE Floats<N> transform_back(int output, Read read) {
    Floats<N> sum = empty_sum<N>();
    EACH(point, POINTS) if (output_matrix(output, point) != 0) add_scaled(sum, output_matrix(output, point), read(point));
    return sum;
}

// Finishes and stores a tile's outputs for N filters. It has to be given the columns in order.
template <int N> struct Scatter {
    At origin;
    // With POOLS there is no dilation, and only the largest of each 2×2 block is stored.
    Floats<N> largest[TILE / 2];

    DEVICE void column(const Arguments& a, int x, const Array<Floats<N>, TILE>& sums) {
        EACH(y, TILE) {
            At at = origin;
            at.y += y * Down::DILATION;
            at.x += x * Across::DILATION;
            if (at.y >= Down::OUTPUTS || at.x >= Across::OUTPUTS) continue;
            const Floats<N> values = epilogue<N>(a, at, sums[y]);
            if constexpr (POOLS) {
                Floats<N>& block = largest[y / 2];
                EACH(i, N) block[i] = x % 2 == 0 && y % 2 == 0 ? values[i] : maximum(block[i], values[i]);
                if (x % 2 == 1 && y % 2 == 1) a.result.write<N>({at.n, 0, 0, at.y / 2, at.x / 2, at.channel}, block);
            } else {
                a.result.write<N>(at, values);
            }
        }
    }
};
