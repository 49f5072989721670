//! Einsum, as transpositions, sums and matrix products from left to right.

use fewmul_ir::{
    NodeId, Tensor,
    ops::{Binary, Expand, Gather, MatMul, Reduce, ReduceAxes, Reshape, Statistic},
};

use super::{
    Added, Translation,
    build::{END, list, node, reshape},
};
use crate::{attributes::required, error::Refusal};

/// The label of the one axis that an ellipsis's axes are merged into. It sorts before every letter.
const ELLIPSIS: u8 = b'.';

/// A tensor, with a label for each axis.
struct Term {
    node: NodeId,
    labels: Vec<u8>,
}

pub fn einsum(t: &mut Translation) -> Added {
    let equation = required("equation", t.attributes.text("equation")?)?;
    let invalid = || Refusal::Invalid(format!("'{equation}' is no equation for these inputs"));
    let (inputs, output) =
        parse(&equation).filter(|own| own.0.len() == t.inputs.len()).ok_or_else(invalid)?;
    let term = |(i, labels)| Ok(Term { node: t.input(i)?, labels });
    let mut terms =
        inputs.into_iter().enumerate().map(term).collect::<Result<Vec<_>, Refusal>>()?;
    let ellipsis = merge_ellipses(t, &mut terms);

    // A label is needed until the last term that has it is multiplied in.
    let mut last_use = [0; 128];
    for (i, labels) in terms.iter().map(|term| &term.labels).chain([&output]).enumerate() {
        labels.iter().for_each(|&label| last_use[usize::from(label)] = i);
    }
    let mut product: Option<Term> = None;
    for (i, term) in terms.into_iter().enumerate() {
        let is_needed = |label: &u8| last_use[usize::from(*label)] > i;
        let is_shared = |label: &u8| product.iter().any(|own| own.labels.contains(label));
        let term = term.diagonals(t).summed(t, |label| is_needed(label) || is_shared(label));
        product = Some(match product {
            Some(product) => product.contract(t, term, is_needed),
            None => term,
        });
    }
    let y = product.ok_or_else(invalid)?.arranged(t, &output);
    Ok(match (ellipsis, output.iter().position(|&label| label == ELLIPSIS)) {
        (Some(sizes), Some(at)) => {
            reshape!(t, y, t.sizes(y, 0, at as i64), sizes, t.sizes(y, at as i64 + 1, END))
        }
        _ => y,
    })
}

/// The labels of each input and of the output, unless the equation is malformed.
fn parse(equation: &str) -> Option<(Vec<Vec<u8>>, Vec<u8>)> {
    let labels = |text: &str| {
        let (before, after) = text.split_once("...").unwrap_or((text, ""));
        let is_valid = before.bytes().chain(after.bytes()).all(|byte| byte.is_ascii_alphabetic());
        Some(text.replace("...", ".").into_bytes())
            .filter(|own| is_valid && own.len() <= Tensor::MAX_RANK)
    };
    let equation = equation.replace(' ', "");
    let (left, right) = equation.split_once("->").map_or((&*equation, None), |(a, b)| (a, Some(b)));
    let inputs = left.split(',').map(labels).collect::<Option<Vec<_>>>()?;
    let all = inputs.concat();
    let count = |labels: &[u8], label: u8| labels.iter().filter(|&&own| own == label).count();
    let mut output = match right {
        Some(right) => labels(right)?,
        None => (ELLIPSIS..=b'z').filter(|&own| own == ELLIPSIS || count(&all, own) == 1).collect(),
    };
    output.retain(|&label| label != ELLIPSIS || all.contains(&label));
    let is_valid = output.iter().all(|&label| all.contains(&label) && count(&output, label) == 1);
    is_valid.then_some((inputs, output))
}

/// Broadcasts what the ellipses stand for, and makes one axis of each. Gives their common sizes.
fn merge_ellipses(t: &mut Translation, terms: &mut [Term]) -> Option<NodeId> {
    let bounds = |term: &Term| {
        let at = term.labels.iter().position(|&label| label == ELLIPSIS)? as i64;
        let after = term.labels.len() as i64 - at - 1;
        Some((at, if after == 0 { END } else { -after }))
    };
    let broadcast = |t: &mut Translation, a: NodeId, b: NodeId| {
        let spread = node!(t, Expand, node!(t, Expand, t.scalar(0f32), a), b);
        t.sizes(spread, 0, END)
    };
    let own_sizes = |term: &Term| bounds(term).map(|(start, end)| t.sizes(term.node, start, end));
    let all = Vec::from_iter(terms.iter().filter_map(own_sizes));
    let common = all.into_iter().reduce(|a, b| broadcast(t, a, b))?;
    let (ones, count) = (t.filled(common, 1), t.total(Statistic::Product, common));
    for term in terms {
        let Some((start, end)) = bounds(term) else { continue };
        let [before, own, after] =
            [(0, start), (start, end), (end, END)].map(|(a, b)| t.sizes(term.node, a, b));
        let aligned = reshape!(t, term.node, before, broadcast(t, own, ones), after);
        let spread = node!(t, Expand, aligned, list!(t, before, common, after));
        term.node = reshape!(t, spread, before, count, after);
    }
    Some(common)
}

impl Term {
    fn axes(&self, is_wanted: impl Fn(&u8) -> bool) -> Vec<i64> {
        (0..)
            .zip(&self.labels)
            .filter(|(_, label)| is_wanted(label))
            .map(|(axis, _)| axis)
            .collect()
    }

    fn labels(&self, is_wanted: impl Fn(&u8) -> bool) -> Vec<u8> {
        self.labels.iter().copied().filter(is_wanted).collect()
    }

    /// The tensor with its axes in the order of `labels`.
    fn arranged(&self, t: &mut Translation, labels: &[u8]) -> NodeId {
        let order = Vec::from_iter(labels.iter().flat_map(|label| self.axes(|own| own == label)));
        t.transpose(self.node, &order)
    }

    /// Takes the diagonal of the axes that share a label.
    fn diagonals(mut self, t: &mut Translation) -> Self {
        // This also refuses a tensor of another rank.
        self.node = t.transpose(self.node, &self.axes(|_| true));
        let repeats = |term: &Self, label: u8| term.axes(|&own| own == label).len() as i64;
        while let Some(&label) = self.labels.iter().find(|&&label| repeats(&self, label) > 1) {
            let (count, labels) =
                (repeats(&self, label), [self.labels(|&own| own != label), vec![label]].concat());
            let x = self.arranged(t, &labels);
            let size = t.size(x, -1);
            let square = node!(t, Expand, size, [count]);
            let (strides, positions) = (t.strides(square), t.count_to(size));
            let places = node!(t, Binary::Mul, positions, t.total(Statistic::Sum, strides));
            let flat = reshape!(t, x, t.sizes(x, 0, -count), t.total(Statistic::Product, square));
            self = Self { node: node!(t, Gather(-1), flat, places), labels };
        }
        self
    }

    /// Sums over the axes whose labels are not kept.
    fn summed(self, t: &mut Translation, is_kept: impl Fn(&u8) -> bool) -> Self {
        let axes = self.axes(|label| !is_kept(label));
        if axes.is_empty() {
            return self;
        }
        let sum =
            Reduce { statistic: Statistic::Sum, keep_axes: false, default_axes: ReduceAxes::None };
        Self { node: node!(t, sum, self.node, t.integers(&axes)), labels: self.labels(is_kept) }
    }

    /// Multiplies two terms, and sums over the shared labels that are not needed any more.
    fn contract(self, t: &mut Translation, other: Self, is_needed: impl Fn(&u8) -> bool) -> Self {
        let batch = self.labels(|label| other.labels.contains(label) && is_needed(label));
        let depth = self.labels(|label| other.labels.contains(label) && !is_needed(label));
        let rows = self.labels(|label| !other.labels.contains(label));
        let columns = other.labels(|label| !self.labels.contains(label));
        let first = batch.len() as i64;
        let [(a, a_end), (b, b_end)] = [(&self, &rows), (&other, &columns)].map(|(term, own)| {
            (term.arranged(t, &[&batch[..], own, &depth].concat()), first + own.len() as i64)
        });
        let common = node!(t, Binary::Max, t.sizes(a, a_end, END), t.sizes(b, b_end, END));
        let [left, right] = [(a, a_end), (b, b_end)].map(|(x, end)| {
            let x = node!(t, Expand, x, common);
            let shape =
                list!(t, t.sizes(x, 0, first), t.elements(x, first, end), t.elements(x, end, END));
            node!(t, Reshape::To { zero_copies: false }, x, shape)
        });
        let right = t.transpose(right, &Vec::from_iter((0..first).chain([first + 1, first])));
        let product = match depth.is_empty() {
            true => node!(t, Binary::Mul, left, right),
            false => node!(t, MatMul { transposed: [false; 2] }, left, right),
        };
        let sizes =
            [t.sizes(product, 0, first), t.sizes(a, first, a_end), t.sizes(b, first, b_end)];
        let node = reshape!(t, product, sizes[0], sizes[1], sizes[2]);
        Self { node, labels: [batch, rows, columns].concat() }
    }
}
