//! The accelerator's integer operators, which requantise in fixed point.

mod weights;

use std::sync::Arc;

use fewmul_ir::{
    Budget, GraphError, NodeId, Op, Type, TypedGraph,
    ops::{Arithmetic, Binary, Integer, IntegerAvgPool, Pool, Statistic},
};

use super::{
    MOST_POOL_TAPS, Reasons, Recognised,
    lifter::{Dialect, Lifter, Translation, translated},
    params::QuantParams,
};
use crate::inference::infer_changed;

/// Replaces every quantised operator that has an [`Integer`] form, except the nodes in `reasons`.
pub fn recognise(
    graph: &TypedGraph,
    reasons: Reasons,
    budget: Budget,
) -> Result<Recognised, GraphError> {
    let keeps_values =
        |op: &Op| matches!(op, Op::Reshape(_) | Op::Pool(Pool { statistic: Statistic::Max, .. }));
    let mut lifter = Lifter::new(graph, Dialect { translate, keeps_values }, reasons);
    graph.nodes().for_each(|(id, _)| lifter.visit(id));
    let (new, reasons, origins) = lifter.finish();
    Ok(Recognised { graph: infer_changed(graph, &new, budget)?, reasons, origins })
}

/// The integer operator that gives the float `id`, quantised by `params`.
fn translate(lifter: &mut Lifter, id: NodeId, params: QuantParams, depth: usize) -> Translation {
    let (old, node) = (lifter.old, &lifter.old[id]);
    let ty = Type { dtype: params.dtype, shape: old.shape(id).to_vec() };
    let integer =
        |arithmetic| Op::from(Integer { arithmetic, output_stage: params.output_stage, ty });
    match &node.op {
        Op::Concat(_) | Op::Reshape(_) => lifter.commute(id, params, depth),
        Op::Pool(pool) if pool.statistic == Statistic::Max => {
            lifter.full_windows(id)?;
            lifter.commute(id, params, depth)
        }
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
        Op::Binary(Binary::Add) if lifter.biased_product(id).is_none() => {
            if node.inputs.iter().any(|&input| old.shape(input) != old.shape(id)) {
                return Err("its operands have different shapes".to_owned());
            }
            let (a, of_a) = lifter.source(node.inputs[0], depth)?;
            let (b, of_b) = lifter.source(node.inputs[1], depth)?;
            let addends = vec![of_a.addend(params)?, of_b.addend(params)?];
            translated(integer(Arithmetic::Sum(addends)), vec![a, b])
        }
        Op::Conv(_) | Op::ConvTranspose(_) | Op::MatMul(_) | Op::Binary(Binary::Add) => {
            let (layer, bias) = lifter.layer_and_bias(id);
            let (x, own) = lifter.source(old[layer].inputs[0], depth)?;
            let layer = weights::integer_conv(old, layer, bias, own, params.scale)?;
            translated(integer(Arithmetic::Filter(Arc::new(layer))), vec![x])
        }
        op => Err(format!("there is no integer form of {}", op.name())),
    }
}
