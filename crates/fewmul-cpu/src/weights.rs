//! Packed weights, which the plans of a session share.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use fewmul_compiler::{CacheLock, binary::Judge, filters::FilterCache};
use fewmul_ir::Tensor;

use crate::{
    buffer::Buffer,
    geometry::Geometry,
    kernels::{binary, multiply::Panels, winograd::Tile},
    view::View,
};

/// Constants up to this size may belong to one plan alone, and must not outlive it.
const SMALL_BYTES: usize = 4096;

/// An order that a kernel reads weights in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Form {
    /// Panels of the weights as they are.
    Direct,
    /// Panels of the weights transformed for this tile, and then the guard's gain for each channel.
    Winograd(Tile),
    /// One row of channels for each tap.
    Depthwise,
    /// One bit for each weight, or about two with a spread of 2.
    Signs { spread: usize },
}

impl Form {
    /// The floats that a layer's weights take in this form.
    pub fn size(self, geometry: &Geometry, panels: Panels) -> usize {
        let rows = match self {
            Self::Direct => geometry.taps(),
            Self::Winograd(tile) => tile.points() * tile.slabs(),
            Self::Depthwise => return geometry.groups * geometry.taps(),
            Self::Signs { spread } => {
                return binary::packed_size(
                    geometry.filters,
                    geometry.channels,
                    geometry.taps(),
                    spread,
                );
            }
        };
        let gains = usize::from(matches!(self, Self::Winograd(_)));
        geometry.groups * (panels.padded() * rows + gains) * geometry.channels
    }
}

/// A constant in one form.
pub struct Packed {
    pub buffer: Buffer,
    pub form: Form,
    /// The constant, and how the layer reads it. Holding it keeps its address from being reused.
    pub source: (Tensor, Reading),
}

impl Packed {
    /// Its address, which tells it from any other that is alive, and its bytes.
    pub fn block(&self) -> (usize, usize) {
        (self.buffer.as_ptr().addr(), self.buffer.len() * size_of::<f32>())
    }
}

/// The offset, sizes and strides of a constant's groups, filters, channels and taps.
pub type Reading = (usize, Vec<usize>, Vec<isize>);

/// The [`Reading`] of a view of weights.
pub fn reading(view: &View) -> Reading {
    (view.offset, view.shape.clone(), view.strides.clone())
}

/// Finds the packed forms that some plan still holds. A form dies with the last plan that uses it.
#[derive(Default)]
pub struct WeightCache {
    forms: CacheLock<HashMap<usize, Vec<Weak<Packed>>>>,
    /// Holding a tensor keeps its address from being reused.
    finite: CacheLock<HashMap<usize, (Tensor, bool)>>,
    pub binary: Judge,
    pub filters: FilterCache,
}

impl WeightCache {
    /// The living forms of a constant that is read this way.
    pub fn forms(&self, tensor: &Tensor, reading: &Reading) -> Vec<Arc<Packed>> {
        let entries = self.forms.lock();
        let alive = entries.get(&tensor.address()).into_iter().flatten().filter_map(Weak::upgrade);
        alive.filter(|packed| packed.source.1 == *reading).collect()
    }

    /// Offers a form to later plans. It must be packed already.
    pub fn insert(&self, packed: &Arc<Packed>) {
        self.forms
            .lock()
            .entry(packed.source.0.address())
            .or_default()
            .push(Arc::downgrade(packed));
    }

    /// Whether a constant has no NaN and no infinity.
    pub fn is_finite(&self, tensor: &Tensor) -> bool {
        let scan = || {
            tensor
                .values::<f32>()
                .is_ok_and(|values| values.iter().fold(true, |all, w| all & w.is_finite()))
        };
        if tensor.bytes() <= SMALL_BYTES {
            return scan();
        }
        self.finite.lock().entry(tensor.address()).or_insert_with(|| (tensor.clone(), scan())).1
    }

    /// The size of each form that some plan holds, by its address.
    pub fn sizes(&self) -> Vec<(usize, usize)> {
        let forms = self.forms.lock();
        forms.values().flatten().filter_map(Weak::upgrade).map(|packed| packed.block()).collect()
    }

    /// Drops the entries of forms that have died.
    pub fn forget_unused(&self) {
        self.forms.lock().retain(|_, forms| {
            forms.retain(|form| form.strong_count() > 0);
            !forms.is_empty()
        });
    }
}
