//! Where the time goes, be it measured or estimated.

use fewmul::StepReport;
use itertools::Itertools;

use crate::text;

pub struct Breakdown {
    /// Each step's time. It is `None` for an estimate on the reference, which has no cost model.
    pub seconds: Vec<Option<f64>>,
    pub total_seconds: Option<f64>,
    /// The families of algorithms, the slowest first.
    pub families: Vec<Family>,
}

/// The steps whose algorithms are of one family.
pub struct Family {
    pub name: String,
    /// Their indices, in ascending order.
    pub steps: Vec<usize>,
    pub seconds: Option<f64>,
}

impl Breakdown {
    pub fn estimated(steps: &[StepReport]) -> Self {
        Self::new(steps, steps.iter().map(|step| step.estimated_seconds).collect())
    }

    pub fn new(steps: &[StepReport], seconds: Vec<Option<f64>>) -> Self {
        let members = (0..steps.len()).into_group_map_by(|&at| family_name(&steps[at].algorithm));
        let family = |(name, steps): (_, Vec<usize>)| Family {
            name,
            seconds: sum(steps.iter().map(|&index| seconds[index])),
            steps,
        };
        let mut families: Vec<_> = members.into_iter().sorted().map(family).collect();
        families.sort_by(|a, b| b.seconds.unwrap_or(0.0).total_cmp(&a.seconds.unwrap_or(0.0)));
        Self { total_seconds: sum(seconds.iter().copied()), seconds, families }
    }

    /// The indices of up to `count` steps that take time, the slowest first.
    pub fn slowest(&self, count: usize) -> Vec<usize> {
        let time = |index: &usize| self.seconds[*index].unwrap_or(0.0);
        let timed = (0..self.seconds.len()).filter(|index| time(index) > 0.0);
        timed.sorted_by(|a, b| time(b).total_cmp(&time(a))).take(count).collect()
    }

    /// A time, and its share of the total.
    pub fn cells(&self, seconds: Option<f64>) -> [String; 2] {
        let share = seconds.zip(self.total_seconds).map(|(part, total)| part / total);
        let share = share.filter(|share| share.is_finite());
        [text::or_dash(seconds, text::duration), text::or_dash(share, text::percent)]
    }
}

fn sum(seconds: impl Iterator<Item = Option<f64>>) -> Option<f64> {
    seconds.flatten().reduce(|a, b| a + b)
}

/// `winograd-f4` is of the family `winograd`, and `direct-1x1+depthwise+direct-1x1` of
/// `direct+depthwise`.
fn family_name(algorithm: &str) -> String {
    algorithm.split('+').filter_map(|part| part.split('-').next()).unique().join("+")
}
