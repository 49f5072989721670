//! Collects a segment's kernels.

use std::collections::HashMap;

use fewmul_compiler::{
    lowering::{Code, PostOp, Storage},
    view::{BufferId, View},
};
use fewmul_ir::DType;

use crate::{
    Format, Gpu,
    algorithm::Recipe,
    context::Binding,
    kernel::Kernel,
    source::{AXES, KernelWriter, body},
};

/// A segment that is being lowered for a GPU.
pub type Lowering<'a, 'b> = fewmul_compiler::lowering::Lowering<'a, Builder<'b>>;

pub struct Builder<'a> {
    pub gpu: &'a Gpu,
    /// The format that the current step multiplies in.
    pub format: Format,
    pub code: Code<Kernel, Binding>,
    /// The kernels that fill the packed buffers, each of which is its kernel's last argument.
    pub packers: Vec<Kernel>,
    /// By a constant's address, so that each packed copy of it has one buffer.
    pub(super) packed: HashMap<(usize, Recipe), BufferId>,
    /// The constants 0, 1, 2 and so on, which tell unfused Winograd's kernels their chunk.
    pub(super) chunk_numbers: Vec<BufferId>,
}

/// `view` with leading axes of one element, up to the [`AXES`] that kernels have.
pub fn lifted(view: &View) -> View {
    view.broadcast(&[&vec![1; AXES - view.shape.len()], &view.shape[..]].concat())
}

impl<'a> Builder<'a> {
    pub fn new(gpu: &'a Gpu) -> Self {
        let (code, packers, packed, chunk_numbers) = Default::default();
        Self { gpu, format: gpu.format, code, packers, packed, chunk_numbers }
    }

    pub fn writer(&self) -> KernelWriter<'_> {
        KernelWriter::new(self.gpu, &self.code.buffers)
    }

    /// Adds a kernel to the current step, as several launches if its grid is too large for one.
    pub fn emit(&mut self, kernel: Kernel) {
        let limit = self.gpu.target().most_blocks(kernel.threads);
        self.code.pending.extend(kernel.split(self.gpu.overrides.most_blocks.unwrap_or(limit)));
    }

    /// The caller's buffer with this number.
    pub fn lent(&mut self, index: usize, dtype: DType, elements: usize) -> BufferId {
        self.code.add_buffer(Storage::External(Binding::Lent(index)), dtype, elements)
    }

    /// The type of a view's elements.
    pub fn dtype(&self, view: &View) -> DType {
        self.code.buffer(view).dtype
    }

    /// Runs `epilogue` on `input`, with [`AXES`] axes. Split-K's partial sums along the first are added up.
    pub fn sum(&mut self, input: &View, epilogue: &[PostOp], result: &View) {
        let transposes = input.strides[AXES - 2] == 1 && input.shape[AXES - 2] > 1;
        let has_halves = [input, result].iter().any(|view| self.dtype(view) == DType::F16);
        let (width, run) =
            (result.shape[AXES - 1], if transposes || has_halves { 8usize } else { 4 });
        let kernel = (self.writer().sizes("SIZE", &result.shape))
            .size("TERMS", input.shape[0] / result.shape[0])
            .number("RUN", run)
            .number("TRANSPOSES", transposes)
            .reads("input", input)
            .epilogue(epilogue)
            .result(result)
            .streaming(body!("elementwise"), result.elements() / width * width.div_ceil(run));
        self.emit(kernel);
    }
}
