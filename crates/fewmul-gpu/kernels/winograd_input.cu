// Unfused Winograd's input transform, which stores the transformed tiles of one chunk as [point][tile][channel].
// Each wave of a block takes one row of the same tiles, so all but the first read finds them in the cache.

constexpr Index VECTORS = blocks_for(CHANNELS, PER_CHUNK);
static_assert(THREADS == POINTS * WAVE, "");

KERNEL void KERNEL_NAME(Arguments a) {
    Index tile = block_index() * WAVE + lane_index();
    const Index channel = take(tile, VECTORS) * PER_CHUNK;
    const Index first = CHUNK_TILES < TILES ? CHUNK_TILES * load<4>(a.chunk, 0)[0] : 0;
    if (tile >= CHUNK_TILES || first + tile >= TILES) return;
    const At origin = tile_origin(first + tile);
    const int point_row = wave_index();
    const auto read = [&](int row, int column) {
        At at;
        const bool is_there = locate(origin, row, column, channel, at);
        return a.input.read<PER_CHUNK>(at, is_there);
    };
    transform_row<PER_CHUNK>(point_row, read, [&](int column, const Floats<PER_CHUNK>& values) {
        a.result.write<PER_CHUNK>({tile, point_row * POINTS + column, 0, 0, 0, channel}, values);
    });
}
