// A Winograd transform along one axis, on words of floats or of halves: one instruction takes both halves.
// The matrices in `source/winograd.rs` have entries that fp16 holds exactly, and no sum of theirs overflows.

// A sum of words, each times a constant.
template <class T> struct PackedSum {
    // Adding to minus zero changes nothing.
    Word value = sizeof(T) == 2 ? 0x80008000 : 0x80000000;

    DEVICE PackedSum plus(float factor, Word term) const {
        if constexpr (sizeof(T) == 4) {
            return {as_word(as_float(value) + factor * as_float(term))};
        } else {
            // By its bits, which the compiler folds into an immediate operand.
            const Word bits = as_word(factor), half = (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10));
            return {fma_halves(term, half << 16 | half, value)};
        }
    }
};

// Gives POINTS points for N values of type T. The rows for the points p and -p differ only in some signs, so they
// share two partial sums.
//
// Each sum starts with a power of two, which saves a rounding. An input's matrix has that in its last column and
// a filter's in its first, which FROM_LAST tells apart. The terms of opposite signs have p as a factor besides.
template <class T, bool FROM_LAST, int WORDS, int N, class Matrix>
DEVICE Array<Array<Word, WORDS>, POINTS> transform(const Array<Array<Word, WORDS>, N>& values, Matrix matrix) {
    Array<Array<Word, WORDS>, POINTS> points;
    EACH(word, WORDS) EACH(point, POINTS) {
        const bool is_paired = point > 0 && point < POINTS - 1;
        if (is_paired && point % 2 == 0) continue;
        PackedSum<T> alike, opposite;
        float common = 0;
        EACH(turn, N) {
            const int i = FROM_LAST ? N - 1 - turn : turn;
            const float entry = matrix(point, i);
            if (is_paired && entry != matrix(point + 1, i)) {
                // The first entry over the next power of two. Dividing by it keeps more digits among the subnormals.
                const Word fraction = as_word(entry) & 0x007fffff;
                if (common == 0) common = fraction == 0 ? 1 : as_float(fraction | as_word(0.5f));
                opposite = opposite.plus(entry / common, values[i][word]);
            } else if (entry != 0) {
                alike = alike.plus(entry, values[i][word]);
            }
        }
        points[point][word] = is_paired ? alike.plus(common, opposite.value).value : alike.value;
        if (is_paired) points[point + 1][word] = alike.plus(-common, opposite.value).value;
    }
    return points;
}

// As `transform` on an input's halves, but the paired points are summed in fp32 and rounded once. They have most
// of the error, and need only the inner values.
template <int WORDS, class Matrix>
DEVICE Array<Array<Word, WORDS>, POINTS> transform_widened(const Array<Array<Word, WORDS>, POINTS>& line, Matrix matrix) {
    auto points = transform<Half, true>(line, matrix);
    EACH(word, WORDS) {
        Array<Bits<8>, POINTS> floats;
        EACH(i, POINTS) floats[i] = narrow<float, 2>(widen_pair(line[i][word]));
        floats = transform<float, true>(floats, matrix);
        EACH(i, POINTS - 2) points[i + 1][word] = narrow_pair(as_float(floats[i + 1][0]), as_float(floats[i + 1][1]));
    }
    return points;
}
