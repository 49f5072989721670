//! The layouts that kernels read weights in.

use std::{any::Any, fmt::Debug, sync::Arc};

use fewmul_compiler::{geometry::Geometry, view::View, weights::Packed};
use fewmul_ir::DType;

use super::{Kernel, memory::AlignedBuffer};

/// An arrangement of weights. Layers share packed weights if their layouts are equal, so derive `PartialEq`.
pub trait WeightLayout: DynEq + Debug + Send + Sync {
    /// The type and the number of the elements that weights of this `[group, filter, channel, tap]` take.
    fn size(&self, shape: [usize; 4]) -> (DType, usize);

    /// The kernel that arranges `source`, which is `[group, filter, channel, tap]`, in the flat `target`.
    /// The source may have any strides, negative ones too.
    fn packer(&self, source: &View, target: &View) -> Box<dyn Kernel>;

    /// Whether it pays only on large inputs, as a Winograd tile of more than four points or the paired GEMM does.
    fn is_for_large_inputs(&self) -> bool {
        false
    }

    /// The size of a layer's weights in this layout.
    fn bytes(&self, geometry: &Geometry) -> usize {
        let (dtype, elements) = self.size(geometry.filter_shape());
        elements * dtype.bytes()
    }
}

/// Equality between trait objects. Every type that is `PartialEq` has it.
pub trait DynEq: Any {
    fn equals(&self, other: &dyn Any) -> bool;
}

impl<T: Any + PartialEq> DynEq for T {
    fn equals(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }
}

impl PartialEq for dyn WeightLayout {
    fn eq(&self, other: &Self) -> bool {
        self.equals(other)
    }
}

pub type AnyLayout = Arc<dyn WeightLayout>;

/// What tells one packed copy of a constant from the others.
pub struct PackedAs {
    pub layout: AnyLayout,
    /// How the layer reads the constant as `[group, filter, channel, tap]`. Its buffer is always 0.
    pub source: View,
}

/// A constant in one layout.
pub type PackedWeights = Packed<PackedAs, AlignedBuffer>;
