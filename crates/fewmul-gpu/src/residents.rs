//! The constants and packed weights that a session has on its device. Its plans share them.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use fewmul_compiler::{CacheLock, filters::FilterCache, view::View};
use fewmul_ir::Tensor;

use crate::{Format, device::Allocation, method::Packing};

/// Constants up to this size may belong to one plan alone, and must not outlive it.
const SMALL_BYTES: usize = 4096;

/// How a constant was packed: the order, the format, and the table that `pack.cu` was given.
pub type Recipe = (Packing, Format, Vec<i64>);

/// A constant on the device, as it is or packed. It goes with the last plan that uses it.
pub struct Resident {
    pub allocation: Allocation,
    /// Holding it keeps its address from being reused.
    pub source: Tensor,
    pub recipe: Option<Recipe>,
}

/// A binary layer's weights, and those as bits with their sums.
type Signs = (Tensor, [Tensor; 2]);

/// The maps go by the constants' addresses.
#[derive(Default)]
pub struct Residents {
    forms: CacheLock<HashMap<usize, Vec<Weak<Resident>>>>,
    largest: CacheLock<HashMap<usize, (Tensor, f32)>>,
    pub filters: FilterCache,
    /// With the view of the weights that the layer has.
    signs: CacheLock<HashMap<(usize, View), Signs>>,
}

impl Residents {
    fn of(&self, tensor: &Tensor) -> Vec<Arc<Resident>> {
        self.forms
            .lock()
            .get(&tensor.address())
            .into_iter()
            .flatten()
            .filter_map(Weak::upgrade)
            .collect()
    }

    pub fn find(&self, tensor: &Tensor, recipe: Option<&Recipe>) -> Option<Arc<Resident>> {
        self.of(tensor).into_iter().find(|own| own.recipe.as_ref() == recipe)
    }

    pub fn packings(&self, tensor: &Tensor) -> Vec<Packing> {
        self.of(tensor).iter().filter_map(|own| Some(own.recipe.as_ref()?.0)).collect()
    }

    pub fn insert(&self, resident: &Arc<Resident>) {
        self.forms
            .lock()
            .entry(resident.source.address())
            .or_default()
            .push(Arc::downgrade(resident));
    }

    /// The size of all that some plan holds. The rest is forgotten.
    pub fn bytes(&self) -> usize {
        let mut forms = self.forms.lock();
        forms.retain(|_, forms| {
            forms.retain(|form| form.strong_count() > 0);
            !forms.is_empty()
        });
        forms.values().flatten().filter_map(Weak::upgrade).map(|own| own.allocation.bytes).sum()
    }

    /// What `pack` makes of a binary layer's weights. The host packs those once, so that plans share them.
    pub fn bits(
        &self,
        weights: &Tensor,
        view: &View,
        pack: impl FnOnce() -> [Tensor; 2],
    ) -> [Tensor; 2] {
        if weights.bytes() <= SMALL_BYTES {
            return pack();
        }
        self.signs
            .lock()
            .entry((weights.address(), view.clone()))
            .or_insert_with(|| (weights.clone(), pack()))
            .1
            .clone()
    }

    /// The largest magnitude among the weights that are finite.
    pub fn largest(&self, tensor: &Tensor) -> f32 {
        let scan = || {
            let values = tensor.values::<f32>().unwrap_or_default().iter();
            values.filter(|value| value.is_finite()).fold(0.0, |most, value| value.abs().max(most))
        };
        if tensor.bytes() <= SMALL_BYTES {
            return scan();
        }
        self.largest.lock().entry(tensor.address()).or_insert_with(|| (tensor.clone(), scan())).1
    }
}
