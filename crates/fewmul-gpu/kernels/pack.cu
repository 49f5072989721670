// Packs weights into the layout that a kernel reads, with zeros where that has room to spare.
// The sizes are data, so that one kernel packs every layer of a layout (FORM). `lower/weights.rs` lists them.

enum Form { DIRECT, WINOGRAD, WINOGRAD_LANES, DEPTHWISE };
constexpr Form FORM = Form(FORM_NUMBER);

struct Sizes {
    Index groups, filters, channels, taps[3];
    // The filters, K and the channels of a tap, as they are padded.
    Index rows, depth, tap_depth;
    Index offset, group_stride, filter_stride, channel_stride, tap_strides[3];
    float scale;
};

DEVICE Sizes read_sizes(const Word* table) {
    const auto field = [&](int i) {
        const Bits<8> words = load<8>(table, 2 * i);
        return Index((unsigned long long)words[1] << 32 | words[0]);
    };
    return {field(0), field(1), field(2), {field(3), field(4), field(5)}, field(6), field(7), field(8), field(9),
        field(10), field(11), field(12), {field(13), field(14), field(15)}, as_float(field(16))};
}

// [64 filters][8 channels][row][4 channels][filter][column][channel], as `winograd_lanes.cu` copies it.
DEVICE Index lanes_place(const Sizes& s, int row, int column, Index filter, Index k) {
    const Index step = filter / 64 * (s.depth / 8) + k / 8;
    return ((((step * 4 + row) * 2 + k / 4 % 2) * 64 + filter % 64) * 4 + column) * 4 + k % 4;
}

// The tensor cores would cut off the last 13 bits, and with them all that tells some NaNs from infinity.
DEVICE float nearest_tf32(float value) {
    return as_float(value != value ? 0x7fc00000 : (as_word(value) + 0x1000) & ~0x1fffu);
}

DEVICE void pack(const Arguments& a, const Sizes& s, Index group, Index filter, Index k) {
    const auto weight = [&](Index channel, Index tap) {
        if (filter >= s.filters || channel >= s.channels) return 0.0f;
        Index at = s.offset + group * s.group_stride + filter * s.filter_stride + channel * s.channel_stride;
        EACH(axis, 3) at += take(tap, s.taps[2 - axis]) * s.tap_strides[2 - axis];
        return tap > 0 ? 0.0f : s.scale * widen<Source, 1>(load<sizeof(Source)>(a.source, at))[0];
    };
    const auto put = [&](Index at, float value) {
        store<sizeof(Operand)>(a.packed, at, narrow<Operand, 1>({{IS_TF32 ? nearest_tf32(value) : value}}));
    };

    if constexpr (FORM == DIRECT) {
        put(patch_place(s.rows, s.depth, group, filter, k), weight(k % s.tap_depth, k / s.tap_depth));
    } else if constexpr (FORM == DEPTHWISE) {
        put(k * s.groups + group, weight(0, k));
    } else {
        float taps[9];
        EACH(tap, 9) taps[tap] = weight(k, tap);
        EACH(row, POINTS) EACH(column, POINTS) {
            double sum = 0;
            EACH(tap, 9) sum += filter_matrix(row, tap / 3) * filter_matrix(column, tap % 3) * taps[tap];
            put(FORM == WINOGRAD ? patch_place(s.rows, s.depth, row * POINTS + column, filter, k) : lanes_place(s, row, column, filter, k), sum);
        }
    }
}

KERNEL void KERNEL_NAME(Arguments a) {
    const Sizes s = read_sizes(a.sizes);
    Index group = item_index();
    const Index first = take(group, blocks_for(s.depth, RUN)) * RUN, filter = take(group, s.rows);
    if (group >= s.groups) return;
    ROLLED for (Index k = first; k < smaller(first + RUN, s.depth); ++k) pack(a, s, group, filter, k);
}
