//! How pictures are resized and normalised: by the flags, else the model's metadata, else defaults.

use std::{collections::BTreeMap, sync::Once};

use clap::ValueEnum;
use fewmul::DType;
use itertools::Itertools;

use super::Descriptor;
use crate::{Error, Result, console};

const KEY_PREFIX: &str = "fewmul.";

/// What may follow that prefix in a model's metadata.
const KEYS: [&str; 8] =
    ["divisor", "mean", "std", "channels", "fit", "crop_fraction", "filter", "output"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ChannelOrder {
    Rgb,
    Bgr,
}

impl ChannelOrder {
    /// Which of red, green and blue the model's `channel` is, and the other way round.
    pub(super) fn swap(self, channel: usize) -> usize {
        if self == Self::Bgr { 2 - channel } else { channel }
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Fit {
    Stretch,
    Crop,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Filter {
    Bilinear,
    Bicubic,
}

/// A number for each channel, in the order that the model sees them.
type PerChannel = [f32; 3];

#[derive(clap::Args, Default, PartialEq)]
#[command(next_help_heading = "Pictures (each flag overrides the model's metadata fewmul.FLAG)")]
pub struct PreprocessingFlags {
    /// Divide pixels, which run from 0 to 255, by this [default: 255, or 1 for a uint8 input]
    #[arg(long, value_name = "X", value_parser = parse_positive)]
    divisor: Option<f32>,
    /// Then subtract this: one number, or three [default: 0]
    #[arg(long, value_name = "X[,X,X]", value_parser = parse_mean, allow_hyphen_values = true)]
    mean: Option<PerChannel>,
    /// Then divide by this: one number, or three [default: 1]
    #[arg(long, value_name = "X[,X,X]", value_parser = parse_std)]
    std: Option<PerChannel>,
    /// The order of the model's channels [default: rgb]
    #[arg(long, value_name = "ORDER", ignore_case = true)]
    channels: Option<ChannelOrder>,
    /// How a picture is brought to the model's size [default: stretch]
    #[arg(long, ignore_case = true)]
    fit: Option<Fit>,
    /// Resize to the model's size divided by this, then crop the centre [default: 1]
    #[arg(long, alias = "crop_fraction", value_name = "X", value_parser = parse_fraction)]
    crop_fraction: Option<f64>,
    /// The filter to resize with [default: bilinear]
    #[arg(long, ignore_case = true)]
    filter: Option<Filter>,
}

/// Each flag's name, and whether it is given.
type GivenFlags = [(&'static str, bool); 7];

impl PreprocessingFlags {
    /// Which flags are given. [`Preprocessing::check`] relies on the last three being for resizing.
    pub fn given(&self) -> GivenFlags {
        [
            ("--divisor", self.divisor.is_some()),
            ("--mean", self.mean.is_some()),
            ("--std", self.std.is_some()),
            ("--channels", self.channels.is_some()),
            ("--fit", self.fit.is_some()),
            ("--crop-fraction", self.crop_fraction.is_some()),
            ("--filter", self.filter.is_some()),
        ]
    }
}

pub struct Preprocessing {
    pub given: GivenFlags,
    /// With `None`, it is 1 for a uint8 input and 255 for any other.
    divisor: Option<f32>,
    mean: PerChannel,
    std: PerChannel,
    pub(super) channels: ChannelOrder,
    /// The share of the resized picture that a centre crop keeps. `None` stretches it instead.
    pub(super) crop_fraction: Option<f64>,
    pub(super) filter: Filter,
    /// Guards the note on the defaults. It is `None` if a flag or the metadata says anything.
    announcement: Option<Once>,
}

impl Preprocessing {
    pub fn new(flags: &PreprocessingFlags, metadata: &BTreeMap<String, String>) -> Result<Self> {
        // A fraction implies a crop. Only `--fit` overrules the flag's, and any fit the metadata's.
        let fit_flag = flags.fit.or(flags.crop_fraction.map(|_| Fit::Crop));
        let fraction = setting(flags.crop_fraction, metadata, "crop_fraction", parse_fraction)?;
        let crop_fraction = match setting(fit_flag, metadata, "fit", parse_choice)? {
            Some(Fit::Stretch) => None,
            Some(Fit::Crop) => fraction.or(Some(1.0)),
            None => fraction,
        };
        let is_overruled = flags.crop_fraction.is_some() && flags.fit == Some(Fit::Stretch);
        console::note_ignored(&[("--crop-fraction", is_overruled)], "with --fit stretch");
        let keys = metadata.keys().filter_map(|key| key.strip_prefix(KEY_PREFIX));
        let (known, unknown): (Vec<_>, Vec<_>) = keys.partition(|key| KEYS.contains(key));
        for key in unknown {
            console::note_once(format_args!(
                "the model's metadata {KEY_PREFIX}{key} is not used; the known keys end in {}",
                KEYS.join(", ")
            ));
        }
        let all_defaults = *flags == PreprocessingFlags::default() && known.is_empty();
        Ok(Self {
            given: flags.given(),
            divisor: setting(flags.divisor, metadata, "divisor", parse_positive)?,
            mean: setting(flags.mean, metadata, "mean", parse_mean)?.unwrap_or([0.0; 3]),
            std: setting(flags.std, metadata, "std", parse_std)?.unwrap_or([1.0; 3]),
            channels: setting(flags.channels, metadata, "channels", parse_choice)?
                .unwrap_or(ChannelOrder::Rgb),
            filter: setting(flags.filter, metadata, "filter", parse_choice)?
                .unwrap_or(Filter::Bilinear),
            crop_fraction,
            announcement: all_defaults.then(Once::new),
        })
    }

    /// Notes once that the defaults apply, since a wrong normalisation gives a plausible answer.
    pub fn announce_defaults(&self, descriptor: &Descriptor) {
        // A model that takes bytes does its own normalising.
        if let Some(once) = self.announcement.as_ref().filter(|_| descriptor.dtype != DType::U8) {
            once.call_once(|| {
                console::note(
                    "note: the model does not say how to prepare pictures; \
                     using --divisor 255 --mean 0 --std 1 --channels rgb --fit stretch",
                );
            });
        }
    }

    /// Whether the mean and std fit the channels: a grey picture cannot have one for each colour.
    pub(super) fn suits(&self, descriptor: &Descriptor) -> bool {
        descriptor.channels == 3 || (self.mean == [self.mean[0]; 3] && self.std == [self.std[0]; 3])
    }

    /// Fails if the mean and std do not suit this input, and notes the flags that it has no use for.
    pub fn check(&self, descriptor: &Descriptor) -> Result<()> {
        let [.., fit, crop_fraction, filter] = self.given;
        if !descriptor.is_resized {
            let why = "where a picture goes in whole; add --shape to resize it";
            console::note_ignored(&[fit, crop_fraction, filter], why);
        }
        let problem = "the model takes one channel, so the mean and std must be one number each";
        if self.suits(descriptor) { Ok(()) } else { Err(Error::Usage(problem.to_owned())) }
    }

    fn divisor(&self, descriptor: &Descriptor) -> f32 {
        self.divisor.unwrap_or(if descriptor.dtype == DType::U8 { 1.0 } else { 255.0 })
    }

    /// From a level between 0 and 255 to what the model sees.
    pub(super) fn normalise(&self, level: f32, channel: usize, descriptor: &Descriptor) -> f32 {
        (level / self.divisor(descriptor) - self.mean[channel]) / self.std[channel]
    }

    pub(super) fn denormalise(&self, value: f32, channel: usize, descriptor: &Descriptor) -> f32 {
        (value * self.std[channel] + self.mean[channel]) * self.divisor(descriptor)
    }
}

/// The flag if it is given, and otherwise the metadata `fewmul.{name}`.
pub fn setting<T>(
    flag: Option<T>,
    metadata: &BTreeMap<String, String>,
    name: &str,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<Option<T>> {
    let key = format!("{KEY_PREFIX}{name}");
    match (flag, metadata.get(&key)) {
        (None, Some(value)) => parse(value.trim()).map(Some).map_err(|cause| {
            Error::Failed(format!("the model's metadata has {key}='{value}': {cause}"))
        }),
        (flag, _) => Ok(flag),
    }
}

/// Parses a metadata value as clap parses the flag's.
pub fn parse_choice<T: ValueEnum>(text: &str) -> Result<T, String> {
    T::from_str(text, true).map_err(|_| {
        let values = T::value_variants().iter().filter_map(T::to_possible_value);
        format!("expected {}", values.map(|value| value.get_name().to_owned()).join(" or "))
    })
}

fn parse_finite(text: &str) -> Result<f32, String> {
    let number = text.trim().parse().ok().filter(|number: &f32| number.is_finite());
    number.ok_or_else(|| format!("'{text}' is not a number"))
}

fn parse_positive(text: &str) -> Result<f32, String> {
    let number = parse_finite(text)?;
    if number > 0.0 { Ok(number) } else { Err(format!("'{text}' is not above 0")) }
}

fn parse_fraction(text: &str) -> Result<f64, String> {
    let fraction = text.parse().ok().filter(|fraction| (0.01..=1.0).contains(fraction));
    fraction.ok_or_else(|| "expected a number from 0.01 to 1".to_owned())
}

fn parse_mean(text: &str) -> Result<PerChannel, String> {
    per_channel(text.split(',').map(parse_finite).collect::<Result<_, _>>()?)
}

fn parse_std(text: &str) -> Result<PerChannel, String> {
    per_channel(text.split(',').map(parse_positive).collect::<Result<_, _>>()?)
}

fn per_channel(numbers: Vec<f32>) -> Result<PerChannel, String> {
    match numbers[..] {
        [all] => Ok([all; 3]),
        [first, second, third] => Ok([first, second, third]),
        _ => Err("expected one number, or three with commas between".to_owned()),
    }
}
