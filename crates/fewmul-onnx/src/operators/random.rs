//! The operators that draw random numbers.

use fewmul_ir::{
    DType, NodeId, Tensor,
    ops::{
        Activation, Addressing, Binary, Cast, CumSum, Distribution, Expand, Pick, Random, Slice,
        Statistic, Where,
    },
};

use super::{
    Added, Translation,
    build::{END, list, node},
};
use crate::{
    attributes::{Attributes, required},
    error::Refusal,
};

type Read = fn(&mut Attributes) -> Result<Distribution, Refusal>;

const FRACTIONS: Distribution = Distribution::Uniform { low: 0.0, high: 1.0 };

pub fn uniform(a: &mut Attributes) -> Result<Distribution, Refusal> {
    let (low, high) = (a.float("low")?.unwrap_or(0.0), a.float("high")?.unwrap_or(1.0));
    Ok(Distribution::Uniform { low, high })
}

pub fn normal(a: &mut Attributes) -> Result<Distribution, Refusal> {
    let (mean, deviation) = (a.float("mean")?.unwrap_or(0.0), a.float("scale")?.unwrap_or(1.0));
    Ok(Distribution::Normal { mean, deviation })
}

fn draw(t: &mut Translation, distribution: Distribution, like: NodeId, shape: NodeId) -> Added {
    let seed = t.attributes.float("seed")?;
    Ok(node!(t, Random { distribution, seed }, t.number(0.0, like), shape))
}

/// A constant of the type that the attribute `dtype` names.
fn example(t: &mut Translation) -> Result<Option<NodeId>, Refusal> {
    Ok(t.element_type("dtype")?.map(|dtype| t.graph.add_constant(Tensor::scalar(0f32).cast(dtype))))
}

pub fn of_shape(t: &mut Translation, read: Read) -> Added {
    let (distribution, sizes) = (read(&mut t.attributes)?, t.attributes.ints("shape")?);
    let (like, shape) =
        (example(t)?.unwrap_or_else(|| t.scalar(0f32)), t.integers(&required("shape", sizes)?));
    draw(t, distribution, like, shape)
}

pub fn like(t: &mut Translation, read: Read) -> Added {
    let (distribution, x) = (read(&mut t.attributes)?, t.input(0)?);
    let (like, shape) = (example(t)?.unwrap_or(x), t.sizes(x, 0, END));
    draw(t, distribution, like, shape)
}

pub fn bernoulli(t: &mut Translation) -> Added {
    let chances = t.input(0)?;
    let (like, shape) = (example(t)?.unwrap_or(chances), t.sizes(chances, 0, END));
    let is_drawn = node!(t, Binary::Less, draw(t, FRACTIONS, chances, shape)?, chances);
    Ok(node!(t, Cast::Like, is_drawn, like))
}

/// A sample's class is the number of cumulative weights that its draw has passed.
pub fn multinomial(t: &mut Translation) -> Added {
    let (logits, samples) = (t.cast(t.input(0)?, DType::F64), t.attributes.int("sample_size")?);
    let shifted = node!(t, Binary::Sub, logits, t.along(Statistic::Max, logits, 1));
    let running = CumSum { exclusive: false, reverse: false, product: false };
    let bounds = node!(t, running, node!(t, Activation::Exp, shifted), 1);
    let shape = list!(t, t.size(logits, 0), samples.unwrap_or(1));
    let total = node!(t, Slice, bounds, [-1], [END], [1]);
    let draws = node!(t, Binary::Mul, draw(t, FRACTIONS, logits, shape)?, total);
    // A binary search, which tries each bit of the class from the highest on.
    let classes = t.size(logits, 1);
    let (last, mut class) = (node!(t, Binary::Sub, classes, 1), node!(t, Expand, 0, shape));
    for bit in (0..u32::BITS).rev() {
        let tried = node!(t, Binary::Min, node!(t, Binary::Add, class, 1 << bit), last);
        let below =
            node!(t, Pick(Addressing::Elements(1)), bounds, node!(t, Binary::Sub, tried, 1));
        class = node!(t, Where, node!(t, Binary::LessOrEqual, below, draws), tried, class);
    }
    let dtype = t.element_type("dtype")?.unwrap_or(DType::I32);
    Ok(t.cast(class, dtype))
}
