//! The gradients of the weights and of the bias.

use fewmul_compiler::{
    geometry::Geometry,
    lowering::Emit,
    view::{Layout, View},
};
use fewmul_ir::ops::Statistic;
use fewmul_winograd::winrs::{self, Extent, Region, Unit};

use super::{
    PassBuilder,
    cost::cycles,
    is_readable,
    kernels::{AddBuckets, DepthwiseGradient, FilterGradient, GradientPlan},
    slices::Slice,
};
use crate::{
    conv::direct::merges_taps,
    ops::{Reduction, ReductionOp},
    runtime::{NhwcView, TASK_ELEMENTS},
};

/// The floats of a slice for each thread. That is a few K blocks of tiles, and stays in a cache.
const SLICE_FLOATS: usize = 320 << 10;

/// The partial sums of a filter's gradient.
struct Buckets {
    all: View,
    size: usize,
    /// The strides of a group, a filter, a channel and a tap.
    strides: [usize; 4],
    /// How many have a sum so far.
    started: usize,
}

/// The regions that have been chosen, by the batch and the last two axes. Most slices are alike.
type Chosen = Vec<((usize, [Extent; 2]), Vec<Region>)>;

impl PassBuilder<'_> {
    pub(super) fn backward_filter(&mut self, input: &View, gradient: &View, result: &View) {
        let geometry = self.geometry(input, gradient);
        let (mut buckets, mut chosen) = (self.buckets(geometry), Chosen::new());
        let needs_no_gaps = [merges_taps(&geometry), false];
        let whole =
            Slice { maps: [input.clone(), gradient.clone()], axes: self.request.axes.to_vec() };
        let needs_copy = |i: usize, map: &View| !is_readable(map, needs_no_gaps[i]);
        // Each slice passes over the buckets, so a large filter needs large ones.
        let floats = (SLICE_FLOATS * self.cpu.machine.threads).max(2 * buckets.size);
        let is_sliced = needs_copy(0, input) || needs_copy(1, gradient);
        let slices = if is_sliced { whole.cut(floats) } else { vec![whole] };
        let copies = [0, 1].map(|i| {
            let maps = slices.iter().map(|slice| &slice.maps[i]);
            let floats = maps.filter(|map| needs_copy(i, map)).map(View::elements).max()?;
            Some(self.room_for_copy(&[floats]).buffer)
        });
        for Slice { maps, axes } in &slices {
            let geometry = Geometry::new(&maps[0].shape, &maps[1].shape, geometry.groups, axes);
            let maps = [0, 1].map(|i| match copies[i].filter(|_| needs_copy(i, &maps[i])) {
                Some(buffer) => {
                    let copy = View::dense(buffer, &maps[i].shape, Layout::Nhwc);
                    self.builder.copy(&maps[i], &copy);
                    NhwcView::new(copy)
                }
                None => NhwcView::new(maps[i].clone()),
            });
            match geometry.is_depthwise() {
                true => self.depthwise(geometry, maps, &mut buckets),
                false => self.winrs(geometry, maps, &mut buckets, &mut chosen),
            }
        }

        let Buckets { all, size, strides, started } = buckets;
        if started > 1 {
            self.builder.emit(AddBuckets::new(all.clone(), size, started));
        }
        let shape = geometry.filter_shape();
        let total =
            View { shape: shape.to_vec(), strides: strides.map(|s| s as isize).to_vec(), ..all };
        self.builder
            .copy(&total, &result.reshape(&shape).expect("the taps lie evenly in both layouts"));
    }

    fn buckets(&mut self, geometry: Geometry) -> Buckets {
        let (count, size, strides) = if geometry.is_depthwise() {
            let (machine, size) = (&self.cpu.machine, geometry.taps() * geometry.groups);
            let (bytes, cache) = (size * size_of::<f32>(), machine.private_cache as usize);
            let count = winrs::segments(machine.threads, 1, bytes, cache / 2);
            (count, size, [1, 1, 1, geometry.groups])
        } else {
            let plan = GradientPlan::new(geometry, &self.cpu.machine, self.request.channels_last);
            let (size, [tap, channel]) = (plan.bucket_size(), plan.strides);
            (plan.segments, size, [size / geometry.groups, 1, channel, tap])
        };
        Buckets { all: self.workspace(count * size), size, strides, started: 0 }
    }

    fn winrs(
        &mut self,
        geometry: Geometry,
        maps: [NhwcView; 2],
        buckets: &mut Buckets,
        chosen: &mut Chosen,
    ) {
        let plan = GradientPlan::new(geometry, &self.cpu.machine, self.request.channels_last);
        let extents = [1, 2].map(|i| geometry.axes[i]).map(|axis| Extent {
            outputs: axis.windows,
            kernel: axis.kernel,
            stride: axis.stride,
            dilation: axis.dilation,
            longest_unit: usize::MAX,
        });
        let key = (geometry.batch * geometry.axes[0].windows, extents);
        let at = chosen.iter().position(|(known, _)| *known == key).unwrap_or_else(|| {
            let cost = |region: &Region| cycles(&plan, region);
            chosen.push((key, winrs::regions(extents, self.request.nesting, cost)));
            chosen.len() - 1
        });
        let regions = chosen[at].1.clone();
        let kernel = FilterGradient::new(plan, regions, maps, buckets.all.clone(), buckets.started);
        // The first slice is the largest.
        if buckets.started == 0 {
            (self.report.algorithm, self.report.tasks) = (name(&chosen[at].1), kernel.tasks());
        }
        buckets.started = buckets.started.max(kernel.segments());
        self.builder.emit(kernel);
    }

    fn depthwise(&mut self, geometry: Geometry, maps: [NhwcView; 2], buckets: &mut Buckets) {
        let kernel =
            DepthwiseGradient::new(geometry, maps, buckets.all.clone(), buckets.started == 0);
        buckets.started = buckets.all.elements() / buckets.size;
        (self.report.algorithm, self.report.tasks) = ("depthwise".to_owned(), buckets.started);
        self.builder.emit(kernel);
    }

    pub(super) fn backward_bias(&mut self, gradient: &View, result: &View) {
        let (filters, sum) = (gradient.shape[1], ReductionOp::Reduce(Statistic::Sum));
        let order: Vec<_> = [1, 0].into_iter().chain(2..gradient.shape.len()).collect();
        let as_fibers =
            |map: &View| map.permute(&order).reshape(&[filters, map.elements() / filters]);
        let fibers = as_fibers(gradient).or_else(|| {
            // An NCHW feature map is summed plane by plane first.
            let planes = gradient.shape[0] * filters;
            let rows = self.builder.reshape(gradient, &[planes, gradient.elements() / planes]);
            self.report.copy_bytes +=
                usize::from(rows.buffer != gradient.buffer) * self.bytes_of(&rows);
            let sums = self.workspace(planes);
            self.builder.emit(Reduction::new(sum, rows, sums.reshape(&[planes, 1])?));
            Some(sums.reshape(&[gradient.shape[0], filters])?.permute(&[1, 0]))
        });
        let totals = View::dense(result.buffer, &[filters, 1], Layout::Nchw);
        let fibers = fibers.expect("a plain view takes any shape");
        self.builder.emit(Reduction::new(sum, fibers, totals));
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
    let is_winograd = regions.iter().any(|region| region.points() > 1);
    if is_winograd { format!("winograd-{names}") } else { "direct".to_owned() }
}
