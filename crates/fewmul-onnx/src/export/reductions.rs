//! Operators that work along whole axes.

use fewmul_ir::{
    DType, Tensor,
    ops::{Operator, Reduce, ReduceAxes, Softmax, Standardize, Statistic, TopK},
};

use super::{
    attribute::{float, int},
    writer::{Value, Writer},
};

pub fn reduce(w: &mut Writer, reduce: &Reduce, operands: &[&Value]) -> Value {
    let (x, listed) = (operands[0], operands.get(1).filter(|axes| !axes.is_left_out()));
    let axes = match (listed, reduce.default_axes, reduce.statistic) {
        (Some(&axes), ..) => Some(axes.clone()),
        (None, ReduceAxes::None | ReduceAxes::From(0), _) => None,
        (None, ReduceAxes::From(2), Statistic::Mean) if reduce.keep_axes => {
            return w.op("GlobalAveragePool", &[x], []);
        }
        (None, ReduceAxes::From(2), Statistic::Max) if reduce.keep_axes => {
            return w.op("GlobalMaxPool", &[x], []);
        }
        (None, ReduceAxes::From(first), _) => Some(axes_from(w, x, first)),
        (None, ReduceAxes::AllButChannels, _) => {
            let parts = [w.integers(&[0]), axes_from(w, x, 2)];
            Some(w.op("Concat", &parts.each_ref(), [int("axis", 0)]))
        }
    };
    let keeps = int("keepdims", reduce.keep_axes);
    let may_do_nothing = int("noop_with_empty_axes", reduce.default_axes != ReduceAxes::From(0));
    w.op(reduce.name(), &Vec::from_iter([x].into_iter().chain(&axes)), [keeps, may_do_nothing])
}

/// Lists the axis `first` of `x`, and all that follow.
fn axes_from(w: &mut Writer, x: &Value, first: i64) -> Value {
    let [start, zero, step] = [first, 0, 1].map(|value| w.constant("", Tensor::scalar(value)));
    if first < 0 {
        return w.op("Range", &[&start, &zero, &step], []);
    }
    let shape = w.op("Shape", &[x], []);
    let rank = w.op("Size", &[&shape], []);
    w.op("Range", &[&start, &rank, &step], [])
}

pub fn softmax(w: &mut Writer, softmax: &Softmax, x: &Value) -> Value {
    if !softmax.through_last || softmax.axis == -1 {
        return w.op(softmax.name(), &[x], [int("axis", softmax.axis)]);
    }
    let rows = w.op("Flatten", &[x], [int("axis", softmax.axis)]);
    let y = w.op(softmax.name(), &[&rows], [int("axis", 1)]);
    w.reshape_like(&y, x)
}

/// Each group becomes a channel of an instance normalisation that neither scales nor shifts.
pub fn standardize(w: &mut Writer, standardize: &Standardize, x: &Value) -> Value {
    let groups = standardize.groups as i64;
    let rows = w.op("Flatten", &[x], [int("axis", standardize.axis)]);
    let (channels, count) = (w.reshape(&rows, &[0, groups, -1]), w.integers(&[groups]));
    let [scale, bias] = [1.0, 0.0].map(|value| {
        let value = w.number(value, x);
        w.op("Expand", &[&value, &count], [])
    });
    let epsilon = float("epsilon", standardize.epsilon);
    let y = w.op("InstanceNormalization", &[&channels, &scale, &bias], [epsilon]);
    w.reshape_like(&y, x)
}

pub fn top_k(w: &mut Writer, top: &TopK, x: &Value, count: &Value) -> Value {
    // Before opset 10 the count was an attribute, and so a scalar.
    let count =
        if count.shape == Some(Vec::new()) { w.reshape(count, &[1]) } else { count.clone() };
    let attributes = [int("axis", top.axis), int("largest", top.largest)];
    w.op_with_outputs("TopK", &[x, &count], attributes, 2).remove(1).of_type(DType::I64)
}
