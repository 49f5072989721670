// The primitives that CUDA and HIP spell alike. `emulator.h` has the same ones, and those of both vendors.

// Without the 1, a compiler may spill to make room for another block.
#define KERNEL extern "C" __global__ __launch_bounds__(THREADS, 1)

extern __shared__ uint4 shared_memory[];

DEVICE int thread_index() { return threadIdx.x; }
DEVICE Index block_index() { return FIRST_BLOCK + blockIdx.x; }
DEVICE void barrier() { __syncthreads(); }
DEVICE void add_ones(int& count, Word bits) { count += __popc(bits); }
DEVICE Word rotate_left(Word bits, int count) { return __funnelshift_l(bits, bits, count); }
DEVICE Word shift_in(Word bits, Word above, int count) { return __funnelshift_r(bits, above, count); }
DEVICE void assume(bool fact) { __builtin_assume(fact); }
DEVICE float as_float(Word bits) { return __uint_as_float(bits); }
DEVICE Word as_word(float value) { return __float_as_uint(value); }

// Offsets into shared memory are in bytes. A store has 8 or 16 and a load may have 4, and each is aligned to that.
DEVICE char* shared_at(int offset) { return (char*)shared_memory + offset; }

template <int BYTES = 16> DEVICE Bits<BYTES> load_shared(int offset) {
    if constexpr (BYTES == 16) {
        const uint4 v = *(uint4*)shared_at(offset);
        return {{v.x, v.y, v.z, v.w}};
    } else if constexpr (BYTES == 8) {
        const uint2 v = *(uint2*)shared_at(offset);
        return {{v.x, v.y}};
    } else {
        return {{*(Word*)shared_at(offset)}};
    }
}

DEVICE void store_shared(int offset, Bits<16> v) { *(uint4*)shared_at(offset) = make_uint4(v[0], v[1], v[2], v[3]); }
DEVICE void store_shared(int offset, Bits<8> v) { *(uint2*)shared_at(offset) = make_uint2(v[0], v[1]); }

// For a buffer that the kernel writes, where a thread reads only what is its own.
DEVICE float reload(const float* buffer, Index at) { return buffer[at]; }

// For bytes that no thread of the kernel writes.
template <class T> DEVICE T read_only(const void* address) {
#ifdef __CUDACC_RTC__
    return __ldg((const T*)address);
#else
    return *(const T*)address;
#endif
}

template <int BYTES, class T> DEVICE Bits<BYTES> load(const T* buffer, WideIndex at) {
    if constexpr (BYTES == 16) {
        const uint4 v = read_only<uint4>(buffer + at);
        return {{v.x, v.y, v.z, v.w}};
    } else if constexpr (BYTES == 8) {
        const uint2 v = read_only<uint2>(buffer + at);
        return {{v.x, v.y}};
    } else if constexpr (BYTES == 4) {
        return {{read_only<Word>(buffer + at)}};
    } else {
        return {{read_only<unsigned short>(buffer + at)}};
    }
}

template <int BYTES, class T> DEVICE void store(T* buffer, Index at, Bits<BYTES> v) {
    if constexpr (BYTES == 16) {
        *(uint4*)(buffer + at) = make_uint4(v[0], v[1], v[2], v[3]);
    } else if constexpr (BYTES == 8) {
        *(uint2*)(buffer + at) = make_uint2(v[0], v[1]);
    } else if constexpr (BYTES == 4) {
        *(Word*)(buffer + at) = v[0];
    } else {
        *(unsigned short*)(buffer + at) = v[0];
    }
}
