// NVIDIA's instructions. Each function is one of them and nothing more, because the emulator never runs this file.

DEVICE int wave_index() { return threadIdx.x / WAVE; }

// See `amd.h`. This compiler has no such fence.
DEVICE void keep_order() {}

// Keeps a sum whole, so that constants added to it become immediate offsets rather than further registers.
DEVICE int whole(int value) {
    asm("" : "+r"(value));
    return value;
}

// Hides that a value never changes, so that what follows from it is not kept in registers through a loop.
DEVICE int afresh(int value) {
    asm volatile("" : "+r"(value));
    return value;
}

// A product that is never fused with a later sum, which could change a sign at a tie.
DEVICE float times(float a, float b) { return __fmul_rn(a, b); }

DEVICE Floats<2> widen_pair(Word pair) {
    Floats<2> v;
    asm("{.reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(v[0]), "=f"(v[1]) : "r"(pair));
    return v;
}

DEVICE Word narrow_pair(float low, float high) {
    Word pair;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
        : "=r"(pair) : "f"(low), "f"(high));
#endif
    return pair;
}

// a * b + c for both halves of the words.
DEVICE Word fma_halves(Word a, Word b, Word c) {
    asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b));
    return c;
}

// Lane i of each quad gets the value of the lane that bits 2i and 2i + 1 of SOURCES name.
template <int SOURCES> DEVICE float permute_quad(float value) {
    return __shfl_sync(~0u, value, SOURCES >> threadIdx.x % 4 * 2 & 3, 4);
}

DEVICE unsigned long long wave_ballot(bool vote) { return __ballot_sync(~0u, vote); }

// Unless `is_there`, `at` may be anything.
template <int BYTES, class T> DEVICE Bits<BYTES> load_or_zeros(const T* buffer, WideIndex at, bool is_there) {
    return is_there ? load<BYTES>(buffer, at) : Bits<BYTES>{};
}

DEVICE Word shared_address(int offset) { return __cvta_generic_to_shared(shared_at(offset)); }

// Starts to copy a chunk to shared memory. Unless `is_there` it brings zeros, and `at` may be anything.
template <class T> DEVICE void copy_async(int offset, const T* buffer, WideIndex at, bool is_there) {
#if __CUDA_ARCH__ >= 800
    asm volatile("{.reg .pred ignores; setp.eq.b32 ignores, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, ignores;}"
        :: "r"(shared_address(offset)), "l"(__cvta_generic_to_global(buffer + at)), "r"(int(is_there)) : "memory");
#endif
}

// The same through the first-level cache, for a chunk that the block will ask for again.
template <class T> DEVICE void copy_async_cached(int offset, const T* buffer, WideIndex at, bool is_there) {
#if __CUDA_ARCH__ >= 800
    asm volatile("{.reg .pred ignores; setp.eq.b32 ignores, %2, 0; cp.async.ca.shared.global [%0], [%1], 16, ignores;}"
        :: "r"(shared_address(offset)), "l"(__cvta_generic_to_global(buffer + at)), "r"(int(is_there)) : "memory");
#endif
}

// Closes a group of this thread's copies.
DEVICE void commit_copies() {
    if constexpr (COPIES_ASYNC) asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all its groups but the last LEFT. Other threads see the data after a barrier.
template <int LEFT> DEVICE void await_copies() {
    if constexpr (COPIES_ASYNC) asm volatile("cp.async.wait_group %0;" :: "n"(LEFT) : "memory");
}

DEVICE Chunk ldmatrix_x4(int offset) {
    Chunk v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(shared_address(offset)) : "memory");
    return v;
}

DEVICE Chunk ldmatrix_x4_trans(int offset) {
    Chunk v;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(v[0]), "=r"(v[1]), "=r"(v[2]), "=r"(v[3]) : "r"(shared_address(offset)) : "memory");
    return v;
}

template <int N> using Sums = Floats<N>;

DEVICE void fma_x4(Sums<4>& c, float a, Chunk b) { EACH(i, 4) c[i] += a * as_float(b[i]); }

DEVICE void mma_m16n8k8(Floats<4>& c, Bits<8> a, Bits<4> b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(b[0]));
}

DEVICE void mma_m16n8k16(Floats<4>& c, Bits<16> a, Bits<8> b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

DEVICE void mma_tf32_m16n8k8(Floats<4>& c, Bits<16> a, Bits<8> b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

DEVICE void bmma_xor_m8n8k128(Array<int, 2>& c, Bits<4> a, Bits<4> b) {
    asm volatile("mma.sync.aligned.m8n8k128.row.col.s32.b1.b1.s32.xor.popc {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(c[0]), "+r"(c[1]) : "r"(a[0]), "r"(b[0]));
}

DEVICE void bmma_and_m16n8k256(Array<int, 4>& c, Bits<16> a, Bits<8> b) {
    asm volatile("mma.sync.aligned.m16n8k256.row.col.s32.b1.b1.s32.and.popc "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
