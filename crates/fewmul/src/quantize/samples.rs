//! Cuts calibration arrays into samples, so that the tensors of one run stay small.

use fewmul_ir::{
    Budget, Dim, Graph, Model, Op, Port, TensorView, Type, TypedGraph, ops::Operand, with_element,
};

use crate::{Error, ports};

/// One input's array.
struct Array<'a> {
    whole: TensorView<'a>,
    /// The shape of each sample's share. If it is the array's own, every sample gets all of it.
    share: Vec<usize>,
}

/// The samples in one array for each input.
pub struct Samples<'a> {
    arrays: Vec<Array<'a>>,
    pub count: usize,
}

impl<'a> Samples<'a> {
    pub fn new(model: &Model, inputs: &[(&str, TensorView<'a>)]) -> Result<Self, Error> {
        // It may be one of the weights that a run can replace.
        let is_input = |name: &str| model.inputs.iter().any(|port| port.name == name);
        if let Some((name, _)) = inputs.iter().find(|(name, _)| !is_input(name)) {
            return Err(ports::input_error(name, "is not one that calibration feeds"));
        }
        let wholes = ports::all_given(&model.inputs, inputs)?;
        let cuts: Vec<_> =
            model.inputs.iter().zip(&wholes).map(|(p, x)| forced_cut(p, x.shape())).collect();
        let forced = cuts.iter().flatten().map(|(count, _)| *count).next();
        let free = |(port, whole): (&Port, &TensorView)| {
            let is_free =
                port.shape.as_ref().is_none_or(|dims| matches!(dims[..], [Dim::Free(_), ..]));
            whole.shape().first().copied().filter(|_| is_free)
        };
        let free: Vec<_> = model.inputs.iter().zip(&wholes).map(free).collect();
        let count = forced.or(free.iter().flatten().next().copied()).unwrap_or(1);

        let array = |((&whole, cut), free): ((&TensorView<'a>, Option<Cut>), Option<usize>)| {
            let share = match cut {
                Some((own, share)) if own == count => share,
                None if free == Some(count) => [&[1], &whole.shape()[1..]].concat(),
                _ => whole.shape().to_vec(),
            };
            Array { whole, share }
        };
        let mut samples =
            Self { arrays: wholes.iter().zip(cuts).zip(free).map(array).collect(), count };
        if forced.is_none() && count > 1 && !samples.are_a_batch(&model.graph) {
            samples.arrays.iter_mut().for_each(|array| array.share = array.whole.shape().to_vec());
            samples.count = 1;
        }
        for (port, Array { whole, share }) in model.inputs.iter().zip(&samples.arrays) {
            if whole.dtype() != port.dtype || !port.accepts(share) {
                let problem =
                    format!("must be {port} for each sample, but is {}", Type::from(*whole));
                return Err(ports::input_error(&port.name, problem));
            }
        }
        Ok(samples)
    }

    pub fn get<'b>(&'b self, at: usize) -> Result<Vec<TensorView<'b>>, Error> {
        let view = |Array { whole, share }: &'b Array<'a>| {
            let length: usize = share.iter().product();
            let start = if share == whole.shape() { 0 } else { at * length };
            Ok(with_element!(whole.dtype(), T => {
                TensorView::new(share, &whole.values::<T>()?[start..][..length])?
            }))
        };
        self.arrays.iter().map(view).collect()
    }

    /// A free first axis may also be a picture's height or a sequence's length. It is a batch if it
    /// arrives as the batch of the first layer, and no later node insists on its size.
    fn are_a_batch(&self, graph: &Graph) -> bool {
        let first_layer = graph.nodes().find(|(_, node)| node.op.is_layer());
        let Some((layer, _)) = first_layer else { return false };
        let mut start = Graph::default();
        graph.nodes().for_each(|(_, node)| _ = start.push(node.clone()));
        start.add_output("", layer);
        let start = start.prune();

        let whole: Vec<_> = self.arrays.iter().map(|array| Type::from(array.whole)).collect();
        let share = |array: &Array| Type { dtype: array.whole.dtype(), shape: array.share.clone() };
        let one: Vec<_> = self.arrays.iter().map(share).collect();
        let batch = |types: &[Type]| {
            let typed = infer(&start, types)?;
            let shape = typed.shape(typed.outputs()[0].node);
            // A product of more axes belongs to a recurrent layer, which has its steps first.
            (shape.len() == 2 || !matches!(graph[layer].op, Op::MatMul(_))).then(|| shape[0])
        };
        // Neither can be inferred if a size depends on the data.
        batch(&one).is_some_and(|one| batch(&whole) == Some(one * self.count))
            && (infer(graph, &one).is_some() || infer(graph, &whole).is_none())
    }
}

fn infer(graph: &Graph, inputs: &[Type]) -> Option<TypedGraph> {
    let operands: Vec<_> = inputs.iter().map(|ty| Operand { ty, value: None }).collect();
    TypedGraph::infer(graph, &operands, Budget::UNLIMITED).ok()
}

/// The number of samples in an array, and the shape of each.
type Cut = (usize, Vec<usize>);

/// How to cut an array that has an axis more than `port`, or several times its fixed first size.
fn forced_cut(port: &Port, shape: &[usize]) -> Option<Cut> {
    let (dims, (&first, rest)) = (port.shape.as_ref()?, shape.split_first()?);
    match dims[..] {
        _ if dims.len() == rest.len() => Some((first, rest.to_vec())),
        [Dim::Fixed(batch @ 1..), ..] if first != batch && first.is_multiple_of(batch) => {
            Some((first / batch, [&[batch], rest].concat()))
        }
        _ => None,
    }
}
