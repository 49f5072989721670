//! Which kernels give a convolution's or a matrix product's result, and accurately enough.

use fewmul_compiler::Alternative;

use crate::{
    geometry::{Geometry, merges_taps},
    kernels::{planar::PlanarPlan, winograd::Tile},
    method::Method,
};

/// The expected error that a layer may have. It leaves a margin to the promised 2e-5.
const ERROR_BUDGET: f64 = 1.2e-5;
/// With fewer of its taps inside the map, a direct layer looks out for those in the padding.
const MOSTLY_INSIDE: f64 = 0.85;

/// The methods for a layer whose maps have `rank` axes. The first is no Winograd kernel, and those
/// that do not suit are `declined`. `is_finite` scans the weights, or gives `None` if they are not
/// constant.
pub fn methods(
    geometry: &Geometry,
    rank: usize,
    is_finite: impl Fn() -> Option<bool>,
    declined: &mut Vec<Alternative>,
) -> Vec<Method> {
    // Leaving out the padding would hide that its zeros, times an infinite weight, are NaN.
    if geometry.is_depthwise() && is_finite() != Some(false) {
        return vec![Method::Depthwise];
    }
    let is_filter = !geometry.transposed && geometry.taps() > 1;
    let skips_padding = is_filter
        && !merges_taps(geometry)
        && geometry.share_inside() < MOSTLY_INSIDE
        && is_finite() == Some(true);
    let is_picture = rank == 4 && PlanarPlan::suits(geometry);
    let mut methods =
        vec![if is_picture { Method::Planar(None) } else { Method::Direct { skips_padding } }];
    if is_filter {
        methods.extend(winograd(geometry, is_picture, declined));
    }
    methods
}

/// The Winograd kernels that apply to a convolution and are accurate enough. The others are `declined`.
fn winograd(geometry: &Geometry, is_picture: bool, declined: &mut Vec<Alternative>) -> Vec<Method> {
    let column = Tile::column(geometry).filter(|_| is_picture);
    let (mut methods, tiles) =
        (Vec::from_iter(column.map(|tile| Method::Planar(Some(tile)))), Tile::all(geometry));
    if let Some(reason) = obstacle(geometry, &tiles) {
        declined.push(Alternative::new("winograd", reason));
        return methods;
    }
    for tile in tiles {
        match inaccuracy(geometry, &tile) {
            Some(reason) => declined.push(Alternative::new(tile.name(), reason)),
            None => methods.push(Method::Winograd(tile)),
        }
    }
    methods
}

/// Why no Winograd kernel applies to a layer that has these tiles.
fn obstacle(geometry: &Geometry, tiles: &[Tile]) -> Option<&'static str> {
    match tiles.first() {
        None => Some("neighbouring outputs share no inputs along the last two axes"),
        Some(tile) if geometry.groups > 1 && tile.slabs() > 1 => {
            Some("with groups, it needs a stride of 1 and a short filter on two axes at most")
        }
        Some(tile)
            if tile
                .sides
                .iter()
                .zip(&geometry.axes)
                .any(|(side, axis)| side.taps == 2 && axis.stride > 1) =>
        {
            Some("the phases of its stride have two taps, which is too few to gain")
        }
        Some(_) => None,
    }
}

/// Why this tile would lose too many digits.
fn inaccuracy(geometry: &Geometry, tile: &Tile) -> Option<String> {
    let error = tile.expected_error(geometry.channels);
    (error > ERROR_BUDGET).then(|| format!("its rounding error would be about {error:.1e}"))
}
