//! The attributes of a convolution that is trained, and the shapes that suit them.

use fewmul_ir::{
    DType, Fault, Type,
    ops::{Axis, Conv, Operand, Operands, Operator, Padding, Window},
};

use crate::Error;

/// A convolution's attributes, with an entry for each spatial axis. An empty list means the default.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Convolution {
    /// The distance between windows. The default is 1.
    pub stride: Vec<usize>,
    /// The zeros before and after the axis. The default is none.
    pub padding: Vec<[usize; 2]>,
    /// The distance between taps. The default is 1.
    pub dilation: Vec<usize>,
    /// How many independent parts the channels form.
    pub groups: usize,
}

impl Default for Convolution {
    fn default() -> Self {
        Self { stride: Vec::new(), padding: Vec::new(), dilation: Vec::new(), groups: 1 }
    }
}

impl Convolution {
    /// The shape of the output, for an input and weights of these shapes.
    pub fn output_shape(&self, input: &[usize], weights: &[usize]) -> Result<Vec<usize>, Error> {
        Ok(self.resolve(input, weights)?.0.shape)
    }

    pub(crate) fn window(&self) -> Window {
        let padding = Padding::Explicit(self.padding.clone());
        Window { strides: self.stride.clone(), dilations: self.dilation.clone(), padding }
    }

    /// The output's type, and the axes.
    fn resolve(&self, input: &[usize], weights: &[usize]) -> Result<(Type, Vec<Axis>), Fault> {
        let conv = Conv { window: self.window(), groups: self.groups };
        let types = [Type::new(DType::F32, input)?, Type::new(DType::F32, weights)?];
        let operands = types.each_ref().map(|ty| Operand { ty, value: None });
        let operands = Operands(&operands);
        let resolved = conv.infer(operands).and_then(|ty| Ok((ty, conv.axes(operands)?)));
        resolved.map_err(|fault| {
            Fault::Shape(format!(
                "the input {input:?} and the weights {weights:?} do not suit each other: {fault}"
            ))
        })
    }

    /// The axes, if the shapes of the input, the weights and the output suit each other.
    pub(crate) fn axes(&self, [input, weights, output]: [&[usize]; 3]) -> Result<Vec<Axis>, Fault> {
        let (Type { shape: expected, .. }, axes) = self.resolve(input, weights)?;
        if expected != output {
            return Err(Fault::Shape(format!(
                "the input {input:?} and the weights {weights:?} give an output of {expected:?}, not {output:?}"
            )));
        }
        Ok(axes)
    }
}
