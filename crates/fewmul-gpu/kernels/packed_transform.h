// A Winograd transform along one axis, on the operands' own format: in fp16, one instruction takes two channels.
// The matrices in `source/winograd.rs` have entries that fp16 holds exactly, and no sum of theirs overflows.

// A sum of words, each times a constant.
struct PackedSum {
    // Adding to minus zero changes nothing.
    Word value = sizeof(Operand) == 2 ? 0x80008000 : 0x80000000;

    DEVICE PackedSum plus(float factor, Word term) const {
        if constexpr (sizeof(Operand) == 4) {
            return {as_word(as_float(value) + factor * as_float(term))};
        } else {
            // By its bits, which the compiler folds into an immediate operand.
            const Word bits = as_word(factor), half = (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) >> 13) - (112 << 10);
            return {fma_halves(term, half << 16 | half, value)};
        }
    }
};

// Gives POINTS points for N values. The rows for the points p and -p differ only in some signs, so they share
// two partial sums.
template <int WORDS, int N, class Matrix>
DEVICE Array<Array<Word, WORDS>, POINTS> transform(const Array<Array<Word, WORDS>, N>& values, Matrix matrix) {
    Array<Array<Word, WORDS>, POINTS> points;
    EACH(word, WORDS) EACH(point, POINTS) {
        const bool is_paired = point > 0 && point < POINTS - 1;
        if (is_paired && point % 2 == 0) continue;
        PackedSum alike, opposite;
        EACH(i, N) if (matrix(point, i) != 0) {
            PackedSum& sum = is_paired && matrix(point, i) != matrix(point + 1, i) ? opposite : alike;
            sum = sum.plus(matrix(point, i), values[i][word]);
        }
        points[point][word] = is_paired ? alike.plus(1, opposite.value).value : alike.value;
        if (is_paired) points[point + 1][word] = alike.plus(-1, opposite.value).value;
    }
    return points;
}
