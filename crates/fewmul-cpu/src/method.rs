//! The kernels that a layer can have.

use fewmul_ir::ops::Statistic;

use crate::{
    geometry::{Geometry, merges_taps},
    kernels::{multiply::Panels, winograd::Tile},
    weights::Form,
};

/// The kernel of a convolution, a matrix product or a pooling.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Method {
    Direct {
        skips_padding: bool,
    },
    /// For pictures. With a tile, the columns are transformed.
    Planar(Option<Tile>),
    Winograd(Tile),
    Depthwise,
    Pool {
        statistic: Statistic,
        count_padding: bool,
    },
}

impl Method {
    /// Its Winograd tile, if it has one.
    pub fn tile(self) -> Option<Tile> {
        match self {
            Self::Winograd(tile) | Self::Planar(Some(tile)) => Some(tile),
            _ => None,
        }
    }

    /// The order that it reads weights in, if it has any.
    pub fn form(self) -> Option<Form> {
        match self {
            Self::Direct { .. } | Self::Planar(None) => Some(Form::Direct),
            Self::Winograd(tile) | Self::Planar(Some(tile)) => Some(Form::Winograd(tile)),
            Self::Depthwise => Some(Form::Depthwise),
            Self::Pool { .. } => None,
        }
    }

    /// Whether the pixels of its input must follow each other without gaps.
    pub fn needs_no_gaps(self, geometry: &Geometry) -> bool {
        matches!(self, Self::Direct { .. }) && merges_taps(geometry)
    }

    /// The name that `explain` shows.
    pub fn name(self, geometry: &Geometry) -> String {
        let name = match self {
            Self::Winograd(tile) => return tile.name(),
            Self::Planar(Some(_)) => "winograd-planar",
            Self::Planar(None) => "direct-planar",
            Self::Depthwise => "depthwise",
            Self::Pool { .. } => "pool",
            Self::Direct { .. } if geometry.transposed => "direct-transposed",
            Self::Direct { .. } if geometry.taps() == 1 => "direct-1x1",
            Self::Direct { .. } => "direct",
        };
        name.to_owned()
    }

    /// The size of its packed weights.
    pub fn weight_bytes(self, geometry: &Geometry, panels: Panels) -> usize {
        self.form().map_or(0, |form| form.size(geometry, panels) * size_of::<f32>())
    }

    /// The multiply-adds that it performs, not counting those in lanes that have no channel.
    pub fn multiplications(self, geometry: &Geometry) -> f64 {
        let windows =
            if geometry.transposed { geometry.input_pixels() } else { geometry.output_pixels() };
        let taps = windows as f64 * geometry.taps() as f64;
        let products = match self {
            Self::Direct { skips_padding: true } => taps * geometry.share_inside(),
            Self::Direct { .. } | Self::Planar(None) | Self::Depthwise => taps,
            Self::Winograd(tile) | Self::Planar(Some(tile)) => {
                tile.count(geometry) as f64 * (tile.points() * tile.slabs()) as f64
            }
            Self::Pool { .. } => 0.0,
        };
        products * (geometry.groups * geometry.channels * geometry.filters) as f64
    }
}
