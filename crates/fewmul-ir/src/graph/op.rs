//! The list of everything that a node can be.

use std::{slice, sync::Arc};

use super::{Graph, If, Loop, Outcome};
use crate::{Tensor, ops::*};

macro_rules! operators {
    ($($name:ident),*) => {
        /// What a node does.
        #[derive(Clone, Debug, PartialEq)]
        pub enum Op {
            /// A tensor that the caller feeds.
            Input,
            /// A tensor that is part of the model.
            Constant(Tensor),
            $(#[doc = concat!("See [`", stringify!($name), "`].")] $name($name)),*
        }

        impl Op {
            /// The operator, unless this is an input or a constant.
            pub fn operator(&self) -> Option<&dyn Operator> {
                match self {
                    Self::Input | Self::Constant(_) => None,
                    $(Self::$name(operator) => Some(operator)),*
                }
            }
        }

        $(impl From<$name> for Op {
            fn from(operator: $name) -> Self {
                Self::$name(operator)
            }
        })*
    };
}
operators! {
    Activation, ArgMax, BatchNorm, Binary, Cast, Check, Collection, Concat, Conv, ConvTranspose,
    CumSum, Dequantize, Dropout, Expand, Fourier, Gather, GridSample, If, Integer, IntegerSums,
    LocalResponse, Loop, MatMul, MaxPoolIndices, MaxUnpool, NonMaxSuppression, NonZero, Outcome, Pad,
    Pick, Pool, QLinear, Quantize, Random, Range, Recurrent, Reduce, Reshape, Resize, RoiAlign,
    Scatter, Shape, Shuffle, Slice, Softmax, Split, Standardize, Threshold, TopK, Transpose, Unique,
    Where
}

impl Op {
    /// The operator's signature. An input or a constant has no operands.
    pub(crate) fn signature(&self) -> Signature {
        match self.operator() {
            Some(operator) => operator.signature(),
            None if *self == Self::Input => Signature::new("Input", 0..=0),
            None => Signature::new("Constant", 0..=0),
        }
    }

    /// The name to use in messages.
    pub fn name(&self) -> &'static str {
        self.signature().name
    }

    /// Whether the result's size is found by going through the data, and so changes with each run.
    pub fn is_sized_by_data(&self) -> bool {
        self.signature().is_sized_by_data
    }

    /// Whether it is no function from tensors to a tensor, so that no plan can hold it.
    pub fn runs_between_plans(&self) -> bool {
        self.signature().runs_between_plans
    }

    /// How it sums products of its first two operands, if it does so, in floats or in integers.
    pub fn product(&self) -> Option<Product> {
        match self {
            Self::Conv(conv) => Some(Product::Conv(conv.clone())),
            Self::ConvTranspose(conv) => Some(Product::ConvTranspose(conv.clone())),
            Self::MatMul(product) => Some(Product::MatMul(*product)),
            Self::IntegerSums(sums) => Some(sums.0.clone()),
            Self::QLinear(QLinear::Layer(layer)) => Some(layer.product.clone()),
            _ => None,
        }
    }

    /// Whether it is a convolution, a transposed one or a matrix product, on floats.
    pub fn is_layer(&self) -> bool {
        matches!(self, Self::Conv(_) | Self::ConvTranspose(_) | Self::MatMul(_))
    }

    /// The branches of an If, or the body of a Loop. Their inputs stand for the node's last operands.
    pub fn inner_graphs(&self) -> &[Graph] {
        match self {
            Self::If(If { branches }) => &**branches,
            Self::Loop(Loop { body, .. }) => slice::from_ref(body),
            _ => &[],
        }
    }

    /// The [inner graphs](Self::inner_graphs), to change them.
    pub fn inner_graphs_mut(&mut self) -> &mut [Graph] {
        match self {
            Self::If(If { branches }) => Arc::make_mut(branches).as_mut_slice(),
            Self::Loop(Loop { body, .. }) => slice::from_mut(Arc::make_mut(body)),
            _ => &mut [],
        }
    }

    /// How many results an If or a Loop has.
    pub(super) fn outcome_count(&self) -> Option<usize> {
        let least = self.inner_graphs().iter().map(|graph| graph.outputs().len()).min()?;
        Some(least.saturating_sub(usize::from(matches!(self, Self::Loop(_)))))
    }
}
