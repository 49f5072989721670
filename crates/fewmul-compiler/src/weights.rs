//! What a session keeps about its constants from plan to plan: facts that take a scan, and packed copies.
//!
//! Constants are known by their addresses. An entry holds its constant, which keeps the address from
//! being reused.

use std::{
    collections::HashMap,
    hash::Hash,
    sync::{Arc, Weak},
};

use fewmul_ir::{NodeId, Tensor, TypedGraph};

use crate::{
    CacheLock,
    filters::{FilterTraits, in_groups},
    view::View,
};

/// Constants up to this size may belong to one plan alone, and must not outlive it.
const SMALL_BYTES: usize = 4096;

/// A constant's address and shape, since reshaped constants share their values.
type Identity = (usize, Vec<usize>);

/// Remembers the result of a scan for each large constant and each `K`.
pub struct ScanCache<K, V>(CacheLock<HashMap<(Identity, K), (Tensor, V)>>);

impl<K, V> Default for ScanCache<K, V> {
    fn default() -> Self {
        Self(CacheLock::default())
    }
}

impl<K: Eq + Hash, V: Clone> ScanCache<K, V> {
    /// What `scan` gives, or has given before.
    pub fn get(&self, tensor: &Tensor, key: K, scan: impl FnOnce() -> V) -> V {
        self.try_get(tensor, key, || Some(scan())).expect("the scan gives a value")
    }

    /// As [`Self::get`], for a scan that gives up early. A `None` is not remembered.
    pub fn try_get(&self, tensor: &Tensor, key: K, scan: impl FnOnce() -> Option<V>) -> Option<V> {
        if tensor.bytes() <= SMALL_BYTES {
            return scan();
        }
        let (mut known, key) = (self.0.lock(), ((tensor.address(), tensor.shape().to_vec()), key));
        if let Some((_, value)) = known.get(&key) {
            return Some(value.clone());
        }
        scan().inspect(|value| _ = known.insert(key, (tensor.clone(), value.clone())))
    }
}

/// The facts about fp32 weights that decide which algorithms a layer may have.
#[derive(Default)]
pub struct WeightFacts {
    is_finite: ScanCache<(), bool>,
    /// For each way to read the weights as `[group, filter, channel, tap]`.
    traits: ScanCache<View, FilterTraits>,
    magnitudes: ScanCache<usize, Arc<[f32]>>,
}

impl WeightFacts {
    /// Whether there is no NaN and no infinity.
    pub fn is_finite(&self, weights: &Tensor) -> bool {
        // Without an early end, the loop is vectorised.
        let all_finite = |values: &[f32]| values.iter().fold(true, |all, w| all & w.is_finite());
        self.is_finite.get(weights, (), || weights.values().is_ok_and(all_finite))
    }

    /// Why Winograd's algorithm would spoil the convolution `id`, if its weights are constant.
    pub fn winograd_decline_reason(
        &self,
        graph: &TypedGraph,
        id: NodeId,
        groups: usize,
    ) -> Option<&'static str> {
        let weights = graph.constant(graph[id].inputs[1])?;
        self.traits(weights, in_groups(weights, groups)).decline_reason()
    }

    /// The traits of weights that `view` reads as `[group, filter, channel, tap]`.
    pub fn traits(&self, weights: &Tensor, view: View) -> FilterTraits {
        let scan = || FilterTraits::of(weights.values().expect("the weights are fp32"), &view);
        self.traits.get(weights, view.clone(), scan)
    }

    /// The one magnitude that the weights at each index of `axis` have, if they are binary.
    pub fn magnitudes(&self, weights: &Tensor, axis: usize) -> Option<Arc<[f32]>> {
        self.magnitudes.try_get(weights, axis, || Some(weights.magnitudes(axis)?.into()))
    }
}

/// A constant in the layout `L`, in a device's memory `M`. It dies with the last plan that uses it.
pub struct Packed<L, M> {
    /// The constant as the model has it.
    pub source: Tensor,
    /// How the copy is arranged.
    pub layout: L,
    /// Where the copy lies.
    pub memory: M,
    /// The size of the copy.
    pub bytes: usize,
}

impl<L, M> Packed<L, M> {
    /// An address that tells it from any other that is alive, and its size.
    pub fn block(&self) -> (usize, usize) {
        (std::ptr::from_ref(self).addr(), self.bytes)
    }
}

type Entries<L, M> = HashMap<usize, Vec<Weak<Packed<L, M>>>>;

/// Finds the packed weights that some plan of a session still holds, so that its plans share them.
pub struct WeightCache<L, M>(CacheLock<Entries<L, M>>);

impl<L, M> Default for WeightCache<L, M> {
    fn default() -> Self {
        Self(CacheLock::default())
    }
}

impl<L, M> WeightCache<L, M> {
    /// The living copies of a constant.
    pub fn copies(&self, source: &Tensor) -> Vec<Arc<Packed<L, M>>> {
        let entries = self.0.lock();
        entries.get(&source.address()).into_iter().flatten().filter_map(Weak::upgrade).collect()
    }

    /// Makes a copy known to later plans. Its memory must be filled already.
    pub fn insert(&self, packed: &Arc<Packed<L, M>>) {
        self.0.lock().entry(packed.source.address()).or_default().push(Arc::downgrade(packed));
    }

    /// The [block](Packed::block) of each living copy. The entries of dead ones are dropped.
    pub fn blocks(&self) -> HashMap<usize, usize> {
        let mut entries = self.0.lock();
        entries.retain(|_, copies| {
            copies.retain(|copy| copy.strong_count() > 0);
            !copies.is_empty()
        });
        entries.values().flatten().filter_map(Weak::upgrade).map(|packed| packed.block()).collect()
    }
}
