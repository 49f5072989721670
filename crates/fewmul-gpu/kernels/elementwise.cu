// Copies, conversions and chains of element-wise nodes. It also adds up the TERMS partial sums of a GEMM
// with split-K, which lie SIZE_0 apart on the first axis.

KERNEL void KERNEL_NAME(Arguments a) {
    constexpr Index RUNS = blocks_for(SIZE_5, RUN);
    Index rest = item_index();
    At at;
    // In a transposition the input is contiguous along x. A wave then reads whole lines, and writes runs.
    if (TRANSPOSES) at.x = take(rest, SIZE_4);
    at.channel = take(rest, RUNS) * RUN;
    if (!TRANSPOSES) at.x = take(rest, SIZE_4);
    at.y = take(rest, SIZE_3);
    at.z = take(rest, SIZE_2);
    at.group = take(rest, SIZE_1);
    at.n = rest;
    if (at.n >= SIZE_0) return;

    Floats<RUN> values = empty_sum<RUN>();
    for (At term = at; term.n < at.n + TERMS * SIZE_0; term.n += SIZE_0) add_scaled(values, 1.0f, a.input.read<RUN>(term));
    a.result.write<RUN>(at, epilogue<RUN>(a, at, values));
}
