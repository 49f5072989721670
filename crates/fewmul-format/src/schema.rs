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
    pub use fewmul_ir::{DType, Description, Dim, Keys, Kind, Op, Outcome, Port, ops::*};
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
    enum Keys { Integers(Vec<i64>), Texts(Vec<String>) }
    enum Kind { Tensor, Sequence, Maps(Keys) }
    except (_)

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
        Where(Where), Collection(Collection), Fourier(Fourier), Random(Random), Unique(Unique),
        Check(Check),
    }
    // The first four are other kinds of stored node. Only planning makes the others.
    except (ir::Op::Input | ir::Op::Constant(_) | ir::Op::If(_) | ir::Op::Loop(_) | ir::Op::Integer(_) | ir::Op::QLinear(_) | ir::Op::Threshold(_))
    struct Outcome(usize);
    enum Collection {
        Empty, Construct, Insert, Erase, At, Each, Length,
        Split { axis: i64, keep_axis: bool }, Concat { axis: i64, is_new: bool },
        Absent, IsPresent, Content,
    }
    enum Distribution { Uniform { low: Float, high: Float }, Normal { mean: Float, deviation: Float } }
    struct Random { distribution: Distribution, seed: Option<Float> }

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
        Acos, Acosh, Asin, Asinh, Atanh, Cosh, Sinh,
    }
    enum Binary {
        Add, Sub, Mul, Div, Mod, Rem, Pow, Max, Min, PRelu,
        Equal, Less, LessOrEqual, Greater, GreaterOrEqual, And, Or, Xor, ShiftLeft, ShiftRight,
    }
    enum Cast { To(DType), Like, Bits(DType) }
    struct Where;
    struct Check(String);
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
    enum Cell { Lstm { coupled: bool }, Gru { reset_last: bool }, Plain }
    struct Recurrent {
        cell: Cell, directions: Vec<(bool, [Activation; 3])>, clip: Float,
        #[serde(default, skip_serializing_if = "is_default")] rounds_state: bool,
    }

    // Along whole axes.
    struct BatchNorm { epsilon: Float }
    struct Softmax { axis: i64, through_last: bool, log: bool }
    struct Standardize { axis: i64, groups: usize, epsilon: Float }
    struct LocalResponse { size: usize, alpha: Float, beta: Float, bias: Float }
    enum Statistic { Max, Min, Sum, Mean, Product, LogSumExp }
    enum ReduceAxes { None, From(i64), AllButChannels }
    struct Reduce { statistic: Statistic, keep_axes: bool, default_axes: ReduceAxes }
    struct CumSum {
        exclusive: bool, reverse: bool, #[serde(default, skip_serializing_if = "is_default")] product: bool,
    }
    struct Fourier { inverse: bool, onesided: bool }
    struct ArgMax { axis: i64, keep_axis: bool, largest: bool, last: bool }
    struct TopK { axis: i64, largest: bool }
    struct NonZero;
    struct Unique { axis: i64, sorted: bool }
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
    struct GridSample {
        interpolation: Interpolation, edge: Edge, align_corners: bool,
        #[serde(default, skip_serializing_if = "is_default")] in_pixels: bool,
    }
    struct RoiAlign { bins: [usize; 2], samples: usize, scale: Float, half_pixel: bool, max: bool }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Port {
    name: String,
    dtype: DType,
    shape: Option<Vec<Dim>>,
    /// Left out for a tensor.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    kind: Option<Kind>,
    #[serde(default, skip_serializing_if = "is_default")]
    optional: bool,
}

impl Mirror<ir::Port> for Port {
    fn from_ir(port: &ir::Port) -> Self {
        Self {
            name: port.name.clone(),
            dtype: DType::from_ir(&port.dtype),
            shape: Mirror::from_ir(&port.shape),
            kind: (port.kind != ir::Kind::Tensor).then(|| Kind::from_ir(&port.kind)),
            optional: port.is_optional,
        }
    }

    fn into_ir(self) -> ir::Port {
        let mut port = ir::Port::new(self.name, self.dtype.into_ir(), self.shape.into_ir());
        (port.kind, port.is_optional) = (self.kind.into_ir().unwrap_or_default(), self.optional);
        port
    }
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Description {
    producer: String,
    domain: String,
    version: i64,
    text: String,
    graph_name: String,
    graph_text: String,
}

impl Mirror<ir::Description> for Description {
    fn from_ir(description: &ir::Description) -> Self {
        let ir::Description { producer, domain, version, text, graph_name, graph_text, .. } =
            description.clone();
        Self { producer, domain, version, text, graph_name, graph_text }
    }

    fn into_ir(self) -> ir::Description {
        let mut own = ir::Description::default();
        (own.producer, own.domain, own.version) = (self.producer, self.domain, self.version);
        (own.text, own.graph_name, own.graph_text) = (self.text, self.graph_name, self.graph_text);
        own
    }
}

/// Whether a field can be left out, so that earlier versions of the format hold its struct.
pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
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
