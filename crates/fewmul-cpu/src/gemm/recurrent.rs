//! The steps of LSTM, GRU and RNN. A task takes some sequences of one direction through their steps
//! together, so that they share each pass over the weights.

use std::{
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use fewmul_ir::{
    Fault, interrupt,
    ops::{Activation, Cell, Recurrent},
};
use fewmul_macros::simd;

use super::panels::Panels;
use crate::{
    epilogue::activate_slice,
    isa::{Floats, Simd, with_simd},
    ops::{DenseOp, Inputs, Output},
};

/// The operands are all seven of the node's, with zeros or the full lengths for those that it leaves
/// out. The result is `[direction, sequence, step, hidden]`.
pub struct Steps {
    pub op: Recurrent,
    /// How the weights are packed. Each gate of each direction is a group.
    pub panels: Panels,
    /// Without them, an infinite cell state must not meet the zeros in their place.
    pub has_peepholes: bool,
}

impl Steps {
    /// The most vectors in a row of a panel.
    pub const NR: usize = 4;
}

impl DenseOp for Steps {
    fn run(&self, inputs: Inputs, output: Output) -> Result<(), Fault> {
        let &[_, batch, rows, hidden] = output.shape() else { unreachable!("it has four axes") };
        let (lengths, steps, isa) = (inputs.get::<i64>(3), rows - 2, inputs.isa);
        if let Some(length) = lengths.iter().find(|length| !(0..=steps as i64).contains(length)) {
            return Err(Fault::Value(format!("a length of {length} does not suit {steps} steps")));
        }
        let (floats, threads) =
            (Recurrent::FLOAT_OPERANDS.map(|i| inputs.get::<f32>(i)), output.threads());
        // Only the calling thread hears of an interrupt, and tells the others.
        let stop = AtomicBool::new(false);
        let is_stopped = &|| {
            if interrupt::requested() {
                stop.store(true, Relaxed);
            }
            stop.load(Relaxed)
        };
        output.fill_in_tasks(rows * hidden, threads, &|range: Range<usize>, mut y: &mut [f32]| {
            for direction in range.start / batch..range.end.div_ceil(batch) {
                let first = direction * batch;
                let sequences = range.start.max(first) - first..(range.end - first).min(batch);
                let y =
                    y.split_off_mut(..sequences.len() * rows * hidden).expect("each has its rows");
                let task = Task {
                    kernel: self,
                    floats,
                    lengths,
                    direction,
                    sequences,
                    hidden,
                    is_stopped,
                };
                with_simd!(isa, simd => run_steps(simd, &task, y));
            }
            Ok(())
        })
    }
}

struct Task<'a> {
    kernel: &'a Steps,
    /// The projected input, the weights, the biases, the first hidden and cell states, the peepholes.
    floats: [&'a [f32]; 6],
    lengths: &'a [i64],
    direction: usize,
    sequences: Range<usize>,
    hidden: usize,
    is_stopped: &'a (dyn Fn() -> bool + Sync),
}

/// What one sequence keeps from step to step.
struct Sequence<'a> {
    number: usize,
    length: usize,
    state: Vec<f32>,
    /// An LSTM's cell state, or what a GRU multiplies by its last weights.
    cell: Vec<f32>,
    gates: Vec<f32>,
    y: &'a mut [f32],
}

#[inline(always)]
fn update(values: &mut [f32], others: &[f32], combine: impl Fn(f32, f32) -> f32) {
    for (value, &other) in values.iter_mut().zip(others) {
        *value = combine(*value, other);
    }
}

#[simd]
fn run_steps<S: Simd>(simd: S, task: &Task, y: &mut [f32]) {
    let Task { kernel: Steps { op, panels, has_peepholes }, floats, direction, hidden, .. } = *task;
    let [x, weights, biases, first_states, first_cells, peepholes] = floats;
    let (width, batch, rows) =
        (op.cell.gates() * hidden, task.lengths.len(), y.len() / task.sequences.len() / hidden);
    let (is_backwards, [f, g, h]) = op.directions[direction];
    let weights = &weights[direction * op.cell.gates() * panels.padded() * hidden..];
    let (input_biases, state_biases) = biases[direction * 2 * width..][..2 * width].split_at(width);
    let start = |(number, y)| {
        let [state, cell] = [first_states, first_cells]
            .map(|all| all[(direction * batch + number) * hidden..][..hidden].to_vec());
        Sequence {
            number,
            length: task.lengths[number] as usize,
            state,
            cell,
            gates: vec![0.0; width],
            y,
        }
    };
    let mut all =
        Vec::from_iter(task.sequences.clone().zip(y.chunks_exact_mut(rows * hidden)).map(start));
    // The longest come first, so that those which are still running stay at the front.
    all.sort_by_key(|own| usize::MAX - own.length);

    let gate = |function: Activation, sums: &mut [f32]| {
        if op.clip.is_finite() {
            activate_slice(simd, Activation::Clamp { low: -op.clip, high: op.clip }, sums);
        }
        activate_slice(simd, function, sums);
    };
    // A GRU's last gate waits for its reset gate.
    let early = if matches!(op.cell, Cell::Gru { .. }) { 2 * hidden } else { width };
    for i in (0..all[0].length).take_while(|_| !(task.is_stopped)()) {
        let count = all.partition_point(|own| own.length > i);
        let running = &mut all[..count];
        let step = |own: &Sequence| if is_backwards { own.length - 1 - i } else { i };
        let input = |own: &Sequence| {
            &x[((step(own) * batch + own.number) * op.directions.len() + direction) * width..]
                [..width]
        };
        if op.rounds_state {
            running.iter_mut().for_each(|own| Recurrent::round_to_bytes(&mut own.state));
        }
        // Going back and forth, each pass starts on the weights that are still in the cache.
        multiply(simd, (weights, *panels), 0..early / hidden, [i % 2 == 1, false], running);
        for own in &mut *running {
            let input = input(own);
            for terms in [input, input_biases, state_biases] {
                update(&mut own.gates[..early], terms, |sum, term| sum + term);
            }
            let Sequence { state, cell, gates, .. } = own;
            match op.cell {
                Cell::Plain => {
                    gate(f, gates);
                    state.copy_from_slice(gates);
                }
                Cell::Gru { reset_last } => {
                    gate(f, &mut gates[..early]);
                    cell.copy_from_slice(state);
                    if !reset_last {
                        update(cell, &gates[hidden..], |state, reset| state * reset);
                    }
                }
                Cell::Lstm { coupled } => {
                    let (entry, rest) = gates.split_at_mut(hidden);
                    let (exit, rest) = rest.split_at_mut(hidden);
                    let (forget, new) = rest.split_at_mut(hidden);
                    let peeking = |n: usize, sums: &mut [f32], cell: &[f32]| {
                        let own = &peepholes[(3 * direction + n) * hidden..]
                            [..if *has_peepholes { hidden } else { 0 }];
                        sums.iter_mut()
                            .zip(own.iter().zip(cell))
                            .for_each(|(sum, (a, b))| *sum += a * b);
                        gate(f, sums);
                    };
                    peeking(0, entry, cell);
                    match coupled {
                        true => update(forget, entry, |_, entry| 1.0 - entry),
                        false => peeking(2, forget, cell),
                    }
                    gate(g, new);
                    update(new, entry, |new, entry| new * entry);
                    update(cell, forget, |old, forget| old * forget);
                    update(cell, new, |old, new| old + new);
                    peeking(1, exit, cell);
                    state.copy_from_slice(cell);
                    activate_slice(simd, h, state);
                    update(state, exit, |state, exit| state * exit);
                }
            }
        }
        if let Cell::Gru { reset_last } = op.cell {
            multiply(simd, (weights, *panels), 2..3, [i % 2 == 1, true], running);
            for own in &mut *running {
                let (input, (both, new)) = (input(own), own.gates.split_at_mut(early));
                update(new, &state_biases[early..], |sum, bias| sum + bias);
                if reset_last {
                    update(new, &both[hidden..], |sum, reset| sum * reset);
                }
                for terms in [input, input_biases] {
                    update(new, &terms[early..], |sum, term| sum + term);
                }
                gate(g, new);
                update(new, both, |new, kept| new * (1.0 - kept));
                update(&mut own.state, both, |old, kept| old * kept);
                update(&mut own.state, new, |old, new| old + new);
            }
        }
        for own in running {
            let at = step(own) * hidden;
            own.y[at..][..hidden].copy_from_slice(&own.state);
        }
    }
    for Sequence { length, state, cell, y, .. } in all {
        y[length * hidden..].fill(0.0);
        // An empty sequence ends in zeros, whatever it started from, as in ONNX Runtime.
        let count =
            if length == 0 { 0 } else { 1 + usize::from(matches!(op.cell, Cell::Lstm { .. })) };
        let ends = y[(rows - 2) * hidden..].chunks_exact_mut(hidden).zip([state, cell]);
        ends.take(count).for_each(|(y, last)| y.copy_from_slice(&last));
    }
}

/// Sets these `gates` of each sequence to the weights' products with its state, or with its cell.
#[simd]
fn multiply<S: Simd>(
    simd: S,
    (weights, panels): (&[f32], Panels),
    gates: Range<usize>,
    [is_backwards, of_cell]: [bool; 2],
    sequences: &mut [Sequence],
) {
    let (hidden, count) = (panels.filters, gates.len() * panels.count);
    for i in 0..count {
        let i = if is_backwards { count - 1 - i } else { i };
        let (gate, panel) = (gates.start + i / panels.count, panels.get(i % panels.count));
        let rows =
            &weights[(gate * panels.padded() + panel.start) * hidden..][..panel.width * hidden];
        for own in &mut *sequences {
            let vector = if of_cell { &own.cell } else { &own.state };
            let sums = &mut own.gates[gate * hidden + panel.start..][..panel.filters];
            match panel.width / S::LANES {
                1 => multiply_panel::<S, 1>(simd, rows, vector, sums),
                2 => multiply_panel::<S, 2>(simd, rows, vector, sums),
                3 => multiply_panel::<S, 3>(simd, rows, vector, sums),
                _ => multiply_panel::<S, { Steps::NR }>(simd, rows, vector, sums),
            }
        }
    }
}

/// Even and odd rows have accumulators of their own, which hides the latency of a multiply-add.
#[inline(always)]
fn multiply_panel<S: Simd, const NR: usize>(
    simd: S,
    rows: &[f32],
    vector: &[f32],
    sums: &mut [f32],
) {
    assert!(rows.len() == vector.len() * NR * S::LANES && sums.len().div_ceil(S::LANES) == NR);
    let (mut accumulators, (pairs, rest)) = ([[simd.splat(0.0); NR]; 2], vector.as_chunks::<2>());
    let mut row = rows.as_ptr();
    macro_rules! add_rows {
        ($factors:expr) => {
            for (own, &factor) in accumulators.iter_mut().zip($factors) {
                for sum in own {
                    // SAFETY: as asserted, each of the vector's values has a row of `NR` vectors.
                    let weights = unsafe { simd.load(row) };
                    (*sum, row) = (weights.mul_add(factor, *sum), row.wrapping_add(S::LANES));
                }
            }
        };
    }
    for pair in pairs {
        add_rows!(pair);
    }
    add_rows!(rest);
    for (i, (even, odd)) in accumulators[0].into_iter().zip(accumulators[1]).enumerate() {
        let (at, sum) = (i * S::LANES, even + odd);
        // SAFETY: as asserted, each vector has some of `sums`, and the store ends with those.
        unsafe { simd.store_up_to(sums.as_mut_ptr().add(at), sums.len() - at, sum) };
    }
}
