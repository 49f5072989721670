// What every platform and kernel builds on. `Index`, WAVE, THREADS and COPIES_ASYNC come before it.

#ifdef EMULATED
#define DEVICE inline
#define UNROLL
#define ROLLED
#else
#define DEVICE __device__ inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#endif

// An array stays in registers only if each index is known at compile time, so its loops are unrolled.
#define EACH(i, count) UNROLL for (int i = 0; i < (count); ++i)

using Word = unsigned;

// Only names a format in memory. Arithmetic is on floats, or on the pairs of halves in words.
struct Half {
    unsigned short bits;
};

template <class T, int N> struct Array {
    T items[N];
    DEVICE T& operator[](int i) { return items[i]; }
    DEVICE const T& operator[](int i) const { return items[i]; }
};

template <int N> using Floats = Array<float, N>;
template <int BYTES> using Bits = Array<Word, (BYTES + 3) / 4>;

// A chunk is 16 bytes, which is the widest vectorised access.
using Chunk = Bits<16>;

template <class T> constexpr T smaller(T a, T b) { return a < b ? a : b; }
constexpr Index blocks_for(Index count, Index each) { return (count + each - 1) / each; }

// An index `distance` further on. Summed in 64 bits, a constant distance becomes the access's immediate offset,
// so several accesses share one address.
using WideIndex = long long;
DEVICE WideIndex beyond(Index at, Index distance) { return WideIndex(at) + distance; }

// Takes the fastest coordinate off a flat index.
DEVICE Index take(Index& rest, Index size) {
    const UnsignedIndex whole = rest;
    rest = whole / UnsignedIndex(size);
    return whole % UnsignedIndex(size);
}

template <int N> DEVICE Floats<N> filled(float value) {
    Floats<N> all;
    EACH(i, N) all[i] = value;
    return all;
}

// Where sums of a transform start: adding to minus zero changes nothing, so compilers drop it.
template <int N> DEVICE Floats<N> empty_sum() { return filled<N>(-0.0f); }

template <int N> DEVICE void add_scaled(Floats<N>& sum, float factor, const Floats<N>& term) {
    EACH(i, N) sum[i] += factor * term[i];
}
