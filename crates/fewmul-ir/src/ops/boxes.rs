//! Picks among the boxes that a detector proposes.

use super::{Operands, Operator, Signature};
use crate::{DType, Fault, Tensor, Type, error::require, interrupt};

/// Keeps the best of boxes that overlap, and lists each as its image, class and number.
///
/// The operands are the boxes, the scores, and optionally the most boxes for a class, the overlap
/// that suppresses, and the score to exceed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NonMaxSuppression {
    /// Whether a box is its centre and size rather than two opposite corners.
    pub centred: bool,
}

/// The low and the high end on each axis.
type Extent = [[f32; 2]; 2];

/// Intersection over union. It is in fp32, like the threshold that it may exactly equal.
fn overlap(a: &Extent, b: &Extent) -> f32 {
    let area = |e: &Extent| (e[0][1] - e[0][0]).max(0.0) * (e[1][1] - e[1][0]).max(0.0);
    let common = area(&[0, 1].map(|i| [a[i][0].max(b[i][0]), a[i][1].min(b[i][1])]));
    if common > 0.0 { common / (area(a) + area(b) - common) } else { 0.0 }
}

/// The boxes that were kept, with each edge in a list of its own, so that many are compared at once.
#[derive(Default)]
struct Taken([Vec<f32>; 4]);

impl Taken {
    fn push(&mut self, extent: &Extent) {
        self.0.iter_mut().zip(extent.as_flattened()).for_each(|(edges, &edge)| edges.push(edge));
    }

    fn suppresses(&self, own: &Extent, threshold: f32) -> bool {
        const TOGETHER: usize = 32;
        let [tops, bottoms, lefts, rights] = self.0.each_ref().map(|edges| edges.chunks(TOGETHER));
        tops.zip(bottoms).zip(lefts.zip(rights)).any(|((tops, bottoms), (lefts, rights))| {
            let mut touches = [false; TOGETHER];
            let edges = tops.iter().zip(bottoms).zip(lefts.iter().zip(rights));
            for (touches, ((&top, &bottom), (&left, &right))) in touches.iter_mut().zip(edges) {
                let is_above_or_below = (own[0][1] <= top) | (bottom <= own[0][0]);
                *touches = !(is_above_or_below | (own[1][1] <= left) | (right <= own[1][0]));
            }
            let other = |i: usize| [[tops[i], bottoms[i]], [lefts[i], rights[i]]];
            touches != [false; TOGETHER]
                && (0..tops.len()).any(|i| touches[i] && overlap(own, &other(i)) > threshold)
        })
    }
}

impl NonMaxSuppression {
    fn extent(&self, corners: &[f32; 4]) -> Extent {
        [0, 1].map(|axis| match (corners[axis], corners[axis + 2]) {
            (centre, size) if self.centred => [centre - size / 2.0, centre + size / 2.0],
            (a, b) => [a.min(b), a.max(b)],
        })
    }

    fn select(&self, inputs: Operands) -> Result<Vec<[i64; 3]>, Fault> {
        let [_, classes, count] = inputs.sizes(1)?;
        let option = |i| inputs.given(i).then(|| inputs.scalar(i)).transpose();
        let most = option(2)?.map_or(0, |most| most.integer());
        let threshold = option(3)?.map_or(0.0, |threshold| threshold.float() as f32);
        let is_fraction = (0.0..=1.0).contains(&threshold);
        require!(is_fraction, Value, "the overlap {threshold} is not from 0 to 1");
        let least = option(4)?.map(|least| least.float() as f32);
        let boxes: Vec<_> =
            inputs.values(0)?.as_chunks().0.iter().map(|corners| self.extent(corners)).collect();

        let mut selected = Vec::new();
        for (row, scores) in inputs.values::<f32>(1)?.chunks(count.max(1)).enumerate() {
            let (image, class) = (row / classes, row % classes);
            let boxes = &boxes[image * count..][..count];
            let mut candidates: Vec<_> =
                (0..count).filter(|&i| least.is_none_or(|least| scores[i] > least)).collect();
            // Adding zero makes the two zeros tie.
            candidates.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
            let (mut kept, mut taken) = (0, Taken::default());
            for candidate in candidates {
                if kept >= most {
                    break;
                }
                interrupt::check()?;
                let own = boxes[candidate];
                if !taken.suppresses(&own, threshold) {
                    selected.push([image, class, candidate].map(|i| i as i64));
                    taken.push(&own);
                    kept += 1;
                }
            }
        }
        Ok(selected)
    }
}

impl Operator for NonMaxSuppression {
    fn signature(&self) -> Signature {
        Signature::new("NonMaxSuppression", 2..=5).shaped_by(&[0, 1, 2, 3, 4]).sized_by_data()
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let [images, _, count] = inputs.sizes(1)?;
        inputs.expect_shape(0, &[images, count, 4])?;
        Type::new(DType::I64, [0, 3])
    }

    fn evaluate(&self, inputs: Operands, _: &Type) -> Result<Tensor, Fault> {
        let selected = self.select(inputs)?;
        Tensor::new([selected.len(), 3], selected.into_flattened())
    }
}
