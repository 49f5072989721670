//! Writes the source of a kernel's epilogue.

use fewmul_compiler::lowering::PostOp;
use fewmul_ir::ops::{Activation, Binary};

use super::KernelWriter;

impl KernelWriter<'_> {
    /// Defines `epilogue`. The operands have the shape of the values.
    pub fn epilogue(self, epilogue: &[PostOp]) -> Self {
        self.named_epilogue("epilogue", epilogue)
    }

    pub fn named_epilogue(mut self, name: &str, epilogue: &[PostOp]) -> Self {
        let mut text = format!(
            "template <int N> DEVICE Floats<N> {name}(const Arguments& a, At at, Floats<N> v) {{\n"
        );
        for mut post_op in epilogue.iter().cloned() {
            let mut values = Vec::new();
            for operand in post_op.operands() {
                let name = format!("operand{}", self.arguments.len());
                self = self.reads(&name, operand);
                text += &format!("    const Floats<N> {name} = a.{name}.read<N>(at);\n");
                values.push(format!("{name}[i]"));
            }
            let statement = match post_op {
                PostOp::Activation(function) => {
                    format!("const float x = v[i]; v[i] = {};", unary(function))
                }
                PostOp::Binary { op, swapped, .. } => {
                    let (own, other) = if swapped { ("y", "x") } else { ("x", "y") };
                    let (operand, expression) = (&values[0], binary(op));
                    format!("const float {own} = v[i], {other} = {operand}; v[i] = {expression};")
                }
                PostOp::MulAdd(_) => format!("v[i] = fmaf(v[i], {});", values.join(", ")),
                PostOp::Threshold(_) => format!("v[i] = threshold(v[i], {});", values.join(", ")),
                PostOp::Select(_) | PostOp::Saturate(_) => {
                    unreachable!("the GPU declines those nodes")
                }
            };
            text += &format!("    EACH(i, N) {{ {statement} }}\n");
        }
        self.functions.push(text + "    return v;\n}\n");
        self
    }
}

/// An expression in `x`.
fn unary(function: Activation) -> String {
    use Activation::*;
    // By its bits, since it may be infinite.
    let f = |value: f32| format!("as_float({:#x})", value.to_bits());
    let fixed = match function {
        Clamp { low, high } => return format!("clip(x, {}, {})", f(low), f(high)),
        LeakyRelu(slope) => return format!("x < 0 ? x * {} : x", f(slope)),
        ThresholdedRelu(threshold) => return format!("x > {} ? x : 0", f(threshold)),
        Elu { alpha, gain, width } => {
            return format!("{} * (x < 0 ? {} * expm1f(x / {}) : x)", f(gain), f(alpha), f(width));
        }
        HardSigmoid { alpha, beta } => {
            return format!("clip({} * x + {}, 0, 1)", f(alpha), f(beta));
        }
        Swish(steepness) => return format!("x * sigmoid({} * x)", f(steepness)),
        Affine { alpha, beta } => return format!("{} * x + {}", f(alpha), f(beta)),
        ScaledTanh { alpha, beta } => return format!("{} * tanhf({} * x)", f(alpha), f(beta)),
        Gelu => "0.5f * x * erfcf(-0.70710678f * x)",
        GeluTanh => "x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x))",
        Square => "times(x, x)",
        Abs => "fabsf(x)",
        Atan => "atanf(x)",
        Acos | Acosh | Asin | Asinh | Atanh | Cosh | Sinh => unreachable!("the GPU declines these"),
        Ceil => "ceilf(x)",
        Cos => "cosf(x)",
        Erf => "erff(x)",
        Exp => "expf(x)",
        Floor => "floorf(x)",
        HardSwish => "x * (clip(x + 3, 0, 6) * 0.16666667f)",
        Log => "logf(x)",
        Mish => "x * tanhf(softplus(x))",
        Neg => "-x",
        Reciprocal => "1 / x",
        Round => "rintf(x)",
        Sigmoid => "sigmoid(x)",
        Sign => "signum(x)",
        Sin => "sinf(x)",
        Softplus => "softplus(x)",
        Softsign => "x / (1 + fabsf(x))",
        Sqrt => "sqrtf(x)",
        Tan => "tanf(x)",
        Tanh => "tanhf(x)",
    };
    fixed.to_owned()
}

/// An expression in `x` and `y`.
fn binary(op: Binary) -> &'static str {
    use Binary::*;
    match op {
        Add => "x + y",
        Sub => "x - y",
        Mul => "times(x, y)",
        Div => "x / y",
        Mod => "modulo(x, y)",
        Rem => "fmodf(x, y)",
        Pow => "powf(x, y)",
        Max => "maximum(x, y)",
        Min => "minimum(x, y)",
        PRelu => "x < 0 ? x * y : x",
        Equal | Less | LessOrEqual | Greater | GreaterOrEqual | And | Or | Xor | ShiftLeft
        | ShiftRight => {
            unreachable!("the GPU declines bools and integers")
        }
    }
}
