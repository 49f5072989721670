//! The stored forms of element types, declarations and operators. Files hold the names and the order
//! that are written here. The IR's type of the same name says what each field means.
//!
//! When the IR renames a field or a variant, follow it here and keep the stored name with
//! `#[serde(rename = "…")]`. A new field needs `#[serde(default)]`. See `docs/format.md`.

#![expect(missing_docs, reason = "the IR documents each type")]

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::mirror::mirrors;
pub use crate::mirror::{Float, Mirror};

mod ir {
    pub use fewmul_ir::{DType, Dim, Op, Outcome, Port, ops::*};
}

mirrors! {
    enum DType {
        #[serde(rename = "float32")] F32, #[serde(rename = "float16")] F16, #[serde(rename = "float64")] F64,
        #[serde(rename = "int8")] I8, #[serde(rename = "int16")] I16,
        #[serde(rename = "int32")] I32, #[serde(rename = "int64")] I64,
        #[serde(rename = "uint8")] U8, #[serde(rename = "uint16")] U16,
        #[serde(rename = "uint32")] U32, #[serde(rename = "uint64")] U64,
        #[serde(rename = "bool")] Bool,
    }
    // The IR's enum is not exhaustive, so a test checks that none is missing.
    except (_)
    enum Dim { Fixed(usize), Free(Option<String>) }

    enum Op {
        Activation(Activation), ArgMax(ArgMax), BatchNorm(BatchNorm), Binary(Binary), Cast(Cast),
        Concat(Concat), Conv(Conv), ConvTranspose(ConvTranspose), CumSum(CumSum),
        Dequantize(Dequantize), Dropout(Dropout), Expand(Expand), Gather(Gather),
        GridSample(GridSample), IntegerSums(IntegerSums), LocalResponse(LocalResponse), MatMul(MatMul),
        MaxPoolIndices(MaxPoolIndices), MaxUnpool(MaxUnpool), NonMaxSuppression(NonMaxSuppression),
        NonZero(NonZero), Outcome(Outcome), Pad(Pad), Pick(Pick), Pool(Pool), Quantize(Quantize),
        Range(Range), Recurrent(Recurrent), Reduce(Reduce), Reshape(Reshape), Resize(Resize),
        RoiAlign(RoiAlign), Scatter(Scatter), Shape(Shape), Shuffle(Shuffle), Slice(Slice),
        Softmax(Softmax), Split(Split), Standardize(Standardize), TopK(TopK), Transpose(Transpose),
        Where(Where),
    }
    // The first three are other kinds of stored node. Only planning makes the others.
    except (ir::Op::Input | ir::Op::Constant(_) | ir::Op::If(_) | ir::Op::Integer(_) | ir::Op::QLinear(_) | ir::Op::Threshold(_))
    struct Outcome(usize);

    // Element by element.
    enum Activation {
        Clamp { low: Float, high: Float },
        LeakyRelu(Float),
        ThresholdedRelu(Float),
        Elu { alpha: Float, gain: Float, width: Float },
        HardSigmoid { alpha: Float, beta: Float },
        Swish(Float),
        Affine { alpha: Float, beta: Float },
        ScaledTanh { alpha: Float, beta: Float },
        Gelu, GeluTanh, Square, Abs, Atan, Ceil, Cos, Erf, Exp, Floor, HardSwish, Log, Mish, Neg,
        Reciprocal, Round, Sigmoid, Sign, Sin, Softplus, Softsign, Sqrt, Tan, Tanh,
    }
    enum Binary {
        Add, Sub, Mul, Div, Mod, Rem, Pow, Max, Min, PRelu,
        Equal, Less, LessOrEqual, Greater, GreaterOrEqual, And, Or, Xor,
    }
    enum Cast { To(DType), Like }
    struct Where;
    struct Dropout;
    struct Granularity { axis: i64, block: usize }
    struct Quantize { granularity: Granularity, dtype: DType }
    struct Dequantize(Granularity);

    // Layers.
    enum Padding { Explicit(Vec<[usize; 2]>), SameUpper, SameLower }
    struct Window { strides: Vec<usize>, dilations: Vec<usize>, padding: Padding }
    struct Conv { window: Window, groups: usize }
    struct ConvTranspose { window: Window, groups: usize, output_padding: Vec<usize>, output_sizes: Vec<usize> }
    struct MatMul { transposed: [bool; 2] }
    enum Product { Conv(Conv), ConvTranspose(ConvTranspose), MatMul(MatMul) }
    struct IntegerSums(Product);
    struct Pool { statistic: Statistic, kernel: Vec<usize>, window: Window, ceil: bool, count_padding: bool }
    struct MaxPoolIndices { pool: Pool, column_major: bool }
    struct MaxUnpool(Pool);
    enum Cell { Lstm { coupled: bool }, Gru { reset_last: bool } }
    struct Recurrent { cell: Cell, directions: Vec<(bool, [Activation; 3])>, clip: Float }

    // Along whole axes.
    struct BatchNorm { epsilon: Float }
    struct Softmax { axis: i64, through_last: bool, log: bool }
    struct Standardize { axis: i64, groups: usize, epsilon: Float }
    struct LocalResponse { size: usize, alpha: Float, beta: Float, bias: Float }
    enum Statistic { Max, Min, Sum, Mean, Product, LogSumExp }
    enum ReduceAxes { None, From(i64), AllButChannels }
    struct Reduce { statistic: Statistic, keep_axes: bool, default_axes: ReduceAxes }
    struct CumSum { exclusive: bool, reverse: bool }
    struct ArgMax { axis: i64, keep_axis: bool, largest: bool, last: bool }
    struct TopK { axis: i64, largest: bool }
    struct NonZero;
    struct NonMaxSuppression { centred: bool }

    // Shapes and data movement.
    struct Shape { start: i64, end: i64 }
    enum Reshape { To { zero_copies: bool }, Flatten(i64), Squeeze, Unsqueeze }
    struct Transpose(Option<Vec<i64>>);
    struct Concat(i64);
    struct Slice;
    struct Split { axis: i64, index: usize, parts: usize }
    enum Shuffle { Blocks { side: usize, to_space: bool, adjacent: bool }, Tile }
    enum Edge { Constant, Repeat, Reflect, Wrap }
    struct Pad(Edge);
    struct Expand;
    struct Range;
    struct Gather(i64);
    enum Addressing { Elements(i64), Tuples(usize) }
    struct Pick(Addressing);
    struct Scatter { addressing: Addressing, reduction: Option<Statistic> }

    // Resampling.
    enum Rounding { HalfDown, HalfUp, HalfEven, Floor, Ceil, ByScale }
    enum Interpolation { Nearest(Rounding), Linear, Cubic(Float) }
    enum Coordinates {
        HalfPixel, HalfPixelSymmetric, PytorchHalfPixel, TfHalfPixelForNearest,
        AlignCorners, Asymmetric, CropAndResize,
    }
    enum Aspect { Stretch, NotLarger, NotSmaller }
    struct Resize {
        interpolation: Interpolation, coordinates: Coordinates, aspect: Aspect, axes: Vec<i64>,
        antialias: bool, exclude_outside: bool, extrapolation: Float,
    }
    struct GridSample { interpolation: Interpolation, edge: Edge, align_corners: bool }
    struct RoiAlign { bins: [usize; 2], samples: usize, scale: Float, half_pixel: bool, max: bool }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Port {
    name: String,
    dtype: DType,
    shape: Option<Vec<Dim>>,
}

impl Mirror<ir::Port> for Port {
    fn from_ir(ir::Port { name, dtype, shape, .. }: &ir::Port) -> Self {
        Self { name: name.clone(), dtype: DType::from_ir(dtype), shape: Mirror::from_ir(shape) }
    }

    fn into_ir(self) -> ir::Port {
        ir::Port::new(self.name, self.dtype.into_ir(), self.shape.into_ir())
    }
}

/// For `#[serde(with)]`, on a field that has the IR's element type.
pub(crate) mod dtype {
    use super::*;

    pub fn serialize<S: Serializer>(dtype: &ir::DType, serializer: S) -> Result<S::Ok, S::Error> {
        DType::from_ir(dtype).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ir::DType, D::Error> {
        DType::deserialize(deserializer).map(DType::into_ir)
    }
}
