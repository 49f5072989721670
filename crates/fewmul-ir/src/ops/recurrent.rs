//! The part of a recurrent layer that has to go step by step.
//!
//! The importer multiplies the whole input by its weights beforehand, as one matrix product.

use super::{Activation, Operands, Operator, Signature};
use crate::{DType, Fault, Tensor, Type, error::require, interrupt};

/// The kind of recurrent layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cell {
    /// The gates are input, output, forget and cell.
    Lstm {
        /// Whether the forget gate is one minus the input gate.
        coupled: bool,
    },
    /// The gates are update, reset and hidden.
    Gru {
        /// Whether the reset gate applies after the product with the weights rather than before.
        reset_last: bool,
    },
    /// ONNX's RNN, which has no gates but the hidden state's own.
    Plain,
}

impl Cell {
    /// How many products of the hidden size it has in each step.
    pub fn gates(self) -> usize {
        match self {
            Self::Lstm { .. } => 4,
            Self::Gru { .. } => 3,
            Self::Plain => 1,
        }
    }
}

/// The operands are the projected input `[steps, batch, directions * gates * hidden]` and then, as in
/// ONNX, the recurrent weights and optionally the biases, the lengths, the first hidden and cell
/// states, and the peepholes.
///
/// The result is `[steps + 2, directions, batch, hidden]`: each step's output, then the last hidden
/// state, then the last cell state.
#[derive(Clone, Debug, PartialEq)]
pub struct Recurrent {
    /// Its kind.
    pub cell: Cell,
    /// For each direction, whether it runs backwards, and ONNX's functions `f`, `g` and `h`.
    pub directions: Vec<(bool, [Activation; 3])>,
    /// The bound on the gates' inputs.
    pub clip: f32,
    /// Whether an LSTM [rounds](Self::round_to_bytes) its hidden state before each product with it.
    pub rounds_state: bool,
}

/// The operands of a [`Recurrent`] node. One that is left out is empty.
#[derive(Clone, Copy, Debug)]
struct Sequences<'a> {
    /// The steps, the batch and the hidden size.
    sizes: [usize; 3],
    /// The projected input, the weights, the biases, the first hidden and cell states, the peepholes.
    floats: [&'a [f32]; 6],
}

impl Recurrent {
    /// The places of the operands that are floats, which is all but the lengths.
    pub const FLOAT_OPERANDS: [usize; 6] = [0, 1, 2, 4, 5, 6];

    /// Gives each value the nearest of the 256 levels that DynamicQuantizeLinear has for them.
    #[inline]
    pub fn round_to_bytes(values: &mut [f32]) {
        let widen = |(low, high): (f32, f32), &x: &f32| (low.min(x), high.max(x));
        let (low, high) = values.iter().fold((0.0, 0.0), widen);
        let scale = if high > low { (high - low) / 255.0 } else { 1.0 };
        let zero = (-low / scale).round_ties_even();
        for x in values {
            *x = (((*x / scale).round_ties_even() + zero).clamp(0.0, 255.0) - zero) * scale;
        }
    }

    /// Runs the first `length` steps of one sequence in one direction.
    fn run(&self, data: Sequences, [direction, sequence, length]: [usize; 3], y: &mut [f32]) {
        let [steps, batch, hidden] = data.sizes;
        let [x, weights, biases, first_h, first_c, peepholes] = data.floats;
        let (count, width) = (self.directions.len(), self.cell.gates() * hidden);
        let (backwards, [f, g, h]) = self.directions[direction];
        let part = |all: &[f32], index: usize, length: usize| {
            all.chunks(length).nth(index).map_or(vec![0.0; length], <[_]>::to_vec)
        };
        let [mut state, mut cell] =
            [first_h, first_c].map(|all| part(all, direction * batch + sequence, hidden));
        let biases = part(biases, direction, 2 * width);
        let peepholes = part(peepholes, direction, 3 * hidden);
        let weights = &weights[direction * width * hidden..][..width * hidden];
        let row = |step: usize| ((step * count + direction) * batch + sequence) * hidden;
        let gate = |function: Activation, sum: f64| {
            function.apply(sum.clamp((-self.clip).into(), self.clip.into()))
        };
        let mut products = vec![0.0; width];
        let mut write = |at: usize, row: &[f32]| y[at..][..hidden].copy_from_slice(row);

        for step in (0..length).map(|i| if backwards { length - 1 - i } else { i }) {
            if interrupt::requested() {
                return;
            }
            let x = &x[((step * batch + sequence) * count + direction) * width..][..width];
            let from_input = |at: usize| f64::from(x[at]) + f64::from(biases[at]);
            let from_state = |products: &[f32], at: usize| {
                f64::from(products[at]) + f64::from(biases[width + at])
            };
            let sum = |products: &[f32], gate: usize, i: usize| {
                from_input(gate * hidden + i) + from_state(products, gate * hidden + i)
            };
            match self.cell {
                Cell::Lstm { coupled } => {
                    if self.rounds_state {
                        Self::round_to_bytes(&mut state);
                    }
                    multiply(weights, &state, &mut products);
                    for i in 0..hidden {
                        let peeking = |n: usize, cell: f64| {
                            let peephole = f64::from(peepholes[n * hidden + i]);
                            gate(f, sum(&products, n, i) + peephole * cell)
                        };
                        let (old, input) = (f64::from(cell[i]), peeking(0, cell[i].into()));
                        let forget = if coupled { 1.0 - input } else { peeking(2, old) };
                        let new = forget * old + input * gate(g, sum(&products, 3, i));
                        (cell[i], state[i]) = (new as f32, (peeking(1, new) * h.apply(new)) as f32);
                    }
                }
                Cell::Plain => {
                    multiply(weights, &state, &mut products);
                    (0..hidden).for_each(|i| state[i] = gate(f, sum(&products, 0, i)) as f32);
                }
                Cell::Gru { reset_last } => {
                    let (gate_weights, hidden_weights) = weights.split_at(2 * hidden * hidden);
                    multiply(gate_weights, &state, &mut products[..2 * hidden]);
                    // An LSTM's cell state is free to hold what the last product is taken of.
                    for i in 0..hidden {
                        cell[i] = if reset_last {
                            state[i]
                        } else {
                            (gate(f, sum(&products, 1, i)) * f64::from(state[i])) as f32
                        };
                    }
                    multiply(hidden_weights, &cell, &mut products[2 * hidden..]);
                    for (i, state) in state.iter_mut().enumerate() {
                        let reset = if reset_last { gate(f, sum(&products, 1, i)) } else { 1.0 };
                        let at = 2 * hidden + i;
                        let new = gate(g, from_input(at) + reset * from_state(&products, at));
                        let update = gate(f, sum(&products, 0, i));
                        *state = ((1.0 - update) * new + update * f64::from(*state)) as f32;
                    }
                }
            }
            write(row(step), &state);
        }
        products.fill(0.0);
        (length..steps).for_each(|step| write(row(step), &products[..hidden]));
        // An empty sequence ends in zeros, whatever it started from, as in ONNX Runtime.
        if length == 0 {
            state.fill(0.0);
        }
        if length == 0 || !matches!(self.cell, Cell::Lstm { .. }) {
            cell.fill(0.0);
        }
        write(row(steps), &state);
        write(row(steps + 1), &cell);
    }
}

fn multiply(matrix: &[f32], vector: &[f32], products: &mut [f32]) {
    for (product, row) in products.iter_mut().zip(matrix.chunks(vector.len())) {
        let terms = row.iter().zip(vector).map(|(&a, &b)| f64::from(a) * f64::from(b));
        *product = terms.sum::<f64>() as f32;
    }
}

impl Operator for Recurrent {
    fn signature(&self) -> Signature {
        let name = match self.cell {
            Cell::Lstm { .. } => "LSTM",
            Cell::Gru { .. } => "GRU",
            Cell::Plain => "RNN",
        };
        Signature::new(name, 2..=7)
    }

    fn check_attributes(&self) -> Result<(), Fault> {
        let count = self.directions.len();
        require!((1..=2).contains(&count), Value, "there are {count} directions");
        let is_lstm = matches!(self.cell, Cell::Lstm { .. });
        require!(is_lstm || !self.rounds_state, Value, "only an LSTM can round its state");
        self.directions.iter().flat_map(|(_, all)| all).try_for_each(Activation::check_attributes)
    }

    fn infer(&self, inputs: Operands) -> Result<Type, Fault> {
        let ([steps, batch, _], [_, _, hidden]) = (inputs.sizes(0)?, inputs.sizes(1)?);
        let (count, width) = (self.directions.len(), self.cell.gates() * hidden);
        let is_positive = self.clip > 0.0;
        require!(is_positive, Value, "the clip {} is not positive", self.clip);
        let state = [count, batch, hidden];
        let shapes: [&[usize]; 7] = [
            &[steps, batch, count * width],
            &[count, width, hidden],
            &[count, 2 * width],
            &[batch],
            &state,
            &state,
            &[count, 3 * hidden],
        ];
        let is_there = |i: usize| i < 2 || inputs.given(i);
        for (i, shape) in shapes.into_iter().enumerate().filter(|&(i, _)| is_there(i)) {
            inputs.expect_shape(i, shape)?;
            if i != 3 {
                inputs.expect(i, DType::F32)?;
            }
        }
        Type::new(DType::F32, [steps + 2, count, batch, hidden])
    }

    fn evaluate(&self, inputs: Operands, ty: &Type) -> Result<Tensor, Fault> {
        let ([steps, batch, _], hidden) = (inputs.sizes(0)?, ty.shape[3]);
        let floats = Self::FLOAT_OPERANDS
            .map(|i| if inputs.given(i) { inputs.values(i).unwrap_or_default() } else { &[] });
        let data = Sequences { sizes: [steps, batch, hidden], floats };
        let lengths = if inputs.given(3) { inputs.integers(3)? } else { vec![steps as i64; batch] };
        let mut y = vec![0.0; ty.elements()];
        for (sequence, length) in lengths.into_iter().enumerate() {
            let fits = (0..=steps as i64).contains(&length);
            require!(fits, Value, "a length of {length} does not suit {steps} steps");
            for direction in 0..self.directions.len() {
                self.run(data, [direction, sequence, length as usize], &mut y);
            }
        }
        interrupt::check()?;
        Tensor::new(&*ty.shape, y)
    }
}
