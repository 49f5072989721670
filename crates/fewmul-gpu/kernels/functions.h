// The element-wise functions that are more than one expression. They treat NaN as the reference does.

DEVICE float maximum(float a, float b) { return a >= b || a != a ? a : b; }
DEVICE float minimum(float a, float b) { return a <= b || a != a ? a : b; }
DEVICE float clip(float x, float low, float high) { return x < low ? low : x > high ? high : x; }
DEVICE float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }
DEVICE float softplus(float x) { return maximum(x, 0.0f) + log1pf(expf(-fabsf(x))); }
DEVICE float signum(float x) { return x > 0.0f ? 1.0f : x < 0.0f ? -1.0f : x == 0.0f ? 0.0f : x; }

// A binary network's activation. `level` is what it gives from `high` on.
DEVICE float threshold(float x, float low, float high, float level) { return x >= high ? level : x >= low ? 0 : -level; }

// The remainder with the divisor's sign.
DEVICE float modulo(float a, float b) {
    const float rest = fmodf(a, b);
    return rest == 0.0f ? copysignf(0.0f, b) : (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
}
