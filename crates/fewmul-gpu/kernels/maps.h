// Strided tensors in global memory, whose sizes and strides are compile-time constants.

DEVICE int lane_index() { return unsigned(thread_index()) % WAVE; }

// For kernels whose threads each take one item and never meet.
DEVICE Index item_index() { return block_index() * THREADS + thread_index(); }

template <class T, int N> DEVICE Floats<N> widen(const Bits<N * sizeof(T)>& bits) {
    Floats<N> v;
    EACH(i, N) v[i] = sizeof(T) == 4 ? as_float(bits[i * sizeof(T) / 4]) : widen_pair(bits[i / 2])[i % 2];
    return v;
}

template <class T, int N> DEVICE Bits<N * sizeof(T)> narrow(const Floats<N>& v) {
    Bits<N * sizeof(T)> bits;
    if constexpr (sizeof(T) == 4) {
        EACH(i, N) bits[i] = as_word(v[i]);
    } else {
        EACH(i, (N + 1) / 2) bits[i] = narrow_pair(v[2 * i], v[smaller(2 * i + 1, N - 1)]);
    }
    return bits;
}

// A layer's coordinates. Other kernels use them as six axes without a meaning.
struct At {
    Index n, group, z, y, x, channel;
};

// A feature map, or any other tensor. The last axis has WIDTH elements.
// Every run of ALIGNED of them is contiguous and aligned to its size.
template <class T, Index WIDTH, int ALIGNED, Index OFFSET, Index N, Index GROUP, Index Z, Index Y, Index X, Index CHANNEL>
struct Map {
    T* buffer;

    static constexpr bool IS_CHANNELS_LAST = CHANNEL == 1;

    // Whether it can be copied a chunk at a time, as elements of type U.
    template <class U> static constexpr bool HAS_CHUNKS = sizeof(T) == sizeof(U) && ALIGNED * sizeof(T) == 16;

    static DEVICE Index index(At at) { return OFFSET + distance(at); }

    // How far the index moves when the coordinates do by these amounts.
    static DEVICE Index distance(At by) {
        return by.n * N + by.group * GROUP + by.z * Z + by.y * Y + by.x * X + by.channel * CHANNEL;
    }

    // COUNT elements from a multiple of COUNT on, with zeros past the end or unless `is_there`.
    template <int COUNT> DEVICE Floats<COUNT> read(At at, bool is_there = true) const {
        constexpr int EACH_TIME = smaller(ALIGNED, COUNT);
        Floats<COUNT> all;
        if constexpr (CHANNEL == 0 && COUNT > 1) {
            const float repeated = read<1>({at.n, at.group, at.z, at.y, at.x, 0}, is_there)[0];
            EACH(i, COUNT) all[i] = at.channel + i < WIDTH ? repeated : 0;
            return all;
        }
        EACH(part, COUNT / EACH_TIME) {
            Bits<EACH_TIME * sizeof(T)> bits{};
            if (is_there && at.channel < WIDTH) bits = load<EACH_TIME * sizeof(T)>(buffer, index(at));
            const Floats<EACH_TIME> some = widen<T, EACH_TIME>(bits);
            EACH(i, EACH_TIME) all[part * EACH_TIME + i] = some[i];
            at.channel += EACH_TIME;
        }
        return all;
    }

    // As `read`, but packed as elements of type U, for a loop that keeps its own indices. The one at `first`
    // is of this `channel`, which has to be a multiple of COUNT before the end if it `is_there`.
    template <class U, int COUNT> DEVICE Bits<COUNT * sizeof(U)> read_packed(WideIndex first, Index channel, bool is_there) const {
        constexpr int EACH_TIME = smaller(ALIGNED, COUNT), BYTES = EACH_TIME * sizeof(T);
        Bits<COUNT * sizeof(T)> all{};
        if constexpr (EACH_TIME == COUNT) {
            all = load_or_zeros<BYTES>(buffer, first, is_there);
        } else {
            // It is cheaper to read some other pixel and clear the packed words than to skip each load.
            const WideIndex start = is_there ? Index(first) : OFFSET;
            EACH(part, smaller(Index(COUNT), WIDTH) / EACH_TIME) {
                const bool is_inside = WIDTH % COUNT == 0 || WIDTH < COUNT || channel + part * EACH_TIME < WIDTH;
                const Bits<BYTES> some = load_or_zeros<BYTES>(buffer, start + part * EACH_TIME * CHANNEL, is_inside);
                EACH(i, (BYTES + 3) / 4) all[part * BYTES / 4 + i] |= some[i] << part * BYTES % 4 * 8;
            }
            EACH(i, COUNT * int(sizeof(T)) / 4) all[i] = is_there ? all[i] : 0;
        }
        if constexpr (sizeof(T) == sizeof(U)) {
            return all;
        } else {
            return narrow<U, COUNT>(widen<T, COUNT>(all));
        }
    }

    // Stores COUNT elements from a multiple of COUNT on, leaving out those past the end.
    template <int COUNT> DEVICE void write(At at, const Floats<COUNT>& all) const {
        constexpr int EACH_TIME = smaller(ALIGNED, COUNT);
        EACH(part, COUNT / EACH_TIME) {
            Floats<EACH_TIME> some;
            EACH(i, EACH_TIME) some[i] = all[part * EACH_TIME + i];
            if (at.channel < WIDTH) store<EACH_TIME * sizeof(T)>(buffer, index(at), narrow<T, EACH_TIME>(some));
            at.channel += EACH_TIME;
        }
    }
};

// How the windows of one axis lie on its Size inputs. A phase of a transposed layer has a negative dilation.
template <Index Size, Index Outputs, Index Taps, Index Stride, Index Dilation, Index Start> struct Walk {
    static constexpr Index SIZE = Size, OUTPUTS = Outputs, TAPS = Taps, DILATION = Dilation;
    static constexpr Index REACH = (Taps - 1) * Dilation;
    static constexpr bool IS_PADDED = Start + (REACH < 0 ? REACH : 0) < 0
        || Start + (Outputs - 1) * Stride + (REACH < 0 ? 0 : REACH) >= Size;

    static DEVICE Index position(Index output, Index tap) { return output * Stride + tap * Dilation + Start; }
    static DEVICE bool contains(Index position) { return UnsignedIndex(position) < UnsignedIndex(Size); }

    // As `contains`, for a tap of one of the outputs. It spares an axis without padding the test.
    static DEVICE bool has_tap(Index position) { return !IS_PADDED || contains(position); }
};
