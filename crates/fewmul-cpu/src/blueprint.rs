//! Builds the kernel that a [`Method`] names.

use fewmul_ir::ops::Statistic;

use crate::{
    geometry::Geometry,
    kernels::{
        Kernel,
        direct::{Direct, DirectPlan, Head},
        epilogue::Epilogue,
        multiply::Panels,
        planar::{Planar, PlanarPlan, Target},
        sliding::{Combine, Sliding},
        tasks::Split,
        unpacked::Unpacked,
        winograd::{Winograd, WinogradPlan},
    },
    method::Method,
    view::{Pixels, View},
};

/// A layer's kernel, apart from its operands.
#[derive(Clone, Copy, Debug)]
pub struct Blueprint {
    pub method: Method,
    pub geometry: Geometry,
    pub panels: Panels,
    /// Only the direct and the Winograd kernel are told how to cut up their work.
    pub split: Split,
    pub pools: bool,
}

impl Blueprint {
    /// The tasks that the threads share.
    pub fn tasks(&self) -> usize {
        match self.method {
            Method::Planar(_) | Method::Depthwise | Method::Pool { .. } => self.split.groups,
            _ => {
                self.split.groups
                    * self.geometry.phases()
                    * self.geometry.groups
                    * self.panels.count
            }
        }
    }

    /// The floats that each worker needs.
    pub fn scratch(&self) -> usize {
        let Self { method, geometry, panels, split, pools } = *self;
        match method {
            Method::Direct { skips_padding } => {
                DirectPlan::new(geometry, panels.widest(), split, skips_padding).scratch()
            }
            Method::Winograd(tile) => {
                WinogradPlan::new(geometry, panels, tile, split, pools).scratch()
            }
            Method::Planar(tile) => PlanarPlan::new(geometry, tile).scratch(panels),
            Method::Depthwise | Method::Pool { .. } => Sliding::scratch_for(&geometry),
        }
    }

    /// All but pooling have weights, and those with a tile have them unpacked too. All but
    /// [`Method::Planar`] need the channels last.
    pub fn kernel(
        &self,
        input: View,
        weights: Option<View>,
        unpacked: Option<Unpacked>,
        epilogue: Epilogue,
    ) -> Box<dyn Kernel> {
        let Self { method, geometry, panels, split, pools } = *self;
        let weights = || weights.expect("the layer has weights");
        let combine = match method {
            Method::Direct { skips_padding } => {
                let plan = DirectPlan::new(geometry, panels.widest(), split, skips_padding);
                return Box::new(Direct::new(
                    plan,
                    Pixels::new(input),
                    vec![Head { panels, weights: weights(), epilogue }],
                ));
            }
            Method::Winograd(tile) => {
                let plan = WinogradPlan::new(geometry, panels, tile, split, pools);
                let (input, unpacked) =
                    (Pixels::new(input), unpacked.expect("the layer has a tile"));
                return Box::new(Winograd::new(plan, input, weights(), unpacked, epilogue));
            }
            Method::Planar(tile) => {
                return Box::new(Planar::new(
                    PlanarPlan::new(geometry, tile),
                    panels,
                    input,
                    (weights(), unpacked),
                    Target::Floats(epilogue),
                ));
            }
            Method::Depthwise => Combine::Filter(weights()),
            Method::Pool { statistic: Statistic::Max, .. } => Combine::Max,
            Method::Pool { statistic: Statistic::Mean, count_padding } => {
                Combine::Mean { count_padding }
            }
            Method::Pool { .. } => Combine::Sum,
        };
        Box::new(Sliding::new(geometry, Pixels::new(input), combine, epilogue))
    }
}
