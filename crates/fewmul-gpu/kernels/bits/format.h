// BTC-BNN's fixed-stride format: tiles of 8 rows by 128 bits, each 128 contiguous bytes. A row is a pixel
// or a filter. Whatever the matrix's width, a wave then reads a tile as one line, a word to each lane.
//
// Bit 4i + t of a word is channel 8t + i of its 32, which is the order that a ballot gives. The bits
// past the last channel are 0. `lower/bits/format.rs` has the same layout for the host.

// The word at which 128 bits of a row start, in a matrix that is BLOCKS times that wide.
template <Index BLOCKS> DEVICE Index block_start(Index row, Index block) {
    return 4 * (row + (row & ~7) * (BLOCKS - 1) + 8 * block);
}

// A feature map of signs. Its first plane has a 1 for each +1. If there is a second, that has one for each 0.
template <Index PIXELS, Index CHANNELS, int Planes> struct Signs {
    static constexpr int PLANES = Planes;
    static constexpr Index BLOCKS = blocks_for(CHANNELS, 128), PLANE_WORDS = blocks_for(PIXELS, 8) * BLOCKS * 32;
    Word* buffer;

    static DEVICE Index index(int plane, Index pixel, Index word) {
        return plane * PLANE_WORDS + block_start<BLOCKS>(pixel, word / 4) + word % 4;
    }

    // Eight channels, as -1, 0 and +1.
    DEVICE Floats<8> read(Index pixel, Index channel) const {
        const auto plane = [&](int i) { return load<4>(buffer, index(i, pixel, channel / 32))[0] >> channel / 8 % 4; };
        const Word ones = plane(0), zeros = PLANES > 1 ? plane(1) : 0;
        Floats<8> signs;
        EACH(i, 8) signs[i] = ones >> 4 * i & 1 ? 1 : zeros >> 4 * i & 1 ? 0 : -1;
        return signs;
    }

    // The whole wave has to call it. The four lanes of a quad have the 32 channels of one word.
    DEVICE void write(Index pixel, Index channel, const Floats<8>& values) const {
        const int lane = lane_index();
        EACH(plane, PLANES) {
            bool bits[8], any = false;
            EACH(i, 8) any |= bits[i] = channel + i < CHANNELS && (plane == 0 ? values[i] > 0 : values[i] == 0);
            Word word = 0;
            // Zeros are rare, so one ballot usually settles their plane.
            if (plane == 0 || wave_ballot(any)) EACH(i, 8) word = shift_in(word, wave_ballot(bits[i]) >> lane / 4 * 4, 4);
            if (lane % 4 != 0 || pixel >= PIXELS || channel >= CHANNELS) continue;
            store<4>(buffer, index(plane, pixel, channel / 32), {{word}});
            if (channel + 32 < CHANNELS) continue;
            for (Index rest = blocks_for(CHANNELS, 32); rest < 4 * BLOCKS; ++rest) store<4>(buffer, index(plane, pixel, rest), {});
        }
    }
};

// Stores eight values as floats or as bits, whichever the result is. The whole wave has to call it.
template <class Result> DEVICE void put(const Result& result, At at, Index, bool is_there, const Floats<8>& values) {
    if (is_there) result.template write<8>(at, values);
}

template <Index PIXELS, Index CHANNELS, int PLANES>
DEVICE void put(const Signs<PIXELS, CHANNELS, PLANES>& result, At at, Index pixel, bool, const Floats<8>& values) {
    result.write(pixel, at.channel, values);
}
