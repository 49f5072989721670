// AMD's instructions. Each function is one of them and nothing more, because the emulator never runs this file.

template <class T, int N> using Vector = T __attribute__((ext_vector_type(N)));

// The compiler then keeps it in a scalar register, and knows that branches on it are uniform.
DEVICE int wave_index() { return __builtin_amdgcn_readfirstlane(threadIdx.x / WAVE); }

// A product that is never fused with a later sum, which could change a sign at a tie.
DEVICE float times(float a, float b) {
#pragma clang fp contract(off)
    return a * b;
}

DEVICE Floats<2> widen_pair(Word pair) {
    const auto halves = __builtin_bit_cast(Vector<_Float16, 2>, pair);
    return {{halves[0], halves[1]}};
}

DEVICE Word narrow_pair(float low, float high) {
    return __builtin_bit_cast(Word, Vector<_Float16, 2>{_Float16(low), _Float16(high)});
}

// a * b + c for both halves of the words.
DEVICE Word fma_halves(Word a, Word b, Word c) {
    using Halves = Vector<_Float16, 2>;
    const auto halves = [](Word pair) { return __builtin_bit_cast(Halves, pair); };
    return __builtin_bit_cast(Word, __builtin_elementwise_fma(halves(a), halves(b), halves(c)));
}

// The low halves of two words, or their high ones.
DEVICE Word pick_halves(Word first, Word second, bool high) {
    return __builtin_amdgcn_perm(second, first, high ? 0x07060302 : 0x05040100);
}

// See `nvidia.h`. This compiler finds the immediate offsets by itself.
DEVICE int whole(int value) { return value; }

// The compiler moves nothing past it. Otherwise it starts all the loads of a step at once, and they take all
// the registers.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Hides that a value never changes, so that what follows from it is not kept in registers through a loop.
DEVICE int afresh(int value) {
    asm volatile("" : "+v"(value));
    return value;
}

// DPP's quad_perm. `__shfl` would go through the LDS crossbar, even for a constant pattern.
template <int SOURCES> DEVICE float permute_quad(float value) {
    return as_float(__builtin_amdgcn_mov_dpp(as_word(value), SOURCES, 0xf, 0xf, true));
}

DEVICE unsigned long long wave_ballot(bool vote) { return __ballot(vote); }

__device__ uint4 zeros_in_memory;

// Unless `is_there`, `at` may be anything. Choosing an address takes far fewer instructions than masking lanes.
template <int BYTES, class T> DEVICE Bits<BYTES> load_or_zeros(const T* buffer, WideIndex at, bool is_there) {
    return load<BYTES>(is_there ? buffer + at : (const T*)&zeros_in_memory, 0);
}

// Copies go through registers here, and so there is nothing to wait for.
template <class T> DEVICE void copy_async(int offset, const T* buffer, WideIndex at, bool is_there) { __builtin_trap(); }
template <class T> DEVICE void copy_async_cached(int offset, const T* buffer, WideIndex at, bool is_there) { __builtin_trap(); }
DEVICE void commit_copies() {}
template <int LEFT> DEVICE void await_copies() {}

template <int N> using Sums = Vector<float, N>;

// From CDNA 2 on, this is two packed instructions.
DEVICE void fma_x4(Sums<4>& c, float a, Chunk b) { c += a * __builtin_bit_cast(Sums<4>, b); }

#ifdef __GFX9__
DEVICE void mfma_16x16x16(Sums<4>& c, Bits<8> a, Bits<8> b) {
    using Halves = Vector<_Float16, 4>;
    c = __builtin_amdgcn_mfma_f32_16x16x16f16(__builtin_bit_cast(Halves, a), __builtin_bit_cast(Halves, b), c, 0, 0, 0);
}
#endif

#ifdef __GFX11__
DEVICE void wmma_16x16x16(Sums<8>& c, Bits<32> a, Bits<32> b) {
    using Halves = Vector<_Float16, 16>;
    c = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(__builtin_bit_cast(Halves, a), __builtin_bit_cast(Halves, b), c);
}
#endif
