//! Layers whose inputs have zero patches, outliers and values that are not finite, and the rule that
//! each output is held to then.

use fewmul_ir::{
    Tensor, index,
    ops::{Activation, Conv, Pool, Window},
    reference,
};
use proptest::prelude::*;

use crate::{Net, Setting, Side, max_pooling, shape, window};

/// A box of one image in which each value `x` becomes `gain * x + offset`.
#[derive(Clone, Debug)]
pub struct Blemish {
    /// On each spatial axis, as shares of its size.
    start: [f64; 3],
    length: [f64; 3],
    /// The first channel and how many, unless it is all of them.
    channels: Option<(usize, usize)>,
    gain: f32,
    offset: f32,
}

pub fn blemishes() -> impl Strategy<Value = Vec<Blemish>> {
    let gains = [0.0, 0.0, 0.0, 1e-2, 1e-4, 1e-17, 1e-25, 30.0].map(|gain| (gain, 0.0));
    let offsets = [60.0, 300.0, -9999.0, 1e14, -1e36, f32::NAN, f32::INFINITY, f32::NEG_INFINITY];
    let patch = (prop::sample::select(gains.to_vec()), [0.2..1.0, 0.2..1.0, 0.2..1.0]);
    let sizes = prop_oneof![3 => Just([0.0; 3]), 1 => [0.0..0.5, 0.0..0.5, 0.0..0.5]];
    let outlier = (prop::sample::select(offsets.map(|offset| (0.0, offset)).to_vec()), sizes);
    let blemish = |(((gain, offset), length), start, channels)| Blemish {
        start,
        length,
        channels,
        gain,
        offset,
    };
    let whole = prop::sample::select(vec![1e-17, 1e-25, 1e17])
        .prop_map(move |gain| blemish((((gain, 0.0), [1.0; 3]), [0.0; 3], None)));
    let channels = prop::option::weighted(0.4, (0..200usize, 1..20usize));
    let start = [-0.2..0.9, -0.2..0.9, -0.2..0.9];
    let part = (prop_oneof![patch, outlier], start, channels).prop_map(blemish);
    prop::collection::vec(prop_oneof![12 => part, 1 => whole], 1..4)
}

impl Blemish {
    fn covers(&self, shape: &[usize], at: &[usize]) -> bool {
        let is_inside = |axis: usize| {
            let size = shape[2 + axis] as f64;
            let first = (self.start[axis] * size) as usize;
            (first..=first + (self.length[axis] * size) as usize).contains(&at[2 + axis])
        };
        let has_channel = |(first, count): (usize, usize)| {
            (first % shape[1]..first % shape[1] + count).contains(&at[1])
        };
        at[0] + 1 == shape[0]
            && self.channels.is_none_or(has_channel)
            && (0..shape.len() - 2).all(is_inside)
    }
}

/// The feature map `[N, C, ...]` with the first blemish that covers each value.
fn blemished(map: &Tensor, blemishes: &[Blemish]) -> Tensor {
    let mut values = map.values::<f32>().unwrap().iter();
    let values = index::map_indices(map.shape(), |at| {
        let x = *values.next().unwrap();
        let blemish = blemishes.iter().find(|blemish| blemish.covers(map.shape(), at));
        blemish.map_or(x, |blemish| blemish.gain * x + blemish.offset)
    });
    Tensor::new(map.shape(), values).unwrap()
}

/// A convolution on a blemished feature map.
#[derive(Clone, Debug)]
pub struct BlemishedLayer {
    pub sides: Vec<Side>,
    /// The groups, and the channels and the filters of each.
    pub widths: [usize; 3],
    pub blemishes: Vec<Blemish>,
    pub is_biased: bool,
    pub has_constant_weights: bool,
    /// Whether a 2×2 max pooling follows, if the result has two axes with room for it.
    pub is_pooled: bool,
    pub setting: Setting,
}

/// A [`BlemishedLayer`] as a graph, with the right result.
pub struct OwnWindows {
    pub net: Net,
    expected: Tensor,
    /// Each output's window summed in magnitude, times a typical weight.
    scales: Tensor,
    /// Whether a bias or a residual adds a rounding of its own.
    has_addend: bool,
}

impl BlemishedLayer {
    /// `None` if no window fits.
    pub fn build(&self) -> Option<OwnWindows> {
        let (Self { sides, setting, .. }, [groups, channels, filters]) = (self, self.widths);
        let weights = shape(&[groups * filters, channels], sides, |side| side.kernel);
        let conv = Conv { window: window(sides), groups };

        let mut net = Net::default();
        let x = net.layer_input(&shape(&[2, groups * channels], sides, |side| side.size), setting);
        let map = &mut net.inputs[usize::from(setting.strided)];
        *map = blemished(map, &self.blemishes);
        let magnitudes = map.view().floats().map(|x| x.abs() as f32).collect();
        let magnitudes = Tensor::new(map.shape(), magnitudes).unwrap();
        let operands =
            [x, net.weights(&weights, self.has_constant_weights), net.constant(&weights[..1])];
        let y = net.op(conv.clone(), &operands[..2 + usize::from(self.is_biased)]);
        let sizes = net.shape(y).filter(|sizes| !sizes.contains(&0))?;
        // A sigmoid would hide the errors of quiet outputs behind its own.
        let activation = setting.activation.filter(|&own| own != Activation::Sigmoid);
        let y = net.epilogue(y, &Setting { activation, ..setting.clone() });

        let (mut measure, depth) = (Net::default(), weights[1..].iter().product::<usize>());
        let typical = vec![(depth as f32).powf(-0.5); depth * weights[0]];
        let operands =
            [magnitudes, Tensor::new(weights, typical).unwrap()].map(|t| measure.feed(t));
        let scales = measure.op(conv, &operands);

        let is_pooled = self.is_pooled && sides.len() == 2 && sizes[2] > 1 && sizes[3] > 1;
        let [expected, scales] = [(&mut net, y), (&mut measure, scales)].map(|(net, last)| {
            let last = if is_pooled { net.op(halving(), &[last]) } else { last };
            net.output(last);
            let inputs = Vec::from_iter(net.inputs.iter().map(Tensor::view));
            reference::run(&net.graph, &inputs).unwrap().remove(0)
        });
        Some(OwnWindows { net, expected, scales, has_addend: self.is_biased || setting.residual })
    }
}

impl OwnWindows {
    /// Asserts that each output is finite just where the reference's is, and otherwise the same. One whose
    /// window holds only zeros is exact, and any other within `tolerance` of its own window's scale.
    pub fn assert_matches(&self, found: &Tensor, tolerance: f64, context: &str) {
        assert_eq!(found.shape(), self.expected.shape());
        let right = self.expected.view().floats().zip(self.scales.view().floats());
        for (i, (found, (expected, scale))) in found.view().floats().zip(right).enumerate() {
            let rounding = if self.has_addend && scale != 0.0 { 1e-6 } else { 0.0 };
            let is_right = match expected.is_finite() {
                true => {
                    (found - expected).abs() <= tolerance * scale + rounding && found.is_finite()
                }
                false => found == expected || found.is_nan() && expected.is_nan(),
            };
            assert!(
                is_right,
                "{context}: output {i} is {found:e}, not {expected:e}, at scale {scale:e}"
            );
        }
    }
}

/// The 2×2 max pooling that Winograd layers take in.
pub fn halving() -> Pool {
    max_pooling(vec![2, 2], Window { strides: vec![2, 2], ..Window::default() })
}

/// Layers with windows and widths from these strategies.
pub fn blemished_layer(
    sides: impl Strategy<Value = Vec<Side>>,
    widths: impl Strategy<Value = [usize; 3]>,
) -> impl Strategy<Value = BlemishedLayer> {
    let flags = (prop::bool::weighted(0.3), prop::bool::weighted(0.8), any::<[bool; 2]>());
    (sides, widths, blemishes(), flags, crate::setting()).prop_map(
        |(sides, widths, blemishes, (is_biased, has_constant_weights, [is_pooled, adds]), own)| {
            // An addend hides small errors, so most layers have none.
            let setting = Setting { residual: own.residual && adds, ..own };
            BlemishedLayer {
                sides,
                widths,
                blemishes,
                is_biased,
                has_constant_weights,
                is_pooled,
                setting,
            }
        },
    )
}
