//! Collects the kernels of a program, and the weights that have to be packed for it.

use std::{collections::HashMap, sync::Arc};

use fewmul_compiler::{
    Failure,
    binary::Signs,
    lowering::{Bits, Boundary, Buffer, Code, Emit, PostOp, Storage, change_operands},
    view::{BufferId, Layout, View},
    weights::Packed,
};
use fewmul_ir::{Budget, DType, Fault, TypedGraph, ops::ThresholdBounds};

use crate::{
    Cpu,
    bits::{Comparisons, PackBits, UnpackBits, pixel_words},
    ops::{ByteMap, Elementwise, Wide, WideOp, copy_kernel},
    runtime::{AlignedBuffer, Binding, Kernel, NhwcView, PackedAs, PackedWeights, WeightLayout},
    support::storage_type,
};

/// A segment that is being lowered for the CPU.
pub type Lowering<'a, 'b> = fewmul_compiler::lowering::Lowering<'a, Builder<'b>>;

/// Weights that have yet to be packed, and the kernel that does it.
pub type Packing = (Arc<PackedWeights>, Box<dyn Kernel>);

/// A program that is being written.
pub struct Builder<'a> {
    pub cpu: &'a Cpu,
    pub code: Code<Box<dyn Kernel>, Binding>,
    budget: Budget,
    /// By the address of the constant. Packing waits until the program is known to fit the budget.
    pub packing: HashMap<usize, Vec<Packing>>,
    /// The buffer of each packed copy, by the copy's address, so that layers which share one share that too.
    packed: HashMap<usize, View>,
}

impl<'a> Builder<'a> {
    pub fn new(cpu: &'a Cpu, budget: Budget) -> Self {
        let (code, packing, packed) = Default::default();
        Self { cpu, code, budget, packing, packed }
    }

    /// Checks that there is room for `bytes` that a kernel allocates itself.
    pub fn allow(&self, bytes: usize) -> Result<(), Fault> {
        self.budget.allow(bytes)
    }

    /// Adds a kernel that is already boxed to the current step.
    pub fn push(&mut self, kernel: Box<dyn Kernel>) {
        self.code.pending.push(kernel);
    }

    /// Adds a kernel to the current step.
    pub fn emit(&mut self, kernel: impl Kernel + 'static) {
        self.push(Box::new(kernel));
    }

    /// Packs `source`, which is `[group, filter, channel, tap]`, into the arena on every run.
    pub fn pack_each_run(&mut self, source: &View, layout: &dyn WeightLayout) -> View {
        let (dtype, elements) = layout.size(std::array::from_fn(|i| source.shape[i]));
        let target = self.allocate(&[elements], Layout::Nchw, dtype);
        self.push(layout.packer(source, &target));
        target
    }

    /// As [`Self::pack_each_run`], but a constant is packed once, for this plan or an earlier one.
    pub fn pack(&mut self, source: &View, layout: Arc<dyn WeightLayout>) -> Result<View, Failure> {
        let Storage::Constant(tensor) = &self.code.buffer(source).storage else {
            return Ok(self.pack_each_run(source, &*layout));
        };
        let (tensor, reading) = (tensor.clone(), View { buffer: BufferId(0), ..source.clone() });
        let size @ (dtype, elements) = layout.size(std::array::from_fn(|i| source.shape[i]));
        let pending = self.packing.get(&tensor.address()).into_iter().flatten();
        let mut copies = self.cpu.weights.copies(&tensor);
        copies.extend(pending.map(|(packed, _)| Arc::clone(packed)));
        let is_wanted =
            |PackedAs { layout: own, source }: &PackedAs| **own == *layout && *source == reading;
        if let Some(packed) = copies.iter().find(|packed| is_wanted(&packed.layout)) {
            return Ok(self.view_of(packed, size));
        }
        // Untouched memory costs nothing yet, but the system may refuse far too much of it.
        let bytes = elements * dtype.bytes();
        self.budget.allow(bytes)?;
        let (memory, layout) =
            (AlignedBuffer::zeroed(bytes)?, PackedAs { layout, source: reading });
        let packed = Arc::new(Packed { source: tensor, layout, memory, bytes });
        let target = self.view_of(&packed, size);
        let packer = packed.layout.layout.packer(source, &target);
        self.packing.entry(packed.source.address()).or_default().push((packed, packer));
        Ok(target)
    }

    fn view_of(&mut self, packed: &Arc<PackedWeights>, (dtype, elements): (DType, usize)) -> View {
        let (key, _) = packed.block();
        if !self.packed.contains_key(&key) {
            let view = self.external(Binding::Packed(Arc::clone(packed)), &[elements], dtype);
            self.packed.insert(key, view);
        }
        self.packed[&key].clone()
    }

    /// `view` if it holds floats, or else a copy that does.
    fn in_floats(&mut self, view: &View) -> View {
        match self.code.buffer(view) {
            Buffer { dtype: DType::F32, .. } => view.clone(),
            Buffer { storage: Storage::Constant(tensor), .. } => {
                let floats = tensor.cast(DType::F32);
                View { buffer: self.constant(floats).buffer, ..view.clone() }
            }
            _ => self
                .compact_as(&view.without_repeats(), &view.order(), DType::F32)
                .broadcast(&view.shape),
        }
    }

    /// Memory for a feature map of signs, with one plane or two.
    pub fn allocate_bits(&mut self, shape: &[usize], planes: usize, magnitude: f32) -> Bits {
        let mut bits = Bits { planes: Vec::new(), shape: shape.to_vec(), magnitude };
        let words = bits.pixels() * pixel_words(&bits);
        bits.planes.extend((0..planes).map(|_| self.allocate(&[words], Layout::Nchw, DType::U32)));
        bits
    }

    /// Takes a feature map through a threshold.
    pub fn threshold(&mut self, input: &View, comparisons: Comparisons, magnitude: f32) -> Bits {
        let floats = NhwcView::new(self.in_layout(input, Layout::Nhwc));
        let bits = self.allocate_bits(&input.shape, comparisons.planes(), magnitude);
        self.emit(PackBits::new(floats, comparisons, bits.clone()));
        bits
    }
}

impl Emit for Builder<'_> {
    type Kernel = Box<dyn Kernel>;
    type External = Binding;

    fn code(&mut self) -> &mut Code<Self::Kernel, Binding> {
        &mut self.code
    }

    fn storage_of(&self, boundary: Boundary) -> Storage<Binding> {
        Storage::External(match boundary {
            Boundary::Input(i) => Binding::Input(i),
            Boundary::Output(i) => Binding::Output(i),
        })
    }

    fn outer_type(dtype: DType) -> DType {
        storage_type(dtype)
    }

    fn storage_types(&self, graph: &TypedGraph) -> Vec<DType> {
        graph.nodes().map(|(id, _)| storage_type(graph.ty(id).dtype)).collect()
    }

    fn can_store(&self, view: &View, order: &[usize]) -> bool {
        order.last().is_none_or(|&innermost| view.is_unit(innermost))
    }

    fn elementwise(&mut self, input: &View, mut epilogue: Vec<PostOp>, output: &View) {
        let dtypes = [input, output].map(|view| self.code.buffer(view).dtype);
        if dtypes.iter().any(|dtype| !matches!(dtype, DType::F32 | DType::U8)) {
            assert!(epilogue.is_empty(), "wide types are only copied here");
            let tensors = vec![(output.clone(), dtypes[1]), (input.clone(), dtypes[0])];
            return self.emit(Wide::new(WideOp::Convert, tensors, None));
        }
        if epilogue.is_empty() && dtypes[0] == dtypes[1] {
            return match dtypes[0] {
                DType::F32 => self.push(copy_kernel(input, output)),
                _ => self.emit(ByteMap::new(
                    self.cpu.isa(),
                    input.clone(),
                    Vec::new(),
                    None,
                    output.clone(),
                )),
            };
        }
        change_operands(&mut epilogue, |view| self.in_floats(view));
        // Vectors run along the output's innermost axis. An operand with gaps there is transposed first.
        let shape = &output.shape;
        let innermost = (0..shape.len()).find(|&axis| shape[axis] > 1 && output.strides[axis] == 1);
        let mut align = |view: &View| {
            if innermost.is_none_or(|axis| matches!(view.strides[axis], 0 | 1)) {
                return view.clone();
            }
            self.compact(&view.without_repeats(), &output.order()).broadcast(shape)
        };
        let input = align(input);
        change_operands(&mut epilogue, align);
        self.emit(Elementwise::between(dtypes, input, epilogue, output.clone()));
    }

    fn pack_signs(&mut self, input: &View, Signs { magnitude, has_zeros }: Signs) -> Bits {
        let comparisons = Comparisons::new(&vec![ThresholdBounds::SIGN; input.shape[1]], has_zeros);
        self.threshold(input, comparisons, magnitude)
    }

    fn unpack_bits(&mut self, bits: Bits, output: &View) {
        self.emit(UnpackBits::new(bits, NhwcView::new(output.clone())));
    }
}
