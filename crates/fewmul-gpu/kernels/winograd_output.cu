// Unfused Winograd's output transform. A thread takes one tile's results of the GEMM, for four filters.

KERNEL void KERNEL_NAME(Arguments a) {
    Index tile = item_index();
    const Index filter = take(tile, blocks_for(FILTERS, 4)) * 4;
    if (tile >= TILES) return;

    Floats<4> rows[POINTS][TILE];
    EACH(row, POINTS) {
        Floats<4> sums[POINTS];
        EACH(point, POINTS) sums[point] = a.input.read<4>({tile, row * POINTS + point, 0, 0, 0, filter});
        EACH(x, TILE) rows[row][x] = transform_back<4>(x, [&](int point) { return sums[point]; });
    }

    Scatter<4> scatter{tile_origin(tile)};
    scatter.origin.channel = filter;
    EACH(x, TILE) {
        Array<Floats<4>, TILE> column;
        EACH(y, TILE) column[y] = transform_back<4>(y, [&](int row) { return rows[row][x]; });
        scatter.column(a, x, column);
    }
}
