//! Draws the layers of a sample.

use std::sync::Arc;

use fastrand::Rng;
use fewmul_ir::{
    DType, Graph, NodeId, Op, Tensor, Type,
    ops::{
        Addend, Arithmetic, Aspect, Axis, Concat, Coordinates, FixedPointScale, Integer,
        IntegerAvgPool, IntegerConv, IntegerProduct, Interpolation, OutputStage, Padding, Pool,
        Reshape, Resize, Rounding, Split, Statistic, Table, Window,
    },
};

/// A graph that grows by random layers.
pub struct Builder {
    pub random: Rng,
    pub graph: Graph,
    /// Every result so far.
    pub tensors: Vec<(NodeId, Type)>,
    pub most_channels: usize,
}

/// The middle of a type's range.
pub fn middle(dtype: DType) -> i32 {
    dtype.range()[0] as i32 + 128
}

impl Builder {
    fn push(&mut self, op: impl Into<Op>, inputs: &[NodeId], ty: Type) -> NodeId {
        let op = op.into();
        let id = self.graph.add(&format!("{}{}", op.name(), self.tensors.len()), op, inputs);
        self.tensors.push((id, ty));
        id
    }

    fn zero(&mut self, dtype: DType) -> i32 {
        middle(dtype) + self.random.i32(-40..40)
    }

    fn integer(&mut self, arithmetic: Arithmetic, inputs: &[NodeId], shape: Vec<usize>) {
        let dtype = if self.random.bool() { DType::I8 } else { DType::U8 };
        let (zero, [least, most]) = (self.zero(dtype), dtype.range().map(|end| end as i32));
        let low = if self.random.u8(..3) == 0 { zero } else { least };
        let output_stage = OutputStage { zero, low, high: most - self.random.i32(0..2) * 30 };
        let ty = Type { dtype, shape };
        let (output_stage, table) = match arithmetic {
            Arithmetic::Identity => {
                (OutputStage { zero: least, low: least, high: most }, Some(self.table()))
            }
            Arithmetic::Filter(_) if self.random.u8(..3) == 0 => (output_stage, Some(self.table())),
            _ => (output_stage, None),
        };
        self.push(Integer { arithmetic, output_stage, table, ty: ty.clone() }, inputs, ty);
    }

    /// A slope with noise on it: neighbouring entries differ, and the results spread as the arguments do.
    fn table(&mut self) -> Table {
        let falls = self.random.bool();
        let entry = |at: usize| {
            (at as u8 ^ if falls { 255 } else { 0 }).saturating_add_signed(self.random.i8(-20..20))
        };
        Arc::new(std::array::from_fn(entry))
    }

    /// Multiplies a tensor by another of its shape, or adds that. The other may be a gate, made from its own mean.
    fn gate(&mut self, x: NodeId, ty: Type) {
        if self.random.u8(..4) > 0 {
            let axes = ty.shape[2..]
                .iter()
                .map(|&size| Axis { size, kernel: size, ..Axis::UNIT })
                .collect();
            let mean = IntegerAvgPool {
                axes,
                count_padding: false,
                zero: self.zero(ty.dtype),
                ratio: 2.0,
            };
            let shape =
                ty.shape.iter().enumerate().map(|(axis, &size)| if axis < 2 { size } else { 1 });
            self.integer(Arithmetic::Mean(mean), &[x], shape.collect());
        } else {
            self.integer(Arithmetic::Identity, &[x], ty.shape.clone());
        }
        let (other, own) = self.tensors[self.tensors.len() - 1].clone();
        let zeros = [self.zero(ty.dtype), own.dtype.range()[0] as i32];
        let arithmetic = match self.random.u8(..5) {
            0 => Arithmetic::Sum(zeros.map(|zero| Addend { zero, multiplier: 1 << 17 }).to_vec()),
            _ => {
                let ratio = (self.random.f64() * 4.0 - 9.0).exp2();
                Arithmetic::Product(IntegerProduct::of(zeros, ratio).expect("it is below 1"))
            }
        };
        self.integer(arithmetic, &[x, other], ty.shape);
    }

    fn resize(&mut self, x: NodeId, mut ty: Type) {
        for size in &mut ty.shape[2..] {
            *size = (*size * self.random.usize(1..=4)).div_ceil(self.random.usize(1..=2)).min(48);
        }
        let sizes = Tensor::vector(ty.shape.iter().map(|&size| size as i64).collect());
        let [none, sizes] =
            [Tensor::vector(Vec::<f32>::new()), sizes].map(|own| self.graph.add_constant(own));
        let (rounding, coordinates) = match self.random.bool() {
            true => (Rounding::Floor, Coordinates::Asymmetric),
            false => (Rounding::HalfDown, Coordinates::HalfPixel),
        };
        let resize = Resize {
            interpolation: Interpolation::Nearest(rounding),
            coordinates,
            aspect: Aspect::Stretch,
            axes: Vec::new(),
            antialias: false,
            exclude_outside: false,
            extrapolation: 0.0,
        };
        self.push(resize, &[x, none, none, sizes], ty);
    }

    /// Adds one of two parts of the channels, or both.
    fn split(&mut self, x: NodeId, ty: Type) {
        let first = self.random.usize(1..ty.shape[1]);
        let sizes = [first, ty.shape[1] - first];
        let list = self.graph.add_constant(Tensor::vector(sizes.map(|size| size as i64).to_vec()));
        for (index, size) in sizes.into_iter().enumerate().skip(self.random.usize(..2)) {
            let mut part = ty.clone();
            part.shape[1] = size;
            self.push(Split { axis: 1, index, parts: 2 }, &[x, list], part);
        }
    }

    /// A random axis of a layer. Half of them keep the size, so that layers can be added and joined.
    fn axis(&mut self, size: usize, kind: &str) -> Axis {
        let random = &mut self.random;
        let kernel = random.usize(1..=if kind == "depthwise" { 7 } else { 4 });
        let dilation = if kind == "mean" { 1 } else { random.usize(1..=2) };
        let mut axis = Axis { size, windows: size, kernel, dilation, ..Axis::UNIT };
        let reach = axis.span() as isize - 1;
        axis.pads = [reach / 2, reach - reach / 2];
        if kind == "pointwise" || kind == "max" && size <= dilation {
            return Axis { size, windows: size, ..Axis::UNIT };
        } else if random.bool() {
            return axis;
        }
        axis.stride = random.usize(1..=4);
        // Only a filter's windows may lie wholly in the padding.
        let most = if matches!(kind, "max" | "mean") { reach / 2 } else { reach + 2 };
        let pads = [(); 2].map(|()| random.isize(0..=most));
        if kind == "transposed" {
            let size = ((size - 1) * axis.stride) as isize + reach + 1 - pads[0] / 2 + pads[1] % 3;
            return Axis { size: size.clamp(1, 48) as usize, pads: [pads[0] / 2, 0], ..axis };
        }
        match usize::try_from(size as isize + pads[0] + pads[1] - reach - 1) {
            Ok(free) => Axis { windows: free / axis.stride + 1, pads, ..axis },
            Err(_) => Axis { stride: 1, ..axis },
        }
    }

    fn filter(&mut self, x: NodeId, ty: Type, axes: Vec<Axis>, is_transposed: bool, groups: usize) {
        // Most depthwise layers have one filter for each channel.
        let is_depthwise = groups > 1 && groups == ty.shape[1] && self.random.u8(..4) > 0;
        let most = if is_depthwise { 1 } else { (self.most_channels / groups).max(1) };
        let filters = groups * self.random.usize(1..=most);
        let depth = ty.shape[1] / groups * axes.iter().map(|axis| axis.kernel).product::<usize>();
        let (zero, random) = (self.zero(ty.dtype), &mut self.random);
        // The results then spread about as widely as the operand does.
        let spread = 74.0 * (depth as f64).sqrt();
        let sizes = axes.iter().map(|axis| if is_transposed { axis.size } else { axis.windows });
        let shape = [ty.shape[0], filters].into_iter().chain(sizes).collect();
        let weights = (0..filters * depth).map(|_| random.i8(..)).collect();
        let biases = (0..filters).map(|_| (spread * 40.0 * (random.f64() - 0.5)) as i32).collect();
        let ratios = (0..filters).map(|_| (0.6 + random.f64()) / spread);
        let scalings = ratios.map(FixedPointScale::of).collect();
        let layer = IntegerConv { weights, biases, scalings, axes, is_transposed, groups, zero };
        self.integer(Arithmetic::Filter(Arc::new(layer)), &[x], shape);
    }

    pub fn dense(&mut self) {
        let (x, ty) = self.tensors[self.tensors.len() - 1].clone();
        let flat = Type { shape: vec![ty.shape[0], ty.elements() / ty.shape[0]], ..ty };
        let x = self.push(Reshape::Flatten(1), &[x], flat.clone());
        self.filter(x, flat, Vec::new(), false, 1);
    }

    pub fn layer(&mut self, kind: &str) {
        let back = self.random.usize(..self.tensors.len().min(3)) * usize::from(self.random.bool());
        let (x, ty) = self.tensors[self.tensors.len() - 1 - back].clone();
        let axes = Vec::from_iter(ty.shape[2..].iter().map(|&size| self.axis(size, kind)));
        let mut pooled = ty.shape[..2].to_vec();
        pooled.extend(axes.iter().map(|axis| axis.windows));
        let divisors = Vec::from_iter((1..=ty.shape[1]).filter(|&n| ty.shape[1].is_multiple_of(n)));
        let divisor = divisors[self.random.usize(..divisors.len())];
        match kind {
            "max" => {
                let strides = axes.iter().map(|axis| axis.stride).collect();
                let dilations = axes.iter().map(|axis| axis.dilation).collect();
                let pads = axes.iter().map(|axis| axis.pads.map(|pad| pad as usize)).collect();
                let window = Window { strides, dilations, padding: Padding::Explicit(pads) };
                let kernel = axes.iter().map(|axis| axis.kernel).collect();
                let statistic = Statistic::Max;
                let pool = Pool { statistic, kernel, window, ceil: false, count_padding: false };
                self.push(pool, &[x], Type { shape: pooled, ..ty });
            }
            "mean" => {
                let (zero, ratio) = (self.zero(ty.dtype), 0.5 + 2.0 * self.random.f64());
                let mean = IntegerAvgPool { axes, count_padding: self.random.bool(), zero, ratio };
                self.integer(Arithmetic::Mean(mean), &[x], pooled);
            }
            "add" => {
                let other = self.tensors.iter().find(|(_, own)| own.shape == ty.shape).cloned();
                let mut operands = vec![(x, ty.clone())];
                operands.extend(other.filter(|_| self.random.u8(..5) > 0));
                let term = |(_, ty): &(NodeId, Type)| Addend {
                    zero: self.zero(ty.dtype),
                    multiplier: self.random.i32(1 << 16..1 << 18),
                };
                let sum = Arithmetic::Sum(operands.iter().map(term).collect());
                self.integer(sum, &Vec::from_iter(operands.iter().map(|(id, _)| *id)), ty.shape);
            }
            "concat" => {
                let fits = |(_, own): &&(NodeId, Type)| {
                    own.dtype == ty.dtype && own.shape[2..] == ty.shape[2..]
                };
                let mut parts = Vec::from_iter(self.tensors.iter().filter(fits).take(2).cloned());
                parts.push((x, ty.clone()));
                let mut whole = ty.clone();
                whole.shape[1] = parts.iter().map(|(_, own)| own.shape[1]).sum();
                self.push(Concat(1), &Vec::from_iter(parts.iter().map(|(id, _)| *id)), whole);
            }
            "table" => self.integer(Arithmetic::Identity, &[x], ty.shape),
            "gate" => self.gate(x, ty),
            "resize" => self.resize(x, ty),
            "split" if ty.shape[1] > 1 => self.split(x, ty),
            "depthwise" => self.filter(x, ty.clone(), axes, false, ty.shape[1]),
            "grouped" => self.filter(x, ty, axes, false, divisor),
            "transposed" => self.filter(
                x,
                ty.clone(),
                axes,
                true,
                if (4..ty.shape[1]).contains(&divisor) { 1 } else { divisor },
            ),
            _ => self.filter(x, ty, axes, false, 1),
        }
    }
}
