//! The accelerator's integer operators, which requantise in fixed point.

mod weights;

use std::sync::Arc;

use fewmul_ir::{
    Budget, DType, GraphError, NodeId, Op, Type, TypedGraph,
    ops::{
        Arithmetic, Binary, Coordinates, Integer, IntegerAvgPool, IntegerProduct, Interpolation,
        OutputStage, Statistic, Table,
    },
};

use super::{
    MOST_POOL_TAPS, Reasons, Recognised,
    lifter::{Dialect, Lifter, Translation, translated},
    params::QuantParams,
    table,
};
use crate::inference::infer_changed;

/// Replaces every quantised operator that has an [`Integer`] form, except the nodes in `reasons`.
pub fn recognise(
    graph: &TypedGraph,
    reasons: Reasons,
    budget: Budget,
) -> Result<Recognised, GraphError> {
    let dialect =
        Dialect { translate, keeps_values, table: entries, dtypes: &[DType::I8, DType::U8] };
    let mut lifter = Lifter::new(graph, dialect, reasons);
    graph.nodes().for_each(|(id, _)| lifter.visit(id));
    let (new, reasons, origins) = lifter.finish();
    let new = table::merge_into_operands(&new, with_activation);
    Ok(Recognised { graph: infer_changed(graph, &new, budget)?, reasons, origins })
}

fn keeps_values(op: &Op) -> bool {
    match op {
        Op::Pool(pool) => pool.statistic == Statistic::Max,
        // A crop may fill in a constant.
        Op::Resize(resize) => {
            matches!(resize.interpolation, Interpolation::Nearest(_))
                && resize.coordinates != Coordinates::CropAndResize
        }
        op => matches!(op, Op::Reshape(_) | Op::Slice(_) | Op::Split(_)),
    }
}

/// The operator that only looks its operand up in `table`.
fn lookup(table: Table, ty: Type) -> Op {
    let [low, high] = ty.dtype.range().map(|end| end as i32);
    let output_stage = OutputStage { zero: low, low, high };
    Integer { arithmetic: Arithmetic::Identity, output_stage, table: Some(table), ty }.into()
}

fn entries(op: &Op) -> Option<&Table> {
    let Op::Integer(Integer { arithmetic: Arithmetic::Identity, table, .. }) = op else {
        return None;
    };
    table.as_ref()
}

/// A layer or a table, with the table that follows it. Only CONV has tables, so a sum or a mean takes none.
fn with_activation(first: &Op, second: &Op) -> Option<Op> {
    let (Op::Integer(first), Op::Integer(Integer { ty, .. }), Some(last)) =
        (first, second, entries(second))
    else {
        return None;
    };
    let table =
        first.table.as_ref().map_or_else(|| Arc::clone(last), |own| table::composed(own, last));
    let output_stage =
        first.output_stage.shifted((ty.dtype.range()[0] - first.ty.dtype.range()[0]) as i32);
    let (arithmetic, ty) = (first.arithmetic.clone(), ty.clone());
    matches!(arithmetic, Arithmetic::Filter(_) | Arithmetic::Identity)
        .then(|| Integer { arithmetic, output_stage, table: Some(table), ty }.into())
}

/// The two operands of `id`. The second may be a gate, which has one value for each channel of each image.
fn operand_pair(graph: &TypedGraph, id: NodeId) -> Result<[NodeId; 2], String> {
    let (shape, inputs) = (graph.shape(id), &graph[id].inputs);
    let is_gate = |own: &[usize]| {
        own.len() == shape.len()
            && own
                .iter()
                .zip(shape)
                .enumerate()
                .all(|(axis, (&own, &size))| own == if axis < 2 { size } else { 1 })
    };
    let fits = |&[a, b]: &[NodeId; 2]| {
        graph.shape(a) == shape && (graph.shape(b) == shape || is_gate(graph.shape(b)))
    };
    let orders = [[inputs[0], inputs[1]], [inputs[1], inputs[0]]];
    let reason = "its operands have different shapes, and neither has one value for each channel";
    orders.into_iter().find(fits).ok_or_else(|| reason.to_owned())
}

/// The integer operator that gives the float `id`, quantised by `params`.
fn translate(lifter: &mut Lifter, id: NodeId, params: QuantParams, depth: usize) -> Translation {
    let (old, node) = (lifter.old, &lifter.old[id]);
    let ty = Type { dtype: params.dtype, shape: old.shape(id).to_vec() };
    // A change of scale is left to ELTWISE, which works beside the array.
    if !matches!(node.op, Op::Dequantize(_))
        && let Some(table) = table::of(lifter, id, params, |table| lookup(table, ty.clone()))
    {
        return Ok(table);
    }
    let output_stage = params.output_stage;
    let integer = |arithmetic| Op::from(Integer { arithmetic, output_stage, table: None, ty });
    match &node.op {
        Op::Pool(pool) if pool.statistic == Statistic::Max => {
            lifter.full_windows(id)?;
            lifter.commute(id, params, depth)
        }
        op if keeps_values(op) || matches!(op, Op::Concat(_)) => lifter.commute(id, params, depth),
        Op::Pool(_) | Op::Reduce(_) => {
            let (axes, count_padding) = lifter.averaged_windows(id, MOST_POOL_TAPS)?;
            let (x, own) = lifter.source(node.inputs[0], depth)?;
            let zero = own.output_stage.zero;
            let ratio = f64::from(own.scale) / f64::from(params.scale);
            let mean = IntegerAvgPool { axes, count_padding, zero, ratio };
            translated(integer(Arithmetic::Mean(mean)), vec![x])
        }
        Op::Dequantize(_) => {
            let own = QuantParams::of(old, id).ok_or("it has no single scale, or not 8 bits")?;
            let x = lifter.new.new_id(node.inputs[0]);
            translated(integer(Arithmetic::Sum(vec![own.addend(params)?])), vec![x])
        }
        Op::Binary(op @ (Binary::Add | Binary::Mul)) if lifter.biased_product(id).is_none() => {
            let [a, b] = operand_pair(old, id)?;
            let ((a, of_a), (b, of_b)) = (lifter.source(a, depth)?, lifter.source(b, depth)?);
            let arithmetic = if *op == Binary::Add {
                Arithmetic::Sum(vec![of_a.addend(params)?, of_b.addend(params)?])
            } else {
                let ratio = f64::from(of_a.scale) * f64::from(of_b.scale) / f64::from(params.scale);
                let product = IntegerProduct::of([of_a.zero(), of_b.zero()], ratio);
                Arithmetic::Product(
                    product.ok_or("its result has finer steps than its operands' product")?,
                )
            };
            translated(integer(arithmetic), vec![a, b])
        }
        Op::Conv(_) | Op::ConvTranspose(_) | Op::MatMul(_) | Op::Binary(Binary::Add) => {
            let (layer, bias) = lifter.layer_and_bias(id);
            let (x, own) = lifter.source(old[layer].inputs[0], depth)?;
            let layer = weights::integer_conv(old, layer, bias, own, params.scale)?;
            translated(integer(Arithmetic::Filter(Arc::new(layer))), vec![x])
        }
        Op::Activation(_) => Err("its operand is not quantised".to_owned()),
        op => Err(format!("there is no integer form of {}", op.name())),
    }
}
