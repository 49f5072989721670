//! The gradients of the weights and of the bias.

use fewmul_ir::ops::Statistic;
use fewmul_winograd::winrs::{self, Extent, Region, Unit};

use super::Lowering;
use crate::{
    cost,
    geometry::Geometry,
    kernels::{
        TASK_ELEMENTS,
        gradient::{self, AddBuckets, DepthwiseGradient, FilterGradient},
        lanes::{LaneOp, Lanes},
    },
    view::{Layout, Pixels, View},
};

impl Lowering<'_> {
    pub(super) fn backward_filter(&mut self, input: &View, gradient: &View, result: &View) {
        let geometry = self.geometry(input, gradient);
        let maps = [input, gradient].map(|map| Pixels::new(self.channels_last(map, false)));
        let (buckets, [size, count], strides) = match geometry.is_depthwise() {
            true => self.depthwise(geometry, maps),
            false => self.winrs(geometry, maps),
        };
        if count > 1 {
            self.builder.emit(Box::new(AddBuckets::new(buckets.clone(), size, count)));
        }
        let shape = [geometry.groups, geometry.filters, geometry.channels, geometry.taps()];
        let total = View {
            shape: shape.to_vec(),
            strides: strides.map(|s| s as isize).to_vec(),
            ..buckets
        };
        self.builder
            .copy(&total, &result.reshape(&shape).expect("the taps lie evenly in both layouts"));
    }

    /// The buckets, their size and number, and the strides of a group, a filter, a channel and a tap.
    fn winrs(
        &mut self,
        geometry: Geometry,
        [input, gradient]: [Pixels; 2],
    ) -> (View, [usize; 2], [usize; 4]) {
        let machine = &self.cpu.machine;
        let layout = gradient::Layout::new(
            geometry,
            machine.panels(&geometry),
            machine.threads,
            machine.private_cache as usize,
        );
        let extents = [1, 2].map(|i| geometry.axes[i]).map(|axis| Extent {
            outputs: axis.windows,
            kernel: axis.kernel,
            stride: axis.stride,
            dilation: axis.dilation,
        });
        let regions = winrs::regions(extents, self.request.nesting, |region| {
            cost::gradient::cycles(machine, &layout, region)
        });
        self.report.algorithm = name(&regions);

        let (size, tap) = (layout.bucket_size(), layout.panels.padded());
        let buckets = self.workspace(layout.segments * size);
        let kernel = FilterGradient::new(layout, regions, input, gradient, buckets.clone());
        let count = kernel.segments();
        self.report.tasks = kernel.tasks();
        self.builder.emit(Box::new(kernel));
        (buckets, [size, count], [size / geometry.groups, 1, geometry.taps() * tap, tap])
    }

    /// As [`Self::winrs`].
    fn depthwise(
        &mut self,
        geometry: Geometry,
        [input, gradient]: [Pixels; 2],
    ) -> (View, [usize; 2], [usize; 4]) {
        let (machine, size) = (&self.cpu.machine, geometry.taps() * geometry.groups);
        let count = winrs::segments(
            machine.threads,
            size * size_of::<f32>(),
            machine.private_cache as usize / 2,
        );
        let buckets = self.workspace(count * size);
        self.builder.emit(Box::new(DepthwiseGradient::new(
            geometry,
            input,
            gradient,
            buckets.clone(),
            count,
        )));
        (self.report.algorithm, self.report.tasks) = ("depthwise".to_owned(), count);
        (buckets, [size, count], [1, 1, 1, geometry.groups])
    }

    pub(super) fn backward_bias(&mut self, gradient: &View, result: &View) {
        let filters = gradient.shape[1];
        let order: Vec<_> = [1, 0].into_iter().chain(2..gradient.shape.len()).collect();
        let as_lanes =
            |map: &View| map.permute(&order).reshape(&[filters, map.elements() / filters]);
        let lanes = as_lanes(gradient).or_else(|| as_lanes(&self.channels_last(gradient, false)));
        let totals = View::dense(result.buffer, &[filters, 1], Layout::Plain);
        self.builder.emit(Box::new(Lanes::new(
            LaneOp::Reduce(Statistic::Sum),
            lanes.expect("pixels lie evenly"),
            totals,
        )));
        (self.report.algorithm, self.report.tasks) =
            ("reduce".to_owned(), gradient.elements().div_ceil(TASK_ELEMENTS).min(filters));
    }
}

/// Such as `winograd-f(3x3,6x6)+f(3x3,6x2)`: the taps and the outputs of each region's units.
fn name(regions: &[Region]) -> String {
    let describe = |region: &Region| match region.sides.each_ref().map(|side| side.unit) {
        [Unit::DIRECT, Unit::DIRECT] => "direct".to_owned(),
        [Unit::DIRECT, row] => format!("f({},{})", row.taps, row.length()),
        [column, row] => {
            format!("f({}x{},{}x{})", column.taps, row.taps, column.length(), row.length())
        }
    };
    let names = Vec::from_iter(regions.iter().map(describe)).join("+");
    if regions.iter().any(|region| region.points() > 1) {
        format!("winograd-{names}")
    } else {
        "direct".to_owned()
    }
}
