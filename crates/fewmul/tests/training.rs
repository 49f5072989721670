//! The training passes, against sums in float64 on seeded zero-mean data.

use fewmul::{
    DType, Options, Tensor,
    training::{Array, Convolution, Layout, Nesting, PassReport, Target, Trainer},
};

/// A tensor in row-major order.
#[derive(Debug)]
struct Plain {
    shape: Vec<usize>,
    values: Vec<f32>,
}

impl Plain {
    fn sample(shape: &[usize], seed: u64) -> Self {
        let values = Tensor::sample(DType::F32, shape, seed).unwrap().into_values().unwrap();
        Self { shape: shape.to_vec(), values }
    }

    fn stored(&self, layout: Layout) -> Vec<f32> {
        let mut stored = vec![0.0; self.values.len()];
        places(&self.shape, layout).zip(&self.values).for_each(|(at, &value)| stored[at] = value);
        stored
    }
}

fn unravel(mut index: usize, shape: &[usize]) -> Vec<usize> {
    let mut at = vec![0; shape.len()];
    for (i, &size) in at.iter_mut().zip(shape).rev() {
        (*i, index) = (index % size, index / size);
    }
    at
}

/// Where each element lies, in row-major order.
fn places(shape: &[usize], layout: Layout) -> impl Iterator<Item = usize> {
    let strides = layout.strides(shape);
    (0..shape.iter().product()).map(move |index| {
        unravel(index, shape).iter().zip(&strides).map(|(&i, &stride)| i * stride as usize).sum()
    })
}

/// The output and the gradients of the input, the weights and the bias.
fn expected(conv: &Convolution, [x, w, b, dy]: [&Plain; 4]) -> [Vec<f64>; 4] {
    let [mut y, mut dx, mut dw, mut db] =
        [dy, x, w, b].map(|tensor| vec![0.0; tensor.values.len()]);
    let [inputs, taps, outputs] =
        [x, w, dy].map(|tensor| tensor.shape[2..].iter().product::<usize>());
    let (channels, filters) = (w.shape[1], w.shape[0]);
    for output in 0..outputs {
        let window = unravel(output, &dy.shape[2..]);
        let source = |tap: usize| {
            unravel(tap, &w.shape[2..]).into_iter().enumerate().try_fold(0, |at, (axis, tap)| {
                let padded = window[axis] * conv.stride[axis] + tap * conv.dilation[axis];
                let inside =
                    padded.checked_sub(conv.padding[axis][0]).filter(|&i| i < x.shape[axis + 2])?;
                Some(at * x.shape[axis + 2] + inside)
            })
        };
        let sources: Vec<_> = (0..taps).filter_map(|tap| Some((tap, source(tap)?))).collect();
        for (image, k) in (0..x.shape[0] * filters).map(|i| (i / filters, i % filters)) {
            let at = (image * filters + k) * outputs + output;
            let gradient = f64::from(dy.values[at]);
            y[at] = b.values[k].into();
            db[k] += gradient;
            for c in 0..channels {
                let plane = image * x.shape[1] + k / (filters / conv.groups) * channels + c;
                for &(tap, source) in &sources {
                    let (i, j) = (plane * inputs + source, (k * channels + c) * taps + tap);
                    y[at] += f64::from(x.values[i]) * f64::from(w.values[j]);
                    dx[i] += gradient * f64::from(w.values[j]);
                    dw[j] += gradient * f64::from(x.values[i]);
                }
            }
        }
    }
    [y, dx, dw, db]
}

/// Runs all four passes, twice, and returns the report on the weights' gradient.
fn check(
    trainer: &Trainer,
    conv: &Convolution,
    shapes: [&[usize]; 2],
    layouts: [Layout; 3],
) -> PassReport {
    let output = conv.output_shape(shapes[0], shapes[1]).unwrap();
    let plain = [(shapes[0], 1), (shapes[1], 2), (&shapes[1][..1], 3), (&output[..], 4)]
        .map(|(shape, seed)| Plain::sample(shape, seed));
    let layouts = [layouts[0], layouts[1], Layout::RowMajor, layouts[2]];
    let stored = [0, 1, 2, 3].map(|i| plain[i].stored(layouts[i]));
    let [x, w, b, dy] =
        [0, 1, 2, 3].map(|i| Array::new(&stored[i], &plain[i].shape, layouts[i]).unwrap());
    let mut reports = Vec::new();
    for (like, expected) in [3, 0, 1, 2].into_iter().zip(expected(conv, plain.each_ref())) {
        let (shape, layout) = (&plain[like].shape, layouts[like]);
        let [first, second] = [(); 2].map(|()| {
            let mut values = vec![f32::NAN; expected.len()];
            let report = match (like, Target::new(&mut values, shape, layout).unwrap()) {
                (3, target) => trainer.forward(conv, &x, &w, Some(&b), target),
                (0, target) => trainer.backward_data(conv, &dy, &w, target),
                (1, target) => trainer.backward_filter(conv, &x, &dy, target),
                _ => trainer.backward_bias(&dy, &mut values),
            };
            (values, report.unwrap())
        });
        let squares = places(shape, layout)
            .zip(&expected)
            .map(|(at, exact)| (f64::from(first.0[at]) - exact).powi(2));
        let (error, norm) =
            (squares.sum::<f64>().sqrt(), expected.iter().map(|v| v * v).sum::<f64>().sqrt());
        assert!(
            error <= 2e-5 * norm,
            "{:e} from {:?} on {shapes:?} {conv:?} {layouts:?}",
            error / norm,
            first.1
        );
        assert!(first == second, "{:?} does not repeat", first.1);
        reports.push(first.1);
    }
    reports.swap_remove(2)
}

fn same(kernel: &[usize]) -> Convolution {
    let padding = kernel.iter().map(|size| [size / 2; 2]).collect();
    Convolution {
        stride: vec![1; kernel.len()],
        dilation: vec![1; kernel.len()],
        padding,
        groups: 1,
    }
}

fn trainer(threads: usize, nesting: Nesting) -> Trainer {
    Trainer::new(&Options::default().threads(threads)).unwrap().nesting(nesting)
}

#[test]
fn random_layers() {
    let mut rng = fastrand::Rng::with_seed(5);
    let trainers =
        [(1, Nesting::Planes), (3, Nesting::Planes), (2, Nesting::Rows), (7, Nesting::Direct)]
            .map(|(threads, nesting)| trainer(threads, nesting));
    let (mut checked, mut transformed) = (0, 0);
    while checked < 300 {
        let (rank, largest, taps) =
            [(1, 120, 14), (2, 26, 10), (2, 30, 4), (3, 9, 4)][rng.usize(..4)];
        let mut rarely = |most: usize| {
            Vec::from_iter(
                (0..rank).map(|_| if rng.u8(..4) == 0 { rng.usize(2..=most) } else { 1 }),
            )
        };
        let (stride, dilation) = (rarely(3), rarely(4));
        let (groups, channels, filters) = match rng.u8(..6) {
            0 => (rng.usize(2..40), 1, 1),
            1 => (rng.usize(2..4), rng.usize(1..20), rng.usize(1..20)),
            _ => (1, rng.usize(1..40), rng.usize(1..80)),
        };
        let padding = (0..rank).map(|_| [rng.usize(..5), rng.usize(..5)]).collect();
        let conv = Convolution { stride, padding, dilation, groups };
        let input = [
            vec![rng.usize(1..4), groups * channels],
            (0..rank).map(|_| rng.usize(1..largest)).collect(),
        ]
        .concat();
        let weights =
            [vec![groups * filters, channels], (0..rank).map(|_| rng.usize(1..taps)).collect()]
                .concat();
        if conv.output_shape(&input, &weights).is_ok() {
            let layouts =
                [(); 3].map(|()| [Layout::RowMajor, Layout::ChannelsLast][rng.usize(..2)]);
            let report =
                check(&trainers[checked % trainers.len()], &conv, [&input, &weights], layouts);
            transformed += usize::from(report.algorithm.starts_with("winograd"));
            checked += 1;
        }
    }
    assert!(transformed > 60, "{transformed}");
}

/// The level comes from the environment, so each needs a process of its own.
#[test]
fn random_layers_at_the_lower_vector_levels() {
    for level in fewmul_cpu::Isa::available().into_iter().skip(1) {
        let mut command = std::process::Command::new(std::env::current_exe().unwrap());
        let done = command
            .args(["--exact", "random_layers"])
            .env("FEWMUL_VECTOR_LEVEL", level.name())
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&done.stdout);
        assert!(text.contains(" 1 passed"), "{}: {text}", level.name());
    }
}

#[test]
fn large_plain_maps_go_through_in_slices() {
    let layer = |stride: &[usize], dilation: usize, pad: usize, groups| Convolution {
        stride: stride.to_vec(),
        dilation: vec![dilation; stride.len()],
        padding: vec![[pad, 1]; stride.len()],
        groups,
    };
    let cases: [(_, &[usize], &[usize]); 7] = [
        (layer(&[1, 1], 1, 1, 1), &[90, 3, 30, 31], &[2, 3, 3, 3]),
        (layer(&[1, 1], 2, 2, 1), &[2, 3, 310, 301], &[2, 3, 3, 3]),
        (layer(&[2, 3], 1, 3, 1), &[1, 3, 500, 401], &[2, 3, 5, 4]),
        (layer(&[2, 1], 1, 1, 5), &[1, 5, 300, 400], &[5, 1, 3, 3]),
        (layer(&[1, 1], 1, 1, 1), &[1, 2, 8, 30_000], &[2, 2, 3, 3]),
        // The first slice lies wholly in the padding.
        (layer(&[1], 1, 100_000, 1), &[1, 3, 100_000], &[2, 3, 5]),
        (layer(&[1, 1, 1], 1, 1, 1), &[1, 2, 8, 120, 130], &[2, 2, 2, 3, 3]),
    ];
    for (conv, input, weights) in cases {
        for output in [Layout::RowMajor, Layout::ChannelsLast] {
            let layouts = [Layout::RowMajor, Layout::RowMajor, output];
            let report = check(&trainer(1, Nesting::Planes), &conv, [input, weights], layouts);
            assert!((1..1_400_000).contains(&report.copy_bytes), "{input:?} {report:?}");
        }
    }
}

#[test]
fn a_million_terms_keep_the_accuracy() {
    for (nesting, size) in
        [(Nesting::Planes, 3), (Nesting::Planes, 5), (Nesting::Rows, 3), (Nesting::Direct, 2)]
    {
        let shapes: [&[usize]; 2] = [&[16, 2, 256, 256], &[2, 2, size, size]];
        let report =
            check(&trainer(2, nesting), &same(&[size; 2]), shapes, [Layout::ChannelsLast; 3]);
        assert_eq!(report.algorithm.starts_with("winograd"), nesting != Nesting::Direct);
    }
}

#[test]
fn a_million_short_rows_keep_a_depthwise_layer_accurate() {
    let conv = Convolution { groups: 4, ..same(&[1, 1]) };
    check(
        &trainer(1, Nesting::Planes),
        &conv,
        [&[1, 4, 1 << 20, 1], &[4, 1, 1, 1]],
        [Layout::ChannelsLast; 3],
    );
}

#[test]
fn wide_layers_are_shared_out_by_channels_and_filters() {
    for (channels, filters, size, threads) in [(600, 40, 3, 16), (130, 200, 3, 5), (70, 530, 1, 4)]
    {
        let shapes: [&[usize]; 2] = [&[2, channels, 13, 14], &[filters, channels, size, size]];
        let report = check(
            &trainer(threads, Nesting::Planes),
            &same(&[size; 2]),
            shapes,
            [Layout::ChannelsLast; 3],
        );
        assert!(report.tasks >= threads.min(4), "{report:?}");
    }
}

/// The report on a gradient of 3×3 weights, from maps of zeros.
fn report_on(shape: [usize; 4], layout: Layout, threads: usize) -> PassReport {
    let (zeros, mut weights) =
        (vec![0.0; shape.iter().product()], vec![0.0; shape[1] * shape[1] * 9]);
    let map = Array::new(&zeros, &shape, layout).unwrap();
    let target = Target::new(&mut weights, &[shape[1], shape[1], 3, 3], Layout::RowMajor).unwrap();
    trainer(threads, Nesting::Planes).backward_filter(&same(&[3, 3]), &map, &map, target).unwrap()
}

#[test]
fn the_workspace_is_tiny_and_does_not_grow() {
    let large = report_on([16, 64, 224, 224], Layout::ChannelsLast, 2);
    // Even the leanest transform, along the rows alone, has eight points for six outputs.
    let both_transformed = 2 * 16 * 64 * 224 * 224 * size_of::<f32>() * 8 / 6;
    assert!(large.copy_bytes == 0 && large.workspace_bytes < both_transformed / 100, "{large:?}");
    for shape in [[1, 64, 224, 224], [16, 64, 7, 224]] {
        assert_eq!(
            report_on(shape, Layout::ChannelsLast, 2).workspace_bytes,
            large.workspace_bytes
        );
    }
    let [tall, short] =
        [[16, 64, 224, 224], [1, 64, 112, 224]].map(|shape| report_on(shape, Layout::RowMajor, 2));
    assert_eq!((tall.workspace_bytes, tall.copy_bytes), (large.workspace_bytes, short.copy_bytes));
    assert!(tall.copy_bytes < both_transformed / 200, "{tall:?}");
}

#[test]
fn a_small_filter_with_few_channels_fills_every_worker() {
    assert!(report_on([8, 4, 128, 128], Layout::ChannelsLast, 64).tasks >= 64);
}

#[test]
fn a_mismatch_names_both_shapes() {
    let (values, mut weights) = (vec![0.0; 200], vec![0.0; 36]);
    let x = Array::new(&values, &[1, 2, 10, 10], Layout::RowMajor).unwrap();
    let target = Target::new(&mut weights, &[2, 2, 3, 3], Layout::RowMajor).unwrap();
    let error = trainer(1, Nesting::Planes)
        .backward_filter(&Convolution::default(), &x, &x, target)
        .unwrap_err()
        .to_string();
    assert!(error.contains("[1, 2, 8, 8]") && error.contains("[1, 2, 10, 10]"), "{error}");
    assert!(Array::strided(&values, &[1, 2, 10, 10], &[0, 101, 10, 1], 0).is_err());
    assert!(Array::strided(&values, &[2, 10], &[-100, 1], 99).is_err());
}
