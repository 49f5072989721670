//! Ranks a classifier's scores, and names the classes.

use std::{
    fs,
    path::{Path, PathBuf},
};

use fewmul::{
    DType, Tensor,
    internal::{Meaning, Quantity},
};
use itertools::Itertools;

use crate::{Error, Result};

/// An output that holds a row of class scores for each item of a batch.
pub struct Scores {
    values: Vec<f32>,
    classes: usize,
    meaning: Meaning,
}

impl Scores {
    /// Returns `None` unless `tensor` can be scores: `[classes]`, `[batch, classes]`, or the latter
    /// with further axes of size 1.
    pub fn of(tensor: &Tensor, meaning: Meaning) -> Option<Self> {
        let classes = match tensor.shape() {
            [classes] => *classes,
            [_batch, rest @ ..] if rest.iter().filter(|&&size| size != 1).count() <= 1 => {
                rest.iter().product()
            }
            _ => return None,
        };
        // Integers are scores if they are quantised ones, and otherwise indices, counts or sizes.
        let is_quantity = tensor.dtype().is_float() || meaning.is_recoded();
        let are_scores = meaning.quantity != Quantity::Class && is_quantity;
        if classes < 2 || !are_scores {
            return None;
        }
        Some(Self { values: tensor.cast(DType::F32).into_values().ok()?, classes, meaning })
    }

    pub fn is_one_row(&self) -> bool {
        self.values.len() == self.classes
    }

    /// A line for each of the highest scores. They stay raw, since without labels they need not be
    /// a classifier's.
    pub fn top_indices(&self, count: usize) -> impl Iterator<Item = String> {
        let line = |index: usize| format!("{index:>6}  {:?}", self.values[index]);
        ranking(&self.values, count).map(line)
    }
}

/// The indices of the `count` highest scores. Equal scores keep their order.
fn ranking(scores: &[f32], count: usize) -> impl Iterator<Item = usize> {
    (0..scores.len()).sorted_by(|&a, &b| scores[b].total_cmp(&scores[a])).take(count)
}

/// Each class's probability, by what the model's last operators make the scores mean.
fn probabilities(scores: &[f32], meaning: Meaning) -> Vec<f64> {
    let scores = scores.iter().map(|&score| meaning.decode(score.into()));
    let could_be_probabilities = scores.clone().all(|score| (0.0..=1.001).contains(&score));
    match meaning.quantity {
        // Quantisation can round one to just over 1.
        Quantity::Probability => scores.map(|score| score.clamp(0.0, 1.0)).collect(),
        Quantity::LogProbability => scores.map(|score| score.exp().min(1.0)).collect(),
        Quantity::Exponential => normalise(scores),
        Quantity::Unknown if could_be_probabilities => scores.map(|score| score.min(1.0)).collect(),
        Quantity::Unknown | Quantity::Logit | Quantity::Class => {
            let highest = scores.clone().fold(f64::NEG_INFINITY, f64::max);
            normalise(scores.map(|score| (score - highest).exp()))
        }
    }
}

fn normalise(weights: impl Iterator<Item = f64> + Clone) -> Vec<f64> {
    let total: f64 = weights.clone().sum();
    weights.map(|weight| weight / total).collect()
}

/// The names of the classes, in the order of the scores.
pub struct Labels {
    path: PathBuf,
    names: Vec<String>,
}

impl Labels {
    /// Reads one name from each line that is not blank.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = fs::read(path).map_err(|cause| Error::read(path, cause))?;
        // A byte order mark switches the decoder to UTF-16, which is what PowerShell writes.
        let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
        // UTF-16 without that mark can be valid UTF-8, but is full of zeros.
        let is_wrong = |letter: char| letter == '\0' || is_malformed && letter == '\u{fffd}';
        if let Some(at) = text.find(is_wrong) {
            let line = text[..at].replace("\r\n", "\n").split(['\n', '\r']).count();
            let problem =
                format!("it is not UTF-8 or UTF-16 text at line {line}; save it as UTF-8");
            return Err(Error::read(path, problem));
        }
        let lines = text.trim_start_matches('\u{feff}').split(['\n', '\r']).map(str::trim);
        let names = lines.filter(|line| !line.is_empty());
        // A tab parts a class's code from its name in some lists.
        let names = names.map(|name| name.replace('\t', " ")).collect();
        Ok(Self { path: path.into(), names })
    }

    /// Lines on the likeliest classes, from the first output with a score for each label. It prefers
    /// probabilities to logits, since only the model knows whether a softmax or a sigmoid applies.
    pub fn top_classes(
        &self,
        outputs: &[Tensor],
        meanings: &[Meaning],
        count: usize,
    ) -> Result<Vec<String>> {
        let scores = |(tensor, &meaning)| Scores::of(tensor, meaning);
        let mut candidates: Vec<_> = outputs.iter().zip(meanings).filter_map(scores).collect();
        candidates.sort_by_key(|scores| scores.meaning.quantity != Quantity::Probability);
        let Some(scores) = candidates.iter().find(|s| s.classes == self.names.len()) else {
            let found = match candidates.first() {
                Some(scores) => format!("the model scores {} classes", scores.classes),
                None => "no output of the model is a vector of scores".to_owned(),
            };
            let (path, labels) = (self.path.display(), self.names.len());
            return Err(Error::Usage(format!("'{path}' has {labels} labels, but {found}")));
        };
        let mut lines = Vec::new();
        for (item, row) in scores.values.chunks(scores.classes).enumerate() {
            let item = if scores.is_one_row() { String::new() } else { format!("[{item}] ") };
            let probabilities = probabilities(row, scores.meaning);
            lines.extend(ranking(row, count).map(|class| {
                let percent = 100.0 * probabilities[class];
                format!("{item}{percent:6.2}%  {class:>5}  {}", self.names[class])
            }));
        }
        Ok(lines)
    }
}
