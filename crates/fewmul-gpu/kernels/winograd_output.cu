// Unfused Winograd's output transform for one chunk of tiles. A thread takes one tile's results of the GEMM,
// for four filters.

KERNEL void KERNEL_NAME(Arguments a) {
    Index tile = item_index();
    const Index filter = take(tile, blocks_for(FILTERS, 4)) * 4;
    const Index first = CHUNK_TILES < TILES ? CHUNK_TILES * load<4>(a.chunk, 0)[0] : 0;
    if (tile >= CHUNK_TILES || first + tile >= TILES) return;

    Floats<4> rows[POINTS][TILE];
    EACH(row, POINTS) {
        Floats<4> sums[POINTS];
        EACH(point, POINTS) sums[point] = a.input.read<4>({tile, row * POINTS + point, 0, 0, 0, filter});
        EACH(x, TILE) rows[row][x] = transform_back<4>(x, [&](int point) { return sums[point]; });
    }

    Scatter<4> scatter{tile_origin(first + tile)};
    scatter.origin.channel = filter;
    EACH(x, TILE) {
        Array<Floats<4>, TILE> column;
        EACH(y, TILE) column[y] = transform_back<4>(y, [&](int row) { return rows[row][x]; });
        scatter.column(a, x, column);
    }
}
