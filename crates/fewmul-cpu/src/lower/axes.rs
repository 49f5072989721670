//! Lowers the nodes that work along whole axes.

use fewmul_ir::{NodeId, Op, ops::Recurrent};

use super::{CHECKED, Lowering};
use crate::{
    kernels::{
        lanes::{LaneOp, Lanes},
        recurrent::Steps,
    },
    view::{Layout, View},
};

impl Lowering<'_> {
    pub(super) fn lanes(&mut self, id: NodeId) -> View {
        let (graph, node) = (self.graph, &self.graph[id]);
        let mut x = self.value(node.inputs[0]);
        let (op, covered): (_, Vec<usize>) = match &node.op {
            Op::Reduce(reduce) => {
                let reduced =
                    graph.with_operands(node, |inputs| reduce.reduced(inputs)).expect(CHECKED);
                (
                    LaneOp::Reduce(reduce.statistic),
                    (0..reduced.len()).filter(|&axis| reduced[axis]).collect(),
                )
            }
            Op::Softmax(softmax) => (
                LaneOp::Softmax { log: softmax.log },
                softmax.axes(x.shape.len()).expect(CHECKED).collect(),
            ),
            Op::Standardize(standardize) => {
                let (grouped, axes) = standardize.grouped(&x.shape).expect(CHECKED);
                x = self.builder.reshape(&x, &grouped);
                (LaneOp::Standardize { epsilon: standardize.epsilon }, axes.collect())
            }
            op => unreachable!("{} has no lanes", op.name()),
        };

        // The covered axes become one, at the end. Their own order does not matter, so it is the memory's.
        let (covered, kept): (Vec<_>, Vec<_>) =
            x.order().into_iter().partition(|axis| covered.contains(axis));
        let order = [&kept[..], &covered].concat();
        let as_lanes = |view: &View| {
            let sizes = |axes: &[usize]| Vec::from_iter(axes.iter().map(|&axis| view.shape[axis]));
            view.permute(&order)
                .reshape(&[sizes(&kept), vec![sizes(&covered).iter().product()]].concat())
        };
        let is_dense_enough = |view: &View| {
            as_lanes(view).is_some()
                && as_lanes(&View::in_order(view.buffer, &view.shape, &view.order())).is_some()
        };
        if !is_dense_enough(&x) {
            x = self.builder.compact_in_order(&x, &order);
        }
        let mut shape = x.shape.clone();
        if let LaneOp::Reduce(_) = op {
            covered.iter().for_each(|&axis| shape[axis] = 1);
        }
        let result = self.builder.allocate_in_order(&shape, &x.order());
        let [input, output] =
            [&x, &result].map(|view| as_lanes(view).expect("it has the order that was tried"));
        self.builder.emit(Box::new(Lanes::new(op, input, output)));
        self.builder.reshape(&result, graph.shape(id))
    }

    pub(super) fn recurrent(&mut self, id: NodeId) -> View {
        let (graph, node) = (self.graph, &self.graph[id]);
        let Op::Recurrent(op) = &node.op else { unreachable!("not a recurrent node") };
        let operands = Recurrent::FLOAT_OPERANDS.map(|i| {
            let given = node.inputs.get(i).filter(|&&input| graph.ty(input).elements() > 0);
            given.map(|&input| self.value_in(input, Layout::Plain))
        });
        let result = self.result_view(id, Layout::Plain);
        self.builder.emit(Box::new(Steps::new(op.clone(), operands, result.clone())));
        result
    }
}
