//! Every operator that the importer knows.

use fewmul_ir::ops::{
    Activation, Addressing, Binary, Cast, Collection, Concat, Expand, Gather, MatMul, NonZero,
    Pick, Range, Reshape, Shuffle, Statistic, Transpose, Where,
};

use super::{
    Added, Translation, attention, collections, detection, einsum, elementwise, fused, indexing,
    layers, losses, movement, qonnx, quantized, random, recurrent, reductions, resampling, signal,
    spatial,
};
use crate::{attributes::required, error::Refusal};

/// An ONNX operator that fewmul runs.
#[derive(Clone, Copy, Debug)]
pub struct Operator {
    /// Its domain, which is empty for ONNX's own operators.
    pub domain: &'static str,
    /// Its name within the domain.
    pub name: &'static str,
    /// Its limits or peculiarities, for the list of operators. It may be empty.
    pub note: &'static str,
    pub(super) translate: fn(&mut Translation) -> Added,
}

const fn op(name: &'static str, translate: fn(&mut Translation) -> Added) -> Operator {
    Operator { domain: "", name, note: "", translate }
}

/// An operator of ONNX's domain for classical machine learning.
const fn classical(name: &'static str, translate: fn(&mut Translation) -> Added) -> Operator {
    Operator { domain: "ai.onnx.ml", ..op(name, translate) }
}

/// An operator that ONNX Runtime's quantiser or optimisers write.
const fn contrib(name: &'static str, translate: fn(&mut Translation) -> Added) -> Operator {
    Operator { domain: "com.microsoft", ..op(name, translate) }
}

/// An operator of QONNX's domain.
const fn quantiser(name: &'static str, translate: fn(&mut Translation) -> Added) -> Operator {
    Operator { domain: qonnx::DOMAINS[0], ..op(name, translate) }
}

impl Operator {
    const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }
}

/// Stands for the translation of a node with graphs of its own, which the importer walks into itself.
fn has_graphs(_: &mut Translation) -> Added {
    Err(Refusal::Invalid("its graphs are missing".to_owned()))
}

const LAYER: &str = "1 to 3 spatial axes; float32 or float16";
const POOL: &str = "1 to 3 spatial axes";
const WIDTH: &str = "Constant bit widths";
const FLOAT: &str = "float32 or float16";

/// The supported operators, by domain and name.
pub const OPERATORS: &[Operator] = &[
    op("Abs", |t| t.plain(Activation::Abs)),
    op("Acos", |t| t.plain(Activation::Acos)),
    op("Acosh", |t| t.plain(Activation::Acosh)),
    op("Add", |t| t.plain(Binary::Add)),
    op("AffineGrid", spatial::affine_grid),
    op("And", |t| t.plain(Binary::And)),
    op("ArgMax", |t| reductions::arg_max(t, true)),
    op("ArgMin", |t| reductions::arg_max(t, false)),
    op("Asin", |t| t.plain(Activation::Asin)),
    op("Asinh", |t| t.plain(Activation::Asinh)),
    op("Atan", |t| t.plain(Activation::Atan)),
    op("Atanh", |t| t.plain(Activation::Atanh)),
    op("Attention", attention::attention),
    op("AveragePool", layers::average_pool).note(POOL),
    op("BatchNormalization", layers::batch_norm).note(FLOAT),
    op("Bernoulli", random::bernoulli),
    op("BitCast", elementwise::bit_cast),
    op("BitShift", |t| t.with(elementwise::shift)),
    op("BitwiseAnd", |t| t.plain(Binary::And)),
    op("BitwiseNot", |t| Ok(t.with_number(Binary::Xor, t.input(0)?, -1.0))),
    op("BitwiseOr", |t| t.plain(Binary::Or)),
    op("BitwiseXor", |t| t.plain(Binary::Xor)),
    op("BlackmanWindow", |t| signal::window(t, &[0.42, -0.5, 0.08])),
    op("Cast", elementwise::cast),
    op("CastLike", |t| elementwise::cast_with(t, Cast::Like))
        .note("Does not round to float16 or bfloat16"),
    op("CausalConvWithState", spatial::causal_conv),
    op("Ceil", |t| t.plain(Activation::Ceil)),
    op("Celu", elementwise::celu),
    op("CenterCropPad", indexing::center_crop_pad),
    op("Clip", elementwise::clip),
    op("Col2Im", spatial::columns_to_image),
    op("Compress", indexing::compress),
    op("Concat", |t| t.with(|a| Ok(Concat(required("axis", a.int("axis")?)?)))),
    op("ConcatFromSequence", collections::concat),
    op("Constant", movement::constant).note("Not sparse"),
    op("ConstantOfShape", movement::constant_of_shape),
    op("Conv", |t| t.with(layers::conv)).note(LAYER),
    op("ConvInteger", quantized::conv_integer).note("1 to 3 spatial axes"),
    op("ConvTranspose", |t| t.with(layers::conv_transpose)).note(LAYER),
    op("Cos", |t| t.plain(Activation::Cos)),
    op("Cosh", |t| t.plain(Activation::Cosh)),
    op("CumProd", |t| t.with(|a| reductions::cumulative(a, true))),
    op("CumSum", |t| t.with(|a| reductions::cumulative(a, false))),
    op("DFT", signal::dft),
    op("DeformConv", spatial::deformable_conv).note(FLOAT),
    op("DepthToSpace", |t| movement::blocks(t, true)),
    op("DequantizeLinear", quantized::dequantize),
    op("Div", |t| t.plain(Binary::Div)),
    op("Dropout", elementwise::dropout).note("Training mode only with a ratio of 0"),
    op("DynamicQuantizeLinear", quantized::quantize_dynamically),
    op("Einsum", einsum::einsum),
    op("Elu", elementwise::elu),
    op("Equal", |t| t.plain(Binary::Equal)),
    op("Erf", |t| t.plain(Activation::Erf)),
    op("Exp", |t| t.plain(Activation::Exp)),
    op("Expand", |t| t.plain(Expand)),
    op("EyeLike", indexing::eye_like),
    op("Flatten", |t| t.with(|a| Ok(Reshape::Flatten(a.int("axis")?.unwrap_or(1))))),
    op("Floor", |t| t.plain(Activation::Floor)),
    op("GRU", recurrent::gru).note(FLOAT),
    op("Gather", |t| t.with(|a| Ok(Gather(a.int("axis")?.unwrap_or(0))))),
    op("GatherElements", |t| {
        t.with(|a| Ok(Pick(Addressing::Elements(a.int("axis")?.unwrap_or(0)))))
    }),
    op("GatherND", |t| {
        t.with(|a| Ok(Pick(Addressing::Tuples(a.size("batch_dims")?.unwrap_or(0)))))
    }),
    op("Gelu", |t| t.with(elementwise::gelu)),
    op("Gemm", layers::gemm),
    op("GlobalAveragePool", |t| t.plain(reductions::global(Statistic::Mean))),
    op("GlobalLpPool", reductions::global_lp_pool),
    op("GlobalMaxPool", |t| t.plain(reductions::global(Statistic::Max))),
    op("Greater", |t| t.plain(Binary::Greater)),
    op("GreaterOrEqual", |t| t.plain(Binary::GreaterOrEqual)),
    op("GridSample", |t| t.with(resampling::grid_sample)).note(FLOAT),
    op("GroupNormalization", layers::group_norm).note(FLOAT),
    op("HammingWindow", signal::hamming_window),
    op("HannWindow", |t| signal::window(t, &[0.5, -0.5])),
    op("HardSigmoid", |t| t.with(elementwise::hard_sigmoid)),
    op("HardSwish", |t| t.plain(Activation::HardSwish)),
    op("Hardmax", indexing::hardmax),
    op("Identity", |t| t.input(0)),
    op("If", has_graphs),
    op("InstanceNormalization", layers::instance_norm).note(FLOAT),
    op("IsInf", elementwise::is_infinite),
    op("IsNaN", elementwise::is_nan),
    op("LRN", |t| t.with(layers::local_response)),
    op("LSTM", recurrent::lstm).note(FLOAT),
    op("LayerNormalization", layers::layer_norm),
    op("LeakyRelu", |t| t.with(elementwise::leaky_relu)),
    op("Less", |t| t.plain(Binary::Less)),
    op("LessOrEqual", |t| t.plain(Binary::LessOrEqual)),
    op("LinearAttention", attention::linear_attention),
    op("Log", |t| t.plain(Activation::Log)),
    op("LogSoftmax", |t| reductions::softmax(t, true)),
    op("Loop", has_graphs),
    op("LpNormalization", layers::lp_norm),
    op("LpPool", layers::lp_pool).note(POOL),
    op("MatMul", |t| t.plain(MatMul { transposed: [false; 2] })),
    op("MatMulInteger", quantized::mat_mul_integer),
    op("Max", |t| elementwise::variadic(t, Binary::Max)),
    op("MaxPool", layers::max_pool).note(POOL),
    op("MaxUnpool", layers::max_unpool),
    op("Mean", elementwise::mean),
    op("MeanVarianceNormalization", layers::mean_variance_norm),
    op("MelWeightMatrix", signal::mel_weights),
    op("Min", |t| elementwise::variadic(t, Binary::Min)),
    op("Mish", |t| t.plain(Activation::Mish)),
    op("Mod", |t| t.with(|a| Ok(if a.flag("fmod")? { Binary::Rem } else { Binary::Mod }))),
    op("Mul", |t| t.plain(Binary::Mul)),
    op("Multinomial", random::multinomial),
    op("Neg", |t| t.plain(Activation::Neg)),
    op("NegativeLogLikelihoodLoss", |t| losses::negative_log_likelihood(t, t.input(0)?)),
    op("NonMaxSuppression", detection::non_max_suppression).note(FLOAT),
    op("NonZero", |t| t.plain(NonZero)),
    op("Not", |t| Ok(t.with_scalar(Binary::Xor, t.input(0)?, true))),
    op("OneHot", indexing::one_hot),
    op("Optional", collections::optional),
    op("OptionalGetElement", |t| t.plain(Collection::Content)),
    op("OptionalHasElement", collections::has_element),
    op("Or", |t| t.plain(Binary::Or)),
    op("PRelu", |t| t.plain(Binary::PRelu)),
    op("Pad", movement::pad),
    op("Pow", |t| t.plain(Binary::Pow)),
    op("QLinearConv", quantized::conv).note(POOL),
    op("QLinearMatMul", quantized::mat_mul),
    op("QuantizeLinear", quantized::quantize).note("Divides in float32"),
    op("RMSNormalization", layers::rms_norm),
    op("RNN", recurrent::rnn).note(FLOAT),
    op("RandomNormal", |t| random::of_shape(t, random::normal)),
    op("RandomNormalLike", |t| random::like(t, random::normal)),
    op("RandomUniform", |t| random::of_shape(t, random::uniform)),
    op("RandomUniformLike", |t| random::like(t, random::uniform)),
    op("Range", |t| t.ignoring("stash_type").plain(Range)),
    op("Reciprocal", |t| t.plain(Activation::Reciprocal)),
    op("ReduceL1", |t| reductions::sum_between(t, Some(Activation::Abs), None)),
    op("ReduceL2", |t| {
        reductions::sum_between(t, Some(Activation::Square), Some(Activation::Sqrt))
    }),
    op("ReduceLogSum", |t| reductions::sum_between(t, None, Some(Activation::Log))),
    op("ReduceLogSumExp", |t| reductions::reduce(t, Statistic::LogSumExp)),
    op("ReduceMax", |t| reductions::reduce(t, Statistic::Max)),
    op("ReduceMean", |t| reductions::reduce(t, Statistic::Mean)),
    op("ReduceMin", |t| reductions::reduce(t, Statistic::Min)),
    op("ReduceProd", |t| reductions::reduce(t, Statistic::Product)),
    op("ReduceSum", |t| reductions::reduce(t, Statistic::Sum)),
    op("ReduceSumSquare", |t| reductions::sum_between(t, Some(Activation::Square), None)),
    op("Relu", |t| t.plain(Activation::RELU)),
    op("Reshape", |t| t.with(|a| Ok(Reshape::To { zero_copies: !a.flag("allowzero")? }))),
    op("Resize", resampling::resize),
    op("ReverseSequence", indexing::reverse_sequence),
    op("RoiAlign", detection::roi_align).note(FLOAT),
    op("RotaryEmbedding", attention::rotary_embedding),
    op("Round", |t| t.plain(Activation::Round)),
    op("STFT", signal::stft),
    op("Scan", has_graphs).note("From opset 9"),
    op("Scatter", detection::scatter_elements),
    op("ScatterElements", detection::scatter_elements),
    op("ScatterND", |t| detection::scatter(t, Addressing::Tuples(0))),
    op("Selu", elementwise::selu),
    op("SequenceAt", collections::at),
    op("SequenceConstruct", |t| t.plain(Collection::Construct)),
    op("SequenceEmpty", collections::empty),
    op("SequenceErase", |t| t.plain(Collection::Erase)),
    op("SequenceInsert", collections::insert),
    op("SequenceLength", |t| t.plain(Collection::Length)),
    op("SequenceMap", has_graphs),
    op("Shape", |t| t.with(movement::shape)),
    op("Shrink", elementwise::shrink),
    op("Sigmoid", |t| t.plain(Activation::Sigmoid)),
    op("Sign", |t| t.plain(Activation::Sign)),
    op("SimplifiedLayerNormalization", layers::rms_norm),
    op("Sin", |t| t.plain(Activation::Sin)),
    op("Sinh", |t| t.plain(Activation::Sinh)),
    op("Size", movement::size),
    op("Slice", movement::slice),
    op("Softmax", |t| reductions::softmax(t, false)),
    op("SoftmaxCrossEntropyLoss", losses::cross_entropy),
    op("Softplus", |t| t.plain(Activation::Softplus)),
    op("Softsign", |t| t.plain(Activation::Softsign)),
    op("SpaceToDepth", |t| movement::blocks(t, false)),
    op("Split", movement::split),
    op("SplitToSequence", collections::split),
    op("Sqrt", |t| t.plain(Activation::Sqrt)),
    op("Squeeze", |t| t.with_axes(Reshape::Squeeze)),
    op("Sub", |t| t.plain(Binary::Sub)),
    op("Sum", |t| elementwise::variadic(t, Binary::Add)),
    op("Swish", |t| t.with(|a| Ok(Activation::Swish(a.float("alpha")?.unwrap_or(1.0))))),
    op("Tan", |t| t.plain(Activation::Tan)),
    op("Tanh", |t| t.plain(Activation::Tanh)),
    op("TensorScatter", indexing::tensor_scatter),
    op("ThresholdedRelu", |t| {
        t.with(|a| Ok(Activation::ThresholdedRelu(a.float("alpha")?.unwrap_or(1.0))))
    }),
    op("Tile", |t| t.plain(Shuffle::Tile)),
    op("TopK", detection::top_k),
    op("Transpose", |t| t.with(|a| Ok(Transpose(a.ints("perm")?)))),
    op("Trilu", indexing::triangle),
    op("Unique", indexing::unique),
    op("Unsqueeze", |t| t.with_axes(Reshape::Unsqueeze)),
    op("Upsample", resampling::upsample),
    op("Where", |t| t.plain(Where)),
    op("Xor", |t| t.plain(Binary::Xor)),
    classical("ZipMap", collections::zip_map).note("Only as an output"),
    contrib("Attention", attention::projecting_attention).note("No cache, and no rotation"),
    contrib("BiasGelu", |t| fused::biased(t, Activation::Gelu)),
    contrib("DequantizeLinear", quantized::dequantize),
    contrib("DynamicQuantizeLSTM", recurrent::quantized_lstm)
        .note("Each sequence's state is quantised on its own"),
    contrib("DynamicQuantizeMatMul", fused::dynamic_mat_mul),
    contrib("EmbedLayerNormalization", fused::embed_layer_norm),
    contrib("FastGelu", |t| fused::biased(t, Activation::GeluTanh)),
    contrib("FusedConv", fused::conv).note(LAYER),
    contrib("FusedGemm", fused::gemm),
    contrib("FusedMatMul", fused::mat_mul),
    contrib("Gelu", |t| t.plain(Activation::Gelu)),
    contrib("MatMulIntegerToFloat", fused::integer_mat_mul),
    contrib("MatMulNBits", fused::packed_mat_mul).note("Constant weights, which become float32"),
    contrib("QGemm", quantized::gemm),
    contrib("QLinearAdd", |t| quantized::binary(t, Binary::Add)),
    contrib("QLinearAveragePool", |t| quantized::pool(t, layers::average_pool))
        .note("Not channels-last"),
    contrib("QLinearConcat", quantized::concat),
    contrib("QLinearGlobalAveragePool", |t| {
        quantized::pool(t, |t| t.plain(reductions::global(Statistic::Mean)))
    })
    .note("Not channels-last"),
    contrib("QLinearLeakyRelu", |t| quantized::unary(t, |t| t.with(elementwise::leaky_relu))),
    contrib("QLinearMul", |t| quantized::binary(t, Binary::Mul)),
    contrib("QLinearSigmoid", |t| quantized::unary(t, |t| t.plain(Activation::Sigmoid))),
    contrib("QLinearSoftmax", quantized::softmax),
    contrib("QLinearWhere", quantized::choose),
    contrib("QuantizeLinear", quantized::quantize),
    contrib("QuickGelu", |t| t.with(|a| Ok(Activation::Swish(a.float("alpha")?.unwrap_or(1.702))))),
    contrib("SkipLayerNormalization", fused::skip_layer_norm),
    quantiser("BipolarQuant", qonnx::bipolar),
    quantiser("IntQuant", qonnx::quant).note(WIDTH),
    quantiser("Quant", qonnx::quant).note(WIDTH),
    quantiser("Trunc", qonnx::truncate).note(WIDTH),
];
