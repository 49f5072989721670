//! Finds the fewest layers to leave in float, so that no output's error is over a limit.
//!
//! Trying every set would take exponential time. Layers are ranked by the error that each makes when
//! it alone is quantised, and bisection finds how many of the worst have to stay. Those that turn out
//! not to be needed are dropped, and then smaller sets of the worst are tried.

use std::collections::HashMap;

use crate::{Runner, insert, layers::Layer, meter, report::FloatReason, scheme};

/// Each trial runs the whole model. To keep the time linear in its depth, neighbouring layers are
/// ranked and chosen together where there are more than this.
const MOST_UNITS: usize = 256;
/// How many smaller sets are tried before the search gives up.
const MOST_ALTERNATIVES: usize = 64;

struct Search<'a, R: Runner> {
    basis: scheme::Basis<'a>,
    meter: &'a meter::Meter<'a, R>,
    exclusions: &'a scheme::Exclusions,
    limit: f64,
    /// The layers to choose from, the most harmful first. A set is a sorted list of positions here.
    units: Vec<&'a [&'a Layer]>,
    /// Whether each set that was tried meets the limit.
    verdicts: HashMap<Vec<usize>, bool>,
}

/// `exclusions`, plus the layers that have to stay in float to meet `limit`. `meter` measures the outputs.
pub fn meet<R: Runner>(
    basis: scheme::Basis,
    meter: &meter::Meter<R>,
    exclusions: &scheme::Exclusions,
    limit: f64,
) -> Result<scheme::Exclusions, R::Error> {
    let layers = basis.scheme(exclusions).layers;
    let units = layers.chunks(layers.len().div_ceil(MOST_UNITS).max(1)).collect();
    let mut search = Search { basis, meter, exclusions, limit, units, verdicts: HashMap::new() };
    if search.meets(&[])? {
        return Ok(exclusions.clone());
    }
    search.rank()?;
    let mut set = search.shortest_prefix()?;
    loop {
        set = search.pruned(set)?;
        match search.alternative(set.len() - 1)? {
            Some(smaller) => set = smaller,
            None => return Ok(search.excluding(&set)),
        }
    }
}

impl<R: Runner> Search<'_, R> {
    fn excluding(&self, set: &[usize]) -> scheme::Exclusions {
        let mut exclusions = self.exclusions.clone();
        let layers = set.iter().flat_map(|&at| self.units[at]);
        exclusions.layers.extend(layers.map(|layer| (layer.number, FloatReason::ErrorLimit)));
        exclusions
    }

    fn error(&self, scheme: &scheme::Scheme) -> Result<f64, R::Error> {
        if scheme.layers.is_empty() {
            return Ok(0.0);
        }
        let inserted = insert::insert(self.basis, scheme)?;
        let readings = self.meter.measure(&inserted.graph)?;
        Ok(readings.iter().map(meter::Reading::worst).fold(0.0, f64::max))
    }

    fn meets(&mut self, set: &[usize]) -> Result<bool, R::Error> {
        if let Some(&known) = self.verdicts.get(set) {
            return Ok(known);
        }
        let meets = self.error(&self.basis.scheme(&self.excluding(set)))? <= self.limit;
        self.verdicts.insert(set.to_vec(), meets);
        Ok(meets)
    }

    fn rank(&mut self) -> Result<(), R::Error> {
        let mut ranked = Vec::new();
        for &unit in &self.units {
            ranked.push((self.error(&self.basis.scheme_of(unit.to_vec(), self.exclusions))?, unit));
        }
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        self.units = ranked.into_iter().map(|(_, unit)| unit).collect();
        Ok(())
    }

    /// The fewest of the most harmful units that meet the limit if they stay in float.
    /// The empty set is known to fail, and with all the layers in float there is no error.
    fn shortest_prefix(&mut self) -> Result<Vec<usize>, R::Error> {
        let (mut too_few, mut enough) = (0, self.units.len());
        while enough - too_few > 1 {
            let middle = too_few.midpoint(enough);
            match self.meets(&Vec::from_iter(0..middle))? {
                true => enough = middle,
                false => too_few = middle,
            }
        }
        Ok((0..enough).collect())
    }

    /// Quantises each layer of the set again if the limit allows, starting with the most harmless.
    fn pruned(&mut self, mut set: Vec<usize>) -> Result<Vec<usize>, R::Error> {
        for at in (0..set.len()).rev() {
            let unit = set.remove(at);
            if !self.meets(&set)? {
                set.insert(at, unit);
            }
        }
        Ok(set)
    }

    /// A set of `size` that meets the limit, among the first in colexicographic order. That order
    /// has all sets of the n most harmful layers before any with the next.
    fn alternative(&mut self, size: usize) -> Result<Option<Vec<usize>>, R::Error> {
        let mut set: Vec<_> = (0..size).collect();
        for _ in 0..MOST_ALTERNATIVES {
            if self.meets(&set)? {
                return Ok(Some(set));
            }
            let bound = |at: usize| set.get(at + 1).copied().unwrap_or(self.units.len());
            let Some(at) = (0..size).find(|&at| set[at] + 1 < bound(at)) else { break };
            set[at] += 1;
            set.splice(..at, 0..at);
        }
        Ok(None)
    }
}
