//! Has a layer's weights packed on the device: once if they are constant, and else on every run.

use fewmul_compiler::{
    geometry::Geometry,
    lowering::{Emit, PostOp, Storage},
    view::BufferId,
};
use fewmul_ir::{NodeId, Tensor, ops::Binary};

use super::builder::Lowering;
use crate::{
    Format,
    algorithm::{ConvAxis, GemmSize, WeightLayout, with_whole_vectors},
    context::Binding,
    source::{Scaled, body},
};

/// The weights that a thread packs.
const RUN: usize = 8;

/// The power of two that brings constant weights to the top of fp16's range, where the small
/// ones keep their digits.
fn scale(ctx: &Lowering, head: NodeId, layout: WeightLayout) -> f32 {
    let is_fp16 = ctx.builder.format == Format::Fp16 && layout != WeightLayout::Depthwise;
    let weights = ctx.graph.constant(ctx.graph[head].inputs[1]);
    let Some(weights) = weights.filter(|_| is_fp16) else { return 1.0 };
    let growth =
        layout.tile().map_or(1.0, |tile| Scaled::new(tile, Format::Fp16).growth_of_weights());
    let scan = || {
        let values = weights.values::<f32>().unwrap_or_default().iter();
        values.filter(|value| value.is_finite()).fold(0.0, |most, value| value.abs().max(most))
    };
    let largest = f64::from(ctx.builder.gpu.largest.get(weights, (), scan)) * growth;
    (15.0 - largest.log2().ceil()).clamp(-120.0, 120.0).exp2() as f32
}

/// The post-op that takes the scale out of accumulators of this shape again. It is an operand rather than a
/// constant of the kernel, so that layers of one shape share their code.
pub fn unscaling(
    ctx: &mut Lowering,
    head: NodeId,
    layout: WeightLayout,
    shape: &[usize],
) -> Option<PostOp> {
    let factor = Some(scale(ctx, head, layout).recip()).filter(|&factor| factor != 1.0)?;
    let operand = ctx.builder.constant(Tensor::scalar(factor)).broadcast(shape);
    Some(PostOp::binary(Binary::Mul, operand))
}

/// The taps that `axes` take of a layer's weights, packed in `layout`.
pub fn packed(
    ctx: &mut Lowering,
    head: NodeId,
    layer: &Geometry,
    axes: &[ConvAxis; 3],
    layout: WeightLayout,
) -> BufferId {
    let view = ctx.filters(head, layer);
    let shape = [&view.shape[..3], &layer.axes.map(|axis| axis.kernel)].concat();
    let view = ctx.builder.reshape(&view, &shape);
    let view = (0..3).fold(view, |view, i| view.slice(3 + i, axes[i].taps));

    let format = if layout == WeightLayout::Depthwise { Format::Fp32 } else { ctx.builder.format };
    let winograd = layout.tile().map(|tile| GemmSize::winograd(layer, tile));
    let padded =
        if layout == WeightLayout::Direct { with_whole_vectors(layer, format) } else { *layer };
    let gemm = winograd.unwrap_or_else(|| GemmSize::of_phase(&padded, axes));
    let ([rows, k], elements) = (layout.padded(&gemm, format), layout.elements(&gemm, format));
    // `Sizes` in `pack.cu`.
    let sizes = view
        .shape
        .iter()
        .chain([&rows, &k, &padded.channels, &view.offset])
        .map(|&size| size as i64);
    let strides = view.strides.iter().map(|&stride| stride as i64);
    let table =
        Vec::from_iter(sizes.chain(strides).chain([scale(ctx, head, layout).to_bits().into()]));

    let (builder, dtype) = (&mut ctx.builder, format.dtype());
    let (packed, is_constant) = match &builder.code.buffer(&view).storage {
        Storage::Constant(tensor) => {
            let key = (tensor.address(), (layout, format, table.clone()));
            if let Some(&known) = builder.packed.get(&key) {
                return known;
            }
            let storage = Storage::External(Binding::Packed(tensor.clone(), key.1.clone()));
            let packed = builder.code.add_buffer(storage, dtype, elements);
            builder.packed.insert(key, packed);
            (packed, true)
        }
        _ => (builder.code.add_buffer(Storage::Arena, dtype, elements), false),
    };
    let words = table.iter().flat_map(|&field| [field as u32, (field >> 32) as u32]);
    let sizes = ctx.builder.constant(Tensor::vector(words.collect())).buffer;
    let variant: usize = match layout {
        WeightLayout::Direct => 0,
        WeightLayout::Winograd(_) => 1,
        WeightLayout::Quads => 2,
        WeightLayout::Depthwise => 3,
    };
    let kernel = (ctx.builder.writer().matrix(format))
        .filter_transform(layout.tile().unwrap_or(2), format)
        .number("FORM_NUMBER", variant)
        .number("RUN", RUN)
        .element("Source", ctx.builder.dtype(&view))
        .flat("sizes", sizes, false)
        .flat("source", view.buffer, false)
        .flat("packed", packed, true)
        .streaming(body!("pack"), layer.groups * rows * k.div_ceil(RUN));
    match is_constant {
        true => ctx.builder.packers.push(kernel),
        false => ctx.builder.emit(kernel),
    }
    packed
}
