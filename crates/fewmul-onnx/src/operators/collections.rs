//! Sequences, optionals and maps.
//!
//! An operator on a sequence ends a plan. Most exported sequences are taken apart right where they are
//! made, and those become plain operators on tensors.

use fewmul_ir::{
    DType, Keys, NodeId, Op, Tensor,
    ops::{Binary, Collection, Concat, Gather, Range, Reshape, Slice, Split},
};

use super::{
    Added, Translation,
    build::{node, reshape},
};
use crate::{attributes::required, error::Refusal};

/// Each insertion copies the list of items, so a longer chain of them is left for the run.
const MOST_LISTED: usize = 256;

/// The nodes that are a sequence's items, if those are known.
fn items(t: &Translation, sequence: NodeId) -> Option<Vec<NodeId>> {
    let maker = &t.graph[sequence];
    match maker.op {
        Op::Collection(Collection::Empty) => Some(Vec::new()),
        Op::Collection(Collection::Construct) if maker.inputs.len() < MOST_LISTED => {
            Some(maker.inputs.clone())
        }
        _ => None,
    }
}

/// The value of a constant with one integer.
fn known_integer(t: &mut Translation, id: NodeId) -> Option<i64> {
    let one = t.build_in(id).filter(|own| own.shape().iter().all(|&size| size == 1))?;
    Some(one.view().integers().ok()?[0])
}

pub fn empty(t: &mut Translation) -> Added {
    let example = Tensor::scalar(0f32).cast(t.element_type("dtype")?.unwrap_or(DType::F32));
    Ok(node!(t, Collection::Empty, t.graph.add_constant(example)))
}

pub fn insert(t: &mut Translation) -> Added {
    match items(t, t.input(0)?).filter(|_| t.optional(2).is_none()) {
        Some(items) => Ok(t.add(Collection::Construct, &[items, vec![t.input(1)?]].concat())),
        None => t.plain(Collection::Insert),
    }
}

pub fn at(t: &mut Translation) -> Added {
    let (sequence, position) = (t.input(0)?, t.input(1)?);
    let picked = known_integer(t, position).and_then(|at| {
        let resolve = |count: usize| fewmul_ir::index::position(at, count).ok();
        if let Some(items) = items(t, sequence) {
            return Some(items[resolve(items.len())?]);
        }
        let maker = t.graph[sequence].clone();
        let Op::Collection(Collection::Split { axis, keep_axis }) = maker.op else { return None };
        let x = *maker.inputs.first()?;
        let Some(&sizes) = maker.inputs.get(1) else {
            return Some(if keep_axis {
                node!(t, Gather(axis), x, [at])
            } else {
                node!(t, Gather(axis), x, at)
            });
        };
        if let &[parts] = t.build_in(sizes)?.shape() {
            return Some(node!(t, Split { axis, index: resolve(parts)?, parts }, x, sizes));
        }
        let (each, length) = (known_integer(t, sizes).filter(|&each| each > 0)?, t.size(x, axis));
        let start = node!(t, Gather(0), node!(t, Range, 0, t.only(length), each), [at]);
        Some(node!(t, Slice, x, start, node!(t, Binary::Add, start, each), [axis]))
    });
    picked.map_or_else(|| t.plain(Collection::At), Ok)
}

pub fn split(t: &mut Translation) -> Added {
    t.with(|a| {
        Ok(Collection::Split {
            axis: a.int("axis")?.unwrap_or(0),
            keep_axis: a.int("keepdims")? != Some(0),
        })
    })
}

pub fn concat(t: &mut Translation) -> Added {
    let (axis, is_new) =
        (required("axis", t.attributes.int("axis")?)?, t.attributes.flag("new_axis")?);
    let Some(mut items) = items(t, t.input(0)?).filter(|items| !items.is_empty()) else {
        return t.plain(Collection::Concat { axis, is_new });
    };
    for item in items.iter_mut().filter(|_| is_new) {
        *item = node!(t, Reshape::Unsqueeze, *item, [axis]);
    }
    Ok(t.add(Concat(axis), &items))
}

pub fn optional(t: &mut Translation) -> Added {
    Ok(t.ignoring("type").optional(0).unwrap_or_else(|| node!(t, Collection::Absent, [])))
}

pub fn has_element(t: &mut Translation) -> Added {
    if t.optional(0).is_some() { t.plain(Collection::IsPresent) } else { Ok(t.scalar(false)) }
}

/// The maps stay one matrix. The output that they reach is given their keys.
pub fn zip_map(t: &mut Translation) -> Added {
    let (names, numbers) =
        (t.attributes.texts("classlabels_strings")?, t.attributes.ints("classlabels_int64s")?);
    let (count, keys) = match numbers.filter(|numbers| !numbers.is_empty()) {
        None if !names.is_empty() => (names.len(), Keys::Texts(names)),
        Some(numbers) if names.is_empty() => (numbers.len(), Keys::Integers(numbers)),
        _ => return Err(Refusal::Invalid("it needs one list of labels".to_owned())),
    };
    let x = t.input(0)?;
    let rows = reshape!(t, x, t.elements(x, 0, -1), count as i64);
    t.notes.keys.insert(rows, keys);
    Ok(rows)
}
