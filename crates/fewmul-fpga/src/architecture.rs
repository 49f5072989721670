//! The sizes of an accelerator, which the compiler, the simulator and the hardware all follow.

use std::fmt;

use serde::{Deserialize, Serialize};
use toml::{Table, Value};

use crate::isa::{Core, MOST_BURSTS, VERSION};

const PRESETS: [(&str, &str); 4] = [
    ("k26", include_str!("../presets/k26.toml")),
    ("zu2", include_str!("../presets/zu2.toml")),
    ("zu9", include_str!("../presets/zu9.toml")),
    ("ecp5", include_str!("../presets/ecp5.toml")),
];

/// The largest buffer in which every address and pitch fits its field.
const MOST_WORDS: usize = 1 << 19;

/// What is wrong with an architecture file.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ArchitectureError(String);

/// An accelerator's array, buffers, clock and memory. The default is the K26's.
#[derive(Clone, Debug, PartialEq)]
pub struct Architecture(File);

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct File {
    name: String,
    cores: usize,
    clock_mhz: f64,
    array: Array,
    buffers: Buffers,
    memory: Memory,
    fabric: Fabric,
}

/// What the hardware is built from. No program depends on it.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Fabric {
    pub packs_products: bool,
    pub uram: bool,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Array {
    pixels: usize,
    channels: usize,
    lanes: usize,
}

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
struct Buffers {
    feature_bytes: usize,
    weight_bytes: usize,
    bias_bytes: usize,
}

/// The model of the DDR.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Memory {
    pub bytes_per_cycle: usize,
    /// The cycles from a read's address to its first word, and from a write's last word to its answer.
    pub latency: usize,
    pub bursts: usize,
}

impl Default for Architecture {
    fn default() -> Self {
        Self::preset("k26").expect("it is a preset")
    }
}

impl Architecture {
    /// The names that [`Self::preset`] knows.
    pub fn presets() -> impl Iterator<Item = &'static str> {
        PRESETS.into_iter().map(|(name, _)| name)
    }

    /// One of those that come with fewmul.
    pub fn preset(name: &str) -> Option<Self> {
        let (_, text) = PRESETS.iter().find(|(own, _)| own.eq_ignore_ascii_case(name))?;
        Some(Self::from_toml(text).expect("the presets are valid"))
    }

    /// Reads the text of an architecture file.
    pub fn from_toml(text: &str) -> Result<Self, ArchitectureError> {
        let refuse = |error: toml::de::Error| ArchitectureError(error.to_string().trim().into());
        let mut table: Table = PRESETS[0].1.parse().map_err(refuse)?;
        table.insert("name".to_owned(), "custom".into());
        let given: Table = text.trim_start_matches('\u{feff}').parse().map_err(refuse)?;
        let has_lanes = given.get("array").is_some_and(|array| array.get("lanes").is_some());
        for (key, value) in given {
            match (table.get_mut(&key), value) {
                (Some(Value::Table(usual)), Value::Table(given)) => usual.extend(given),
                (_, value) => _ = table.insert(key, value),
            }
        }
        let mut file: File = table.try_into().map_err(refuse)?;
        let Array { pixels, channels, lanes } = &mut file.array;
        if !has_lanes {
            *lanes = pixels.saturating_mul(*channels).min(*lanes);
        }
        file.check().map_err(ArchitectureError)?;
        Ok(Self(file))
    }

    /// The text of a file that has every value.
    pub fn to_toml(&self) -> String {
        toml::to_string(&self.0).expect("TOML holds every value that it has given")
    }

    /// What its file calls it.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The clock that is assumed.
    pub fn clock_hertz(&self) -> f64 {
        self.0.clock_mhz * 1e6
    }

    /// The multiply-adds that all its arrays can do in a cycle.
    pub fn macs_per_cycle(&self) -> usize {
        self.0.cores * self.0.array.pixels * self.0.array.channels.pow(2)
    }

    /// The cap on the DDR's traffic.
    pub fn ddr_bytes_per_cycle(&self) -> usize {
        self.0.memory.bytes_per_cycle
    }

    pub(crate) fn fabric(&self) -> Fabric {
        self.0.fabric
    }

    /// How many cores there are.
    pub fn cores(&self) -> usize {
        self.0.cores
    }

    pub(crate) fn memory(&self) -> Memory {
        self.0.memory
    }

    pub(crate) fn core(&self) -> Core {
        let File { array: Array { pixels, channels, lanes }, ref buffers, .. } = self.0;
        Core {
            version: VERSION,
            pixels,
            channels,
            lanes,
            feature_words: buffers.feature_bytes / channels,
            weight_words: buffers.weight_bytes / channels,
            bias_words: buffers.bias_bytes / channels,
        }
    }
}

/// Fails unless the hardware can be built with such an array.
pub(crate) fn check_array(pixels: usize, channels: usize, lanes: usize) -> Result<(), String> {
    let power = |key: &str, value: usize, least: usize, most: usize| {
        let fits = value.is_power_of_two() && (least..=most).contains(&value);
        fits.then_some(()).ok_or_else(|| {
            format!("{key} is {value}, but must be a power of two from {least} to {most}")
        })
    };
    power("pixels", pixels, 2, 16)?;
    power("channels", channels, 4, 32)?;
    power("lanes", lanes, channels, pixels * channels)
}

impl File {
    fn check(&self) -> Result<(), String> {
        let Array { pixels, channels, lanes } = self.array;
        let within = |key: &str, value: usize, least: usize, most: usize, unit: usize| {
            if (least..=most).contains(&value) && value.is_multiple_of(unit) {
                return Ok(());
            }
            let multiple = if unit > 1 { format!("a multiple of {unit} ") } else { String::new() };
            Err(format!("{key} is {value}, but must be {multiple}from {least} to {most}"))
        };
        within("cores", self.cores, 1, 8, 1)?;
        if !(1.0..=1e4).contains(&self.clock_mhz) {
            return Err(format!("clock_mhz is {}, but must be from 1 to 10000", self.clock_mhz));
        }
        check_array(pixels, channels, lanes).map_err(|problem| format!("array.{problem}"))?;
        let Buffers { feature_bytes, weight_bytes, bias_bytes } = self.buffers;
        // A buffer has a whole number of rows of its banks.
        for (key, bytes, row) in [
            ("buffers.feature_bytes", feature_bytes, 2 * pixels * channels),
            ("buffers.weight_bytes", weight_bytes, channels * channels),
            ("buffers.bias_bytes", bias_bytes, Core::BIAS_WORDS * channels),
        ] {
            within(key, bytes, 4 * row, MOST_WORDS * channels, row)?;
        }
        within("memory.bytes_per_cycle", self.memory.bytes_per_cycle, 1, 1024, 1)?;
        within("memory.latency", self.memory.latency, 1, 4096, 1)?;
        within("memory.bursts", self.memory.bursts, 1, MOST_BURSTS, 1)
    }
}

impl fmt::Display for Architecture {
    /// All that a compiler's choices depend on.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let File { name, cores, array, buffers, memory, .. } = &self.0;
        let Array { pixels, channels, lanes } = array;
        let sizes = [buffers.feature_bytes, buffers.weight_bytes, buffers.bias_bytes];
        let [features, weights, biases] = sizes.map(|bytes| bytes as f64 / 1024.0);
        let count = if *cores > 1 { format!("{cores} cores of ") } else { String::new() };
        write!(f, "{name}: {count}{pixels}x{channels}x{channels}, {lanes} lanes, ")?;
        write!(f, "{features}+{weights}+{biases} KiB, ")?;
        let Memory { bytes_per_cycle, latency, bursts } = memory;
        write!(f, "DDR {bytes_per_cycle} B/cycle after {latency} cycles, {bursts} bursts")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_presets_have_their_arrays() {
        let macs = Architecture::presets().map(|name| Architecture::preset(name).unwrap());
        assert!(macs.map(|own| own.macs_per_cycle()).eq([2048, 256, 4096, 64]));
    }

    #[test]
    fn a_file_changes_only_what_it_names() {
        let own =
            Architecture::from_toml("clock_mhz = 187.5\n[memory]\nbytes_per_cycle = 8").unwrap();
        assert_eq!((own.name(), own.core()), ("custom", Architecture::default().core()));
        assert_eq!(own.memory(), Memory { bytes_per_cycle: 8, latency: 64, bursts: 8 });
    }

    #[test]
    fn a_refusal_names_the_key() {
        for (text, expected) in [
            ("[array]\nchannels = 12", "array.channels is 12"),
            ("[array]\npixel = 4", "unknown field `pixel`"),
            ("[buffers]\nbias_bytes = 0", "buffers.bias_bytes is 0"),
            ("cores = -1", "cores"),
            ("clock_mhz = nan", "clock_mhz"),
            ("array = 3", "array"),
            ("\n[array", "line 2"),
        ] {
            let message = Architecture::from_toml(text).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
