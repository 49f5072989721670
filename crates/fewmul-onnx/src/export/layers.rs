//! Convolution, pooling and matrix products.

use fewmul_ir::{
    DType,
    ops::{ConvTranspose, MaxPoolIndices, Padding, Pool, Statistic, Window},
};

use super::{
    attribute::{int, size, sizes, text},
    writer::{Value, Writer},
};
use crate::proto::Attribute;

pub fn window(window: &Window, kernel: &[usize]) -> Vec<Attribute> {
    let padding = match &window.padding {
        Padding::Explicit(pads) => {
            let ends = [0, 1].into_iter().flat_map(|end| pads.iter().map(move |pads| pads[end]));
            sizes("pads", &Vec::from_iter(ends))
        }
        Padding::SameUpper => Some(text("auto_pad", "SAME_UPPER")),
        Padding::SameLower => Some(text("auto_pad", "SAME_LOWER")),
    };
    let lists =
        [("kernel_shape", kernel), ("strides", &window.strides), ("dilations", &window.dilations)];
    lists.into_iter().filter_map(|(name, list)| sizes(name, list)).chain(padding).collect()
}

pub fn conv(own: &Window, groups: usize, weights: &Value) -> Vec<Attribute> {
    let kernel = weights.shape.as_ref().and_then(|shape| shape.get(2..)).unwrap_or_default();
    [window(own, kernel), vec![size("group", groups)]].concat()
}

pub fn conv_transpose(layer: &ConvTranspose, weights: &Value) -> Vec<Attribute> {
    let mut attributes = conv(&layer.window, layer.groups, weights);
    attributes.extend(sizes("output_padding", &layer.output_padding));
    attributes.extend(sizes("output_shape", &layer.output_sizes));
    attributes
}

/// Swaps the last two axes of `x`, unless it is a vector.
pub fn transposed(w: &mut Writer, x: &Value) -> Value {
    if let Some(shape) = &x.shape {
        let Some(first) = shape.len().checked_sub(2) else { return x.clone() };
        let order: Vec<_> = (0..first).chain([first + 1, first]).collect();
        return w.op("Transpose", &[x], sizes("perm", &order));
    }
    // Transpose has to know the number of axes, so all the leading ones become one.
    let rows = w.op("Flatten", &[x], [int("axis", -2)]);
    let count = w.op("Shape", &[&rows], [int("end", 1)]);
    let leading = w.op("Shape", &[x], [int("end", -2)]);
    let reshape = |w: &mut Writer, y: &Value, leading: &Value| {
        let matrix = w.op("Shape", &[y], [int("start", -2)]);
        let sizes = w.op("Concat", &[leading, &matrix], [int("axis", 0)]);
        w.op("Reshape", &[y, &sizes], [int("allowzero", 1)])
    };
    let stack = reshape(w, x, &count);
    let swapped = w.op("Transpose", &[&stack], sizes("perm", &[0, 2, 1]));
    reshape(w, &swapped, &leading)
}

/// Whether rounding up can give a last window that starts beyond the feature map. Older opsets count it.
pub fn may_drop_a_window(pool: &Pool) -> bool {
    let Padding::Explicit(pads) = &pool.window.padding else { return false };
    let overhangs = |(axis, &kernel): (usize, &usize)| {
        let stride = pool.window.strides.get(axis).copied().unwrap_or(1);
        pads.get(axis).map_or(0, |pads| pads[1]).saturating_add(stride) > kernel
    };
    pool.ceil && pool.kernel.iter().enumerate().any(overhangs)
}

fn pool_window(pool: &Pool, more: Option<Attribute>) -> impl Iterator<Item = Attribute> {
    window(&pool.window, &pool.kernel).into_iter().chain([int("ceil_mode", pool.ceil)]).chain(more)
}

pub fn pool(w: &mut Writer, pool: &Pool, x: &Value) -> Value {
    match pool.statistic {
        Statistic::Max => w.op("MaxPool", &[x], pool_window(pool, None)),
        Statistic::Mean => {
            let counting = int("count_include_pad", pool.count_padding);
            w.op("AveragePool", &[x], pool_window(pool, Some(counting)))
        }
        // ONNX sums only magnitudes, so the two signs are summed apart.
        _ => {
            let [above, below] = ["Max", "Min"].map(|side| {
                let part = w.with_number(side, x, 0.0);
                w.op("LpPool", &[&part], pool_window(pool, Some(int("p", 1))))
            });
            w.op("Sub", &[&above, &below], [])
        }
    }
}

pub fn max_pool_indices(w: &mut Writer, indices: &MaxPoolIndices, x: &Value) -> Value {
    let attributes = pool_window(&indices.pool, Some(int("storage_order", indices.column_major)));
    w.op_with_outputs("MaxPool", &[x], attributes, 2).remove(1).of_type(DType::I64)
}
