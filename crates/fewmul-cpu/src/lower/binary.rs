//! Lowers the steps that read or write bits. Any other step that needs such a tensor has it unpacked.

use fewmul_compiler::{
    Failure,
    binary::{
        ChannelFunction, Function, Signs, as_map, on_flattened, on_products, pad_value, parity,
    },
};
use fewmul_ir::{
    NodeId, Op,
    ops::{Rise, Threshold},
};

use super::{CHECKED, Lowering};
use crate::{
    binary::{BitChoice, BitMatch, Follower},
    cost,
    geometry::Geometry,
    kernels::{
        binary::{BitLayer, BitPool, Bits, Comparisons, Finish, PackBits, Stage, UnpackBits, WORD},
        planar::{Planar, PlanarPlan, Target},
    },
    program::Stored,
    view::{Layout, Pixels, View},
    weights::Form,
};

impl Lowering<'_> {
    pub(super) fn bit_step(&mut self, id: NodeId, choice: &BitChoice) -> Result<Stored, Failure> {
        let (graph, operand) = (self.graph, self.graph[id].inputs[0]);
        Ok(Stored::Bits(match (choice, &graph[id].op) {
            (BitChoice::Layer(found), _) => return self.bit_layer(found),
            (BitChoice::Picture(found), _) => self.picture(id, found.0, &found.1)?,
            (BitChoice::Windows(geometry), _) => {
                let input = self.bits(operand, graph.shape(operand));
                self.bit_pool(
                    **geometry,
                    input,
                    graph.shape(id),
                    pad_value(graph, id).is_some_and(|fill| fill > 0.0),
                    |_| false,
                )
            }
            (BitChoice::Threshold, Op::Threshold(threshold)) => {
                let shape = as_map(graph.shape(id), threshold.axis);
                let only_flips = threshold
                    .rises
                    .iter()
                    .all(|&rise| Rise { is_flipped: false, ..rise } == Rise::SIGN);
                match self
                    .bits
                    .get(&operand)
                    .filter(|bits| only_flips && bits.shape == shape)
                    .cloned()
                {
                    Some(input) => {
                        let pixels = [input.pixels(), input.channels()];
                        let geometry = Geometry::new(&pixels, &pixels, 1, &[]);
                        let input = Bits { magnitude: threshold.magnitude, ..input };
                        self.bit_pool(geometry, input, &shape, false, |channel| {
                            threshold.rises[channel].is_flipped
                        })
                    }
                    None => self.pack_bits(
                        operand,
                        &shape,
                        Comparisons::new(&threshold.rises, true),
                        threshold.magnitude,
                    ),
                }
            }
            _ => unreachable!("only a threshold has that choice"),
        }))
    }

    /// The floats of a tensor that exists as bits.
    pub(super) fn unpack_bits(&mut self, id: NodeId, bits: Bits) -> View {
        let floats = self.builder.allocate(&bits.shape, Layout::ChannelsLast);
        self.builder.emit(Box::new(UnpackBits::new(bits, Pixels::new(floats.clone()))));
        self.builder.reshape(&floats, self.graph.shape(id))
    }

    fn allocate_bits(&mut self, shape: &[usize], planes: usize, magnitude: f32) -> Bits {
        let words = shape.iter().product::<usize>() / shape[1] * shape[1].div_ceil(WORD);
        let planes = (0..planes).map(|_| self.builder.allocate(&[words], Layout::Plain)).collect();
        Bits { planes, shape: shape.to_vec(), magnitude }
    }

    /// An operand as a map of `shape`, which has the same elements.
    fn as_map(&mut self, id: NodeId, shape: &[usize]) -> Pixels {
        let view = self.value(id);
        let view = self.builder.reshape(&view, shape);
        Pixels::new(self.builder.convert(&view, Layout::ChannelsLast))
    }

    fn pack_bits(
        &mut self,
        id: NodeId,
        shape: &[usize],
        comparisons: Comparisons,
        magnitude: f32,
    ) -> Bits {
        let (input, bits) =
            (self.as_map(id, shape), self.allocate_bits(shape, comparisons.planes(), magnitude));
        self.builder.emit(Box::new(PackBits::new(input, comparisons, bits.clone())));
        bits
    }

    /// A tensor of signs as a map of `shape`. It is packed if it has come through a step on floats.
    fn bits(&mut self, id: NodeId, shape: &[usize]) -> Bits {
        if let Some(bits) = self.bits.get(&id).filter(|bits| bits.shape == shape) {
            return bits.clone();
        }
        let Signs { magnitude, has_zeros } = Signs::of(self.graph, id).expect(CHECKED);
        let bits = self.pack_bits(
            id,
            shape,
            Comparisons::new(&vec![Rise::SIGN; shape[1]], has_zeros),
            magnitude,
        );
        self.bits.insert(id, bits.clone());
        bits
    }

    fn bit_pool(
        &mut self,
        geometry: Geometry,
        input: Bits,
        shape: &[usize],
        pads_high: bool,
        is_flipped: impl Fn(usize) -> bool,
    ) -> Bits {
        let result = self.allocate_bits(shape, input.planes.len(), input.magnitude);
        self.builder.emit(Box::new(BitPool::new(
            geometry,
            input,
            result.clone(),
            pads_high,
            is_flipped,
        )));
        result
    }

    fn picture(
        &mut self,
        head: NodeId,
        geometry: Geometry,
        threshold: &Threshold,
    ) -> Result<Bits, Failure> {
        let mut input = self.value(self.graph[head].inputs[0]);
        if input.strides.iter().any(|&stride| stride < 0) {
            input = self.builder.compact(&input, Layout::Plain);
        }
        let bias = self.bias(head);
        let (panels, comparisons) =
            (self.cpu.machine.panels(&geometry), Comparisons::new(&threshold.rises, true));
        let weights = self.packed(head, &geometry, Form::Direct)?;
        let result =
            self.allocate_bits(self.graph.shape(head), comparisons.planes(), threshold.magnitude);
        let target = Target::Bits { bias, comparisons, result: result.clone() };
        self.builder.emit(Box::new(Planar::new(
            PlanarPlan::new(geometry, None),
            panels,
            input,
            (weights, None),
            target,
        )));
        Ok(result)
    }

    /// A layer's operand as bits, and its geometry on them.
    fn bit_operand(&mut self, &BitMatch { head, geometry, .. }: &BitMatch) -> (Bits, Geometry) {
        let operand = self.graph[head].inputs[0];
        if let Op::Conv(_) = self.graph[head].op {
            return (self.bits(operand, self.graph.shape(operand)), geometry);
        }
        let is_flattened =
            |bits: &&Bits| bits.shape[0] == geometry.batch && bits.channels() >= WORD / 2;
        let shape = self
            .bits
            .get(&operand)
            .filter(is_flattened)
            .map_or(vec![geometry.batch, geometry.channels], |bits| bits.shape.clone());
        (self.bits(operand, &shape), on_flattened(&geometry, shape[1]))
    }

    fn bit_layer(&mut self, found: &BitMatch) -> Result<Stored, Failure> {
        let (graph, &BitMatch { head, last, .. }) = (self.graph, found);
        let filters = found.geometry.filters;
        let bias = match graph[head].inputs.get(2) {
            Some(&bias) => {
                graph.constant(bias).expect(CHECKED).values::<f32>().expect(CHECKED).to_vec()
            }
            None => vec![0.0; filters],
        };
        let mut rises = found.threshold.as_ref().map(|threshold| threshold.rises.to_vec());
        let (bits, geometry) = self.bit_operand(found);
        let scales =
            found.magnitudes.iter().map(|&m| f64::from(m) * f64::from(found.signs.magnitude));
        let depth = geometry.channels * geometry.taps();
        let parity = parity(&geometry).filter(|_| bits.planes.len() == 1);
        for (rise, (scale, &bias)) in rises.iter_mut().flatten().zip(scales.clone().zip(&bias)) {
            *rise = on_products(*rise, [scale, bias.into()], depth, parity);
        }
        let mut stages = Vec::new();
        if scales.clone().any(|scale| scale != 1.0) || bias.iter().any(|&bias| bias != 0.0) {
            stages.push(Stage::Affine {
                factors: whole_words(scales.map(|scale| scale as f32)),
                offsets: whole_words(bias),
            });
        }
        let (plan, _) = cost::binary::plan(self.cpu, geometry);
        let weights = self.packed(head, &geometry, Form::Signs { spread: plan.spread })?;

        let is_conv = matches!(graph[head].op, Op::Conv(_));
        let shape =
            if is_conv { graph.shape(last).to_vec() } else { vec![geometry.batch, filters] };
        let (finish, result) = match rises.zip(found.threshold.as_ref()) {
            Some((rises, threshold)) => {
                let comparisons = Comparisons::new(&rises, true);
                let bits = self.allocate_bits(&shape, comparisons.planes(), threshold.magnitude);
                (Finish::Bits(comparisons, bits.clone()), Stored::Bits(bits))
            }
            None => {
                stages.extend(found.followers.iter().map(|follower| match follower {
                    Follower::Function(function) => stage(function),
                    &Follower::Residual(id) => Stage::Add(self.as_map(id, &shape)),
                }));
                let result = self
                    .result_view(last, if is_conv { Layout::ChannelsLast } else { Layout::Plain });
                (
                    Finish::Floats(
                        stages,
                        Pixels::new(result.reshape(&shape).expect("it is a map, or plain")),
                    ),
                    Stored::Floats(result),
                )
            }
        };
        self.builder.emit(Box::new(BitLayer::new(plan, bits, weights, finish)));
        Ok(result)
    }
}

fn stage(ChannelFunction { functions, .. }: &ChannelFunction) -> Stage {
    let list = |which: usize| {
        let parameters = functions.iter().map(|&function| match function {
            Function::Affine(factor, offset) => [factor, offset][which] as f32,
            Function::Divide(value) | Function::PRelu(value) => value,
            Function::Activation(_) => unreachable!("the functions are of one kind"),
        });
        whole_words(parameters)
    };
    match functions[0] {
        Function::Affine(..) => Stage::Affine { factors: list(0), offsets: list(1) },
        Function::Divide(_) => Stage::Divide(list(0)),
        Function::PRelu(_) => Stage::PRelu(list(0)),
        Function::Activation(activation) => Stage::Activation(activation),
    }
}

fn whole_words(values: impl IntoIterator<Item = f32>) -> Vec<f32> {
    let mut list = Vec::from_iter(values);
    list.resize(list.len().next_multiple_of(WORD), 1.0);
    list
}
