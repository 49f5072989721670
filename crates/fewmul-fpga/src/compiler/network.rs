//! A graph's layers, the layouts of its tensors, and the places of its constants.

use std::{collections::HashMap, sync::Arc};

use fewmul_ir::{NodeId, Op, TypedGraph};

use super::{
    filter::Filter,
    layer::{Kind, Layer, check_types, data_operands, integer_conv, is_table},
    layout::{BlockedLayout, spatial_sizes},
    stem::Fold,
};
use crate::{
    Architecture,
    isa::{Core, ENTRIES_IN_WORD, TABLE_WORDS},
};

/// The further layers that the step of a stem is likely to take in.
const MOST_FUSED: usize = 5;

/// Whether a layer that has just been added fits the buffers, as a step of its own.
type Fits = fn(&Network, NodeId) -> bool;

pub struct Network {
    fits: Fits,
    pub architecture: Architecture,
    pub core: Core,
    layers: HashMap<NodeId, Layer>,
    /// The layouts of the tensors that the host writes.
    inputs: HashMap<NodeId, BlockedLayout>,
    /// The inputs that the host folds for a stem convolution, each with its zero point.
    folds: HashMap<NodeId, (Fold, i8)>,
    /// Where each filter's constants start.
    addresses: HashMap<NodeId, usize>,
    pub constant_words: usize,
    /// The decline reason of each operation that has no layer.
    pub declined: HashMap<NodeId, String>,
}

/// The nodes after `id`, as long as each is the only reader of the one before.
fn only_readers(
    graph: &TypedGraph,
    id: NodeId,
    use_counts: &[usize],
) -> impl Iterator<Item = NodeId> {
    let reader = move |&id: &NodeId| {
        let mut later = graph.operations().filter(|_| use_counts[id.index()] == 1);
        Some(later.find(|(_, node)| node.inputs.contains(&id))?.0)
    };
    std::iter::successors(Some(id), reader).skip(1)
}

impl Network {
    pub fn new(graph: &TypedGraph, architecture: &Architecture, fits: Fits) -> Self {
        let mut network = Self {
            fits,
            architecture: architecture.clone(),
            core: architecture.core(),
            layers: HashMap::new(),
            inputs: HashMap::new(),
            folds: HashMap::new(),
            addresses: HashMap::new(),
            constant_words: 0,
            declined: HashMap::new(),
        };
        let (use_counts, mut batch) = (graph.use_counts(), None);
        for (id, _) in graph.operations() {
            let outcome = check_types(graph, id).and_then(|()| match graph.shape(id)[0] {
                // All the layers of a program work on the same images.
                own if own != *batch.get_or_insert(own) => {
                    Err("its batch differs from that of the layer before".to_owned())
                }
                _ if network.is_cheaper_on_cpu(graph, id, &use_counts) => {
                    Err("its operand comes from the CPU, and its result has to pass through there"
                        .to_owned())
                }
                _ if network.add_stem(graph, id, &use_counts) => Ok(()),
                _ => network.add(graph, id, None),
            });
            if let Err(reason) = outcome {
                network.declined.insert(id, reason);
                // What follows a step on the CPU is another program.
                batch = None;
            }
        }
        network
    }

    /// Whether a node does little, on an operand from the CPU, for a reader that needs the CPU too: a conversion to
    /// floats, or a convolution that is worth folding. The trip or the fold outweighs such a node.
    fn is_cheaper_on_cpu(&self, graph: &TypedGraph, id: NodeId, use_counts: &[usize]) -> bool {
        let is_light = |id: &NodeId| {
            let op = &graph[*id].op;
            is_table(op) || matches!(op, Op::Resize(_) | Op::Slice(_) | Op::Split(_))
        };
        if !is_light(&id) || self.layers.contains_key(&graph[id].inputs[0]) {
            return false;
        }
        let reader = only_readers(graph, id, use_counts).find(|id| !is_light(id));
        reader.is_some_and(|id| {
            matches!(graph[id].op, Op::Dequantize(_)) || self.fold(graph, id, use_counts).is_some()
        })
    }

    /// The fold that pays for a convolution, if any does.
    fn fold(&self, graph: &TypedGraph, id: NodeId, use_counts: &[usize]) -> Option<Fold> {
        let layer = integer_conv(&graph[id].op)?;
        let later = only_readers(graph, id, use_counts).take(MOST_FUSED);
        let macs = later.map_while(|id| Some(integer_conv(&graph[id].op)?.macs()));
        Fold::choose(layer, macs.sum(), &self.architecture)
    }

    /// Adds a node as a stem convolution, whose operand is folded, if that is possible and pays.
    fn add_stem(&mut self, graph: &TypedGraph, id: NodeId, use_counts: &[usize]) -> bool {
        let input = graph[id].inputs[0];
        let is_own = graph[input].op == Op::Input && use_counts[input.index()] == 1;
        let Some(fold) = is_own.then(|| self.fold(graph, id, use_counts)).flatten() else {
            return false;
        };
        self.inputs.insert(input, fold.layout(self.core.channels));
        if self.add(graph, id, Some(&fold)).is_err() {
            self.inputs.remove(&input);
            return false;
        }
        let zero = self.layer(id).filter().expect("it is a filter").zero;
        self.folds.insert(input, (fold, zero as i8));
        true
    }

    fn add(&mut self, graph: &TypedGraph, id: NodeId, fold: Option<&Fold>) -> Result<(), String> {
        let (operands, word) = (data_operands(graph, id), self.core.channels);
        for &operand in operands.iter().filter(|id| !self.layers.contains_key(id)) {
            let shape = graph.shape(operand);
            let sizes = spatial_sizes(shape).expect("the types are checked");
            let in_order = || BlockedLayout::in_order(shape[1], sizes, word);
            self.inputs.entry(operand).or_insert_with(in_order);
        }
        let conv = integer_conv(&graph[id].op);
        let stem = fold.zip(conv).map(|(fold, conv)| Arc::new(fold.layer(conv)));
        let layouts = Vec::from_iter(operands.iter().map(|&operand| self.layout(operand)));
        self.layers.insert(id, Layer::new(graph, id, &layouts, stem, &self.core)?);
        if !self.is_view(id) && !(self.fits)(self, id) {
            self.layers.remove(&id);
            return Err("what one result needs does not fit the buffers".to_owned());
        }
        self.addresses.insert(id, self.constant_words);
        self.constant_words += self.constant_words_of(id);
        Ok(())
    }

    pub fn layer(&self, id: NodeId) -> &Layer {
        &self.layers[&id]
    }

    /// Whether a tensor is one that layers read or make.
    pub fn has(&self, id: NodeId) -> bool {
        self.layers.contains_key(&id) || self.inputs.contains_key(&id)
    }

    pub fn is_stem(&self, id: NodeId) -> bool {
        self.folds.contains_key(&self.layer(id).operands[0])
    }

    pub fn is_view(&self, id: NodeId) -> bool {
        self.layers.get(&id).is_some_and(|layer| matches!(layer.kind, Kind::View(_)))
    }

    pub fn layout(&self, id: NodeId) -> &BlockedLayout {
        self.layers.get(&id).map_or_else(|| &self.inputs[&id], |layer| &layer.layout)
    }

    pub fn constant_words_of(&self, id: NodeId) -> usize {
        let layer = self.layer(id);
        let phases = |filter: &Filter| layer.phases().flat_map(|own| filter.words(own)).sum();
        layer.filter().map_or(0, phases) + layer.table.as_ref().map_or(0, |_| TABLE_WORDS)
    }

    /// Where a filter's first phase lies in the constants. The others follow, and then its table.
    pub fn address(&self, id: NodeId) -> usize {
        self.addresses[&id]
    }

    /// Where the table of a layer that has one lies in the constants.
    pub fn table_address(&self, id: NodeId) -> usize {
        self.address(id) + self.constant_words_of(id) - TABLE_WORDS
    }

    /// All the weights, biases and tables.
    pub fn constants(&self) -> Vec<u8> {
        let word = self.core.channels;
        let mut bytes = vec![0; self.constant_words * word];
        for (&id, layer) in &self.layers {
            let (Some(filter), mut address) = (layer.filter(), self.address(id)) else { continue };
            for phase in layer.phases() {
                filter.pack(phase, &mut bytes[address * word..]);
                address += filter.words(phase).iter().sum::<usize>();
            }
            let entries =
                layer.table.iter().flat_map(|table| table.as_chunks::<ENTRIES_IN_WORD>().0);
            for (word, entries) in bytes[address * word..].chunks_mut(word).zip(entries) {
                word[..ENTRIES_IN_WORD].copy_from_slice(&entries.map(|unsigned| unsigned ^ 0x80));
            }
        }
        bytes
    }

    /// Packs one image of an input into the words that the accelerator loads.
    pub fn pack(&self, input: NodeId, values: &[i8]) -> Vec<u8> {
        let folded = self.folds.get(&input).map(|(fold, zero)| fold.image(values, *zero));
        self.layout(input).pack(folded.as_deref().unwrap_or(values))
    }
}
