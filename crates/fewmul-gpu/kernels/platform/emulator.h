// The primitives on the host. Each calls the emulator, which checks it; see `src/emulator/calls.rs`.

#define KERNEL static

struct Calls {
    int (*thread_index)();
    long long (*block_index)();
    void* (*global)(const void* buffer, long long offset, int bytes, bool writes);
    const float* (*reload)(const void* buffer, long long offset);
    void* (*shared)(int offset, int bytes, bool writes, int line);
    void (*copy_async)(int offset, const void* buffer, long long from, bool is_there, int line);
    void (*commit_copies)();
    void (*await_copies)(int left);
    void (*barrier)();
    void (*together)(int instruction, int parameter, void* registers);
    void (*widen)(Word pair, float* values);
    Word (*narrow)(float low, float high);
    Word (*fma_halves)(Word a, Word b, Word c);
};

enum {
    PERMUTE_QUAD, LDMATRIX_X4, LDMATRIX_X4_TRANS, MMA_M16N8K8, MMA_M16N8K16, MMA_TF32, MFMA_16X16X16, WMMA_16X16X16,
    BALLOT, BMMA_XOR, BMMA_AND,
};

static const Calls* calls;

struct Arguments;
static void run(Arguments);

extern "C" void connect_emulator(const Calls* table) { calls = table; }

// It follows the kernel, where the arguments' type is complete.
#define ENTRY extern "C" void run_thread(const Arguments* arguments) { KERNEL_NAME(*arguments); }

// `math.h` would double the time to compile.
extern "C" float atanf(float), ceilf(float), copysignf(float, float), cosf(float), erfcf(float), erff(float),
    expf(float), expm1f(float), fabsf(float), floorf(float), fmaf(float, float, float), fmodf(float, float),
    log1pf(float), logf(float), powf(float, float), rintf(float), sinf(float), sqrtf(float), tanf(float), tanhf(float);
extern "C" double sqrt(double);

DEVICE int thread_index() { return calls->thread_index(); }
DEVICE int wave_index() { return thread_index() / WAVE; }
DEVICE Index block_index() { return FIRST_BLOCK + calls->block_index(); }
DEVICE int afresh(int value) { return value; }
DEVICE int whole(int value) { return value; }
DEVICE void keep_order() {}
DEVICE float times(float a, float b) { return a * b; }
DEVICE void barrier() { calls->barrier(); }

template <class To> DEVICE To read_as(const void* from, int bytes = sizeof(To)) {
    To value{};
    __builtin_memcpy(&value, from, bytes);
    return value;
}

DEVICE float as_float(Word bits) { return read_as<float>(&bits); }
DEVICE Word as_word(float value) { return read_as<Word>(&value); }

// The line tells which of the lanes' accesses are one instruction.
template <int BYTES = 16> DEVICE Bits<BYTES> load_shared(int offset, int line = __builtin_LINE()) {
    return read_as<Bits<BYTES>>(calls->shared(offset, BYTES, false, line));
}

template <int WORDS> DEVICE void store_shared(int offset, Array<Word, WORDS> v, int line = __builtin_LINE()) {
    __builtin_memcpy(calls->shared(offset, sizeof v, true, line), &v, sizeof v);
}

template <int BYTES, class T> DEVICE Bits<BYTES> load(const T* buffer, WideIndex at) {
    return read_as<Bits<BYTES>>(calls->global(buffer, at * (long long)sizeof(T), BYTES, false), BYTES);
}

template <int BYTES, class T> DEVICE Bits<BYTES> load_or_zeros(const T* buffer, WideIndex at, bool is_there) {
    return is_there ? load<BYTES>(buffer, at) : Bits<BYTES>{};
}

DEVICE float reload(const float* buffer, Index at) { return *calls->reload(buffer, at * 4ll); }

template <int BYTES, class T> DEVICE void store(T* buffer, Index at, Bits<BYTES> v) {
    __builtin_memcpy(calls->global(buffer, at * (long long)sizeof(T), BYTES, true), &v, BYTES);
}

template <class T>
DEVICE void copy_async(int offset, const T* buffer, WideIndex at, bool is_there, int line = __builtin_LINE()) {
    calls->copy_async(offset, buffer, at * (long long)sizeof(T), is_there, line);
}

DEVICE void commit_copies() { calls->commit_copies(); }
template <int LEFT> DEVICE void await_copies() { calls->await_copies(LEFT); }

DEVICE Floats<2> widen_pair(Word pair) {
    Floats<2> v;
    calls->widen(pair, v.items);
    return v;
}

DEVICE Word narrow_pair(float low, float high) { return calls->narrow(low, high); }

DEVICE Word fma_halves(Word a, Word b, Word c) { return calls->fma_halves(a, b, c); }

DEVICE Word pick_halves(Word first, Word second, bool high) {
    return high ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
}

template <int SOURCES> DEVICE float permute_quad(float value) {
    calls->together(PERMUTE_QUAD, SOURCES, &value);
    return value;
}

DEVICE void add_ones(int& count, Word bits) {
    bits -= bits >> 1 & 0x55555555;
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
    count += ((bits + (bits >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24;
}

DEVICE Word rotate_left(Word bits, int count) { return bits << count | bits >> (32 - count) % 32; }
DEVICE Word shift_in(Word bits, Word above, int count) { return ((unsigned long long)above << 32 | bits) >> count; }

DEVICE void assume(bool fact) {
    if (!fact) __builtin_trap();
}

template <class T>
DEVICE void copy_async_cached(int offset, const T* buffer, WideIndex at, bool is_there, int line = __builtin_LINE()) {
    copy_async(offset, buffer, at, is_there, line);
}

DEVICE unsigned long long wave_ballot(bool vote) {
    Bits<8> votes{{vote}};
    calls->together(BALLOT, 0, &votes);
    return (unsigned long long)votes[1] << 32 | votes[0];
}

DEVICE Chunk ldmatrix_x4(int offset, int line = __builtin_LINE()) {
    Chunk row = load_shared(offset, line);
    calls->together(LDMATRIX_X4, 0, &row);
    return row;
}

DEVICE Chunk ldmatrix_x4_trans(int offset, int line = __builtin_LINE()) {
    Chunk row = load_shared(offset, line);
    calls->together(LDMATRIX_X4_TRANS, 0, &row);
    return row;
}

template <int N> using Sums = Floats<N>;

DEVICE void fma_x4(Sums<4>& c, float a, Chunk b) { EACH(i, 4) c[i] += a * as_float(b[i]); }

template <class C, class A, class B> DEVICE void multiply_together(int instruction, C& c, A a, B b) {
    struct { C c; A a; B b; } registers{c, a, b};
    calls->together(instruction, 0, &registers);
    c = registers.c;
}

DEVICE void mma_m16n8k8(Floats<4>& c, Bits<8> a, Bits<4> b) { multiply_together(MMA_M16N8K8, c, a, b); }
DEVICE void mma_m16n8k16(Floats<4>& c, Bits<16> a, Bits<8> b) { multiply_together(MMA_M16N8K16, c, a, b); }
DEVICE void mma_tf32_m16n8k8(Floats<4>& c, Bits<16> a, Bits<8> b) { multiply_together(MMA_TF32, c, a, b); }
DEVICE void mfma_16x16x16(Sums<4>& c, Bits<8> a, Bits<8> b) { multiply_together(MFMA_16X16X16, c, a, b); }
DEVICE void wmma_16x16x16(Sums<8>& c, Bits<32> a, Bits<32> b) { multiply_together(WMMA_16X16X16, c, a, b); }
DEVICE void bmma_xor_m8n8k128(Array<int, 2>& c, Bits<4> a, Bits<4> b) { multiply_together(BMMA_XOR, c, a, b); }
DEVICE void bmma_and_m16n8k256(Array<int, 4>& c, Bits<16> a, Bits<8> b) { multiply_together(BMMA_AND, c, a, b); }
