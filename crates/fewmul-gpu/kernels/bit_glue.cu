// The memory-bound work between binary layers: packing, unpacking, max pooling, padding with a sign,
// and flipping. A thread takes the largest input of one window for 8 channels, from floats or from
// bits.

template <class Input> DEVICE Floats<8> get(const Input& input, At at) { return input.template read<8>(at); }

template <Index PIXELS, Index WIDTH, int PLANES> DEVICE Floats<8> get(const Signs<PIXELS, WIDTH, PLANES>& input, At at) {
    return input.read(((at.n * Deep::SIZE + at.z) * Down::SIZE + at.y) * Across::SIZE + at.x, at.channel);
}

KERNEL void KERNEL_NAME(Arguments a) {
    Index pixel = item_index();
    const Index channel = take(pixel, blocks_for(CHANNELS, 32) * 4) * 8;
    constexpr Index PIXELS = BATCH * Deep::OUTPUTS * Down::OUTPUTS * Across::OUTPUTS;
    // Threads past the end repeat the last pixel, since they have to take part in the ballots.
    Index n = smaller(pixel, PIXELS - 1);
    const Index x = take(n, Across::OUTPUTS), y = take(n, Down::OUTPUTS), z = take(n, Deep::OUTPUTS);

    Floats<8> largest = filled<8>(FILL);
    bool is_empty = true;
    ROLLED for (Index tap = 0; tap < Deep::TAPS * Down::TAPS * Across::TAPS; ++tap) {
        Index rest = tap;
        const Index across = Across::position(x, take(rest, Across::TAPS)), down = Down::position(y, take(rest, Down::TAPS));
        const At input{n, 0, Deep::position(z, rest), down, across, channel};
        if (!Deep::has_tap(input.z) || !Down::has_tap(input.y) || !Across::has_tap(input.x)) continue;
        const Floats<8> values = get(a.input, input);
        EACH(i, 8) largest[i] = is_empty ? values[i] : maximum(largest[i], values[i]);
        is_empty = false;
    }
    const At at{n, 0, z, y, x, channel};
    put(a.result, at, pixel, pixel < PIXELS, epilogue<8>(a, at, largest));
}
