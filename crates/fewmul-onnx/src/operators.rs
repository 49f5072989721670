//! Translates one ONNX node into IR nodes.

use std::path::Path;

use fewmul_ir::{
    Graph, NodeId, Op, Tensor,
    ops::{
        Activation, BatchNorm, Binary, Cast, Concat, Conv, ConvTranspose, Expand, Gather, MatMul,
        Pad, Padding, Pool, Reduce, ReduceAxes, Reshape, Shape, Slice, Softmax, Statistic,
        Transpose, Window,
    },
};

use crate::{
    attributes::{Attributes, required, size},
    error::Refusal,
    tensor,
};

/// One node on its way into the graph.
pub struct Translation<'a> {
    pub graph: &'a mut Graph,
    pub name: &'a str,
    pub opset: i64,
    /// `None` where an optional input is left out.
    pub inputs: Vec<Option<NodeId>>,
    pub attributes: Attributes<'a>,
    pub folder: Option<&'a Path>,
}

type Added = Result<NodeId, Refusal>;

impl Translation<'_> {
    /// Adds what `op_type` computes, and returns the node that stands for its first output.
    pub fn translate(mut self, op_type: &str) -> Added {
        let id = match op_type {
            "Add" => self.plain(Binary::Add),
            "AveragePool" => self.pool(Statistic::Mean),
            "BatchNormalization" => self.batch_norm(),
            "Cast" => self.cast(),
            "Clip" => self.clip(),
            "Concat" => self.with(|a| Ok(Concat(required("axis", a.int("axis")?)?))),
            "Constant" => self.constant(),
            "ConstantOfShape" => self.constant_of_shape(),
            "Conv" => self.with(|a| Ok(Conv { groups: groups(a)?, window: filter_window(a)? })),
            "ConvTranspose" => self.with(conv_transpose),
            "Div" => self.plain(Binary::Div),
            "Dropout" => self.dropout(),
            "Expand" => self.plain(Expand),
            "Flatten" => self.with(|a| Ok(Reshape::Flatten(a.int("axis")?.unwrap_or(1)))),
            "Gather" => self.with(|a| Ok(Gather(a.int("axis")?.unwrap_or(0)))),
            "Gemm" => self.gemm(),
            "GlobalAveragePool" => self.plain(global_pool(Statistic::Mean)),
            "GlobalMaxPool" => self.plain(global_pool(Statistic::Max)),
            "Identity" => self.input(0),
            "LeakyRelu" => {
                self.with(|a| Ok(Activation::LeakyRelu(a.float("alpha")?.unwrap_or(0.01))))
            }
            "MatMul" => self.plain(MatMul { transposed: false }),
            "Max" => self.variadic(Binary::Max),
            "MaxPool" => self.pool(Statistic::Max),
            "Min" => self.variadic(Binary::Min),
            "Mul" => self.plain(Binary::Mul),
            "Pad" => self.pad(),
            "ReduceMax" => self.reduce(Statistic::Max),
            "ReduceMean" => self.reduce(Statistic::Mean),
            "Relu" => self.plain(Activation::RELU),
            "Reshape" => self.with(|a| Ok(Reshape::To { zero_copies: !a.flag("allowzero")? })),
            "Shape" => self.with(shape),
            "Sigmoid" => self.plain(Activation::Sigmoid),
            "Slice" => self.slice(),
            "Softmax" => self.softmax(),
            "Squeeze" => self.with_axes(Reshape::Squeeze),
            "Sub" => self.plain(Binary::Sub),
            "Sum" => self.variadic(Binary::Add),
            "Transpose" => self.with(|a| Ok(Transpose(a.ints("perm")?))),
            "Unsqueeze" => self.with_axes(Reshape::Unsqueeze),
            _ => Err(Refusal::Unsupported("this operator".to_owned())),
        }?;
        self.attributes.finish().map(|()| id)
    }

    fn optional(&self, i: usize) -> Option<NodeId> {
        self.inputs.get(i).copied().flatten()
    }

    fn input(&self, i: usize) -> Added {
        self.optional(i).ok_or_else(|| Refusal::Invalid(format!("input {i} is missing")))
    }

    fn add(&mut self, op: impl Into<Op>, inputs: &[NodeId]) -> NodeId {
        self.graph.add(self.name, op, inputs)
    }

    /// Adds `op` on the inputs as they are. Only trailing ones may be left out.
    fn plain(&mut self, op: impl Into<Op>) -> Added {
        let count = self.inputs.iter().rposition(Option::is_some).map_or(0, |last| last + 1);
        let inputs = (0..count).map(|i| self.input(i)).collect::<Result<Vec<_>, _>>()?;
        Ok(self.add(op, &inputs))
    }

    fn with<T: Into<Op>>(&mut self, read: impl Fn(&mut Attributes) -> Result<T, Refusal>) -> Added {
        let op = read(&mut self.attributes)?;
        self.plain(op)
    }

    /// Later opsets turned many attributes into inputs. This does the same for an earlier node.
    fn set_input(&mut self, i: usize, value: Option<Tensor>) {
        if let Some(value) = value {
            self.inputs.resize(self.inputs.len().max(i + 1), None);
            self.inputs[i] = Some(self.graph.add_constant(value));
        }
    }

    fn ints_as_input(&mut self, i: usize, name: &str) -> Result<(), Refusal> {
        self.attributes.ints(name).map(|list| self.set_input(i, list.map(Tensor::vector)))
    }

    fn float_as_input(&mut self, i: usize, name: &str) -> Result<(), Refusal> {
        self.attributes.float(name).map(|value| self.set_input(i, value.map(Tensor::scalar)))
    }

    /// Closes the gap where input `i` is left out, and says whether it was given.
    fn close_gap(&mut self, i: usize) -> bool {
        let given = self.optional(i).is_some();
        if !given && i < self.inputs.len() {
            self.inputs.remove(i);
        }
        given
    }

    fn with_axes(&mut self, op: impl Into<Op>) -> Added {
        self.ints_as_input(1, "axes")?;
        self.plain(op)
    }

    fn variadic(&mut self, op: Binary) -> Added {
        (1..self.inputs.len())
            .try_fold(self.input(0)?, |a, i| Ok(self.add(op, &[a, self.input(i)?])))
    }

    fn batch_norm(&mut self) -> Added {
        self.attributes.ignore("momentum");
        if self.attributes.flag("training_mode")? {
            return Err(Refusal::Unsupported("training mode".to_owned()));
        }
        if self.attributes.int("spatial")? == Some(0) {
            return Err(Refusal::Unsupported("attribute 'spatial' = 0".to_owned()));
        }
        self.with(|a| Ok(BatchNorm { epsilon: a.float("epsilon")?.unwrap_or(1e-5) }))
    }

    fn cast(&mut self) -> Added {
        // Both concern only 8-bit floats.
        self.attributes.ignore("saturate");
        self.attributes.ignore("round_mode");
        self.with(|a| Ok(Cast(tensor::element_type(required("to", a.int("to")?)?)?)))
    }

    /// A rewrite turns constant bounds back into one activation.
    fn clip(&mut self) -> Added {
        let mut x = self.input(0)?;
        for (i, name, op) in [(1, "min", Binary::Max), (2, "max", Binary::Min)] {
            self.float_as_input(i, name)?;
            if let Some(bound) = self.optional(i) {
                x = self.add(op, &[x, bound]);
            }
        }
        Ok(x)
    }

    fn stored_value(&mut self) -> Result<Option<Tensor>, Refusal> {
        let stored = self.attributes.tensor("value")?;
        stored.map(|stored| tensor::decode(stored, self.folder)).transpose()
    }

    fn constant(&mut self) -> Added {
        let value = (self.stored_value()?)
            .or(self.attributes.float("value_float")?.map(Tensor::scalar))
            .or(self.attributes.floats("value_floats")?.map(Tensor::vector))
            .or(self.attributes.int("value_int")?.map(Tensor::scalar))
            .or(self.attributes.ints("value_ints")?.map(Tensor::vector));
        self.attributes.finish()?;
        Ok(self.graph.add_constant(required("value", value)?))
    }

    fn constant_of_shape(&mut self) -> Added {
        let value = self.stored_value()?.unwrap_or(Tensor::scalar(0f32)).reshape([]);
        let value =
            value.map_err(|_| Refusal::Invalid("'value' must be one element".to_owned()))?;
        let inputs = [self.graph.add_constant(value), self.input(0)?];
        Ok(self.add(Expand, &inputs))
    }

    fn dropout(&mut self) -> Added {
        self.attributes.ignore("ratio");
        self.attributes.ignore("seed");
        let is_off = |id| self.graph.constant(id).is_some_and(|mode| mode.values() == Ok(&[false]));
        if !self.optional(2).is_none_or(is_off) {
            return Err(Refusal::Unsupported("training mode".to_owned()));
        }
        self.input(0)
    }

    /// `alpha * A * B + beta * C` is spelled out; back ends fuse the addition again.
    fn gemm(&mut self) -> Added {
        let mut a = self.input(0)?;
        if self.attributes.flag("transA")? {
            a = self.add(Transpose(None), &[a]);
        }
        let transposed = self.attributes.flag("transB")?;
        let product = self.add(MatMul { transposed }, &[a, self.input(1)?]);
        let (alpha, beta) = (self.attributes.float("alpha")?, self.attributes.float("beta")?);
        let product = self.scaled(product, alpha);
        let Some(c) = self.optional(2).filter(|_| beta != Some(0.0)) else { return Ok(product) };
        let c = self.scaled(c, beta);
        Ok(self.add(Binary::Add, &[product, c]))
    }

    fn scaled(&mut self, x: NodeId, factor: Option<f32>) -> NodeId {
        let Some(factor) = factor.filter(|&factor| factor != 1.0) else { return x };
        let factor = self.graph.add_constant(Tensor::scalar(factor));
        self.add(Binary::Mul, &[x, factor])
    }

    fn pad(&mut self) -> Added {
        if let Some(mode) = self.attributes.text("mode")?.filter(|mode| mode != "constant") {
            return Err(Refusal::Unsupported(format!("attribute 'mode' = {mode}")));
        }
        self.ints_as_input(1, "pads")?;
        self.float_as_input(2, "value")?;
        let has_value = self.close_gap(2);
        self.plain(Pad { has_value })
    }

    fn pool(&mut self, statistic: Statistic) -> Added {
        // It orders the indices, an output that is refused if it is used.
        self.attributes.ignore("storage_order");
        self.with(|a| {
            let (window, explicit) = window(a)?;
            Ok(Pool {
                statistic,
                kernel: a.sizes("kernel_shape")?,
                window,
                // Automatic padding fixes the output size by itself.
                ceil: a.flag("ceil_mode")? && explicit,
                count_padding: a.flag("count_include_pad")?,
            })
        })
    }

    fn reduce(&mut self, statistic: Statistic) -> Added {
        let keep_axes = self.attributes.int("keepdims")? != Some(0);
        let none = self.attributes.flag("noop_with_empty_axes")?;
        let default_axes = if none { ReduceAxes::None } else { ReduceAxes::All };
        self.with_axes(Reduce { statistic, keep_axes, default_axes })
    }

    fn slice(&mut self) -> Added {
        for (i, name) in [(1, "starts"), (2, "ends"), (3, "axes")] {
            self.ints_as_input(i, name)?;
        }
        let has_axes = self.close_gap(3);
        self.plain(Slice { has_axes })
    }

    fn softmax(&mut self) -> Added {
        let through_last = self.opset < 13;
        let default = if through_last { 1 } else { -1 };
        self.with(|a| Ok(Softmax { axis: a.int("axis")?.unwrap_or(default), through_last }))
    }
}

fn global_pool(statistic: Statistic) -> Reduce {
    Reduce { statistic, keep_axes: true, default_axes: ReduceAxes::Spatial }
}

fn shape(a: &mut Attributes) -> Result<Shape, Refusal> {
    Ok(Shape { start: a.int("start")?.unwrap_or(0), end: a.int("end")?.unwrap_or(i64::MAX) })
}

fn groups(a: &mut Attributes) -> Result<usize, Refusal> {
    size("group", a.int("group")?.unwrap_or(1))
}

fn conv_transpose(a: &mut Attributes) -> Result<ConvTranspose, Refusal> {
    Ok(ConvTranspose {
        window: filter_window(a)?,
        groups: groups(a)?,
        output_padding: a.sizes("output_padding")?,
        output_sizes: a.sizes("output_shape")?,
    })
}

fn filter_window(a: &mut Attributes) -> Result<Window, Refusal> {
    // The weights say the same.
    a.ignore("kernel_shape");
    Ok(window(a)?.0)
}

/// The window, and whether its pads are explicit.
fn window(a: &mut Attributes) -> Result<(Window, bool), Refusal> {
    let pads = a.sizes("pads")?;
    if !pads.len().is_multiple_of(2) {
        return Err(Refusal::Invalid(format!("pads {pads:?} are not in pairs")));
    }
    let (before, after) = pads.split_at(pads.len() / 2);
    let mode = a.text("auto_pad")?.filter(|mode| !matches!(mode.as_str(), "" | "NOTSET"));
    let padding = match mode.as_deref() {
        None => Padding::Explicit(before.iter().zip(after).map(|(&b, &a)| [b, a]).collect()),
        Some("VALID") => Padding::default(),
        Some("SAME_UPPER") => Padding::SameUpper,
        Some("SAME_LOWER") => Padding::SameLower,
        Some(other) => return Err(Refusal::Invalid(format!("unknown auto_pad '{other}'"))),
    };
    let (strides, dilations) = (a.sizes("strides")?, a.sizes("dilations")?);
    Ok((Window { strides, dilations, padding }, mode.is_none()))
}
