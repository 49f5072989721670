//! Writes the part of a kernel that is special to one launch: its constants, arguments and epilogue.
//!
//! Sizes and strides are compile-time constants, so divisions become multiplications and tests of the
//! edges vanish where they cannot fail. The arguments are only addresses.

mod epilogue;
mod winograd;

use fewmul_compiler::{
    lowering::{Buffer, Value},
    view::{BufferId, View},
};
use fewmul_ir::DType;

pub use self::winograd::Scaled;
use crate::{
    Format, Gpu, Matrix, Target,
    algorithm::{BitPath, BlockShape, ConvAxis},
    context::Binding,
    kernel::{Kernel, entry_point, first_block},
};

/// The axes of `At` in `kernels/maps.h`. Every view that a kernel gets has this many.
pub const AXES: usize = 6;
/// The size of a block whose threads never meet.
pub const STREAMING_THREADS: usize = 256;
/// Below this, no sum of an index and a padding overflows 32 bits.
const NARROW_INDICES: usize = 1 << 29;

/// A file in `kernels/`.
#[derive(Clone, Copy)]
pub struct Body {
    pub family: &'static str,
    pub text: &'static str,
}

macro_rules! body {
    ($family:literal) => {
        $crate::source::Body {
            family: $family,
            text: include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/", $family, ".cu")),
        }
    };
}
pub(crate) use body;

/// Writes one kernel's source, and collects its arguments.
pub struct KernelWriter<'a> {
    gpu: &'a Gpu,
    buffers: &'a [Buffer<Binding>],
    constants: Vec<String>,
    members: Vec<String>,
    /// What comes between the arguments and the body.
    functions: Vec<String>,
    arguments: Vec<(BufferId, bool)>,
    largest: usize,
    /// How far a window's positions go on each spatial axis, padding included, and the largest stride there.
    reaches: [usize; 3],
    strides: [usize; 3],
}

/// What `kernels/types.h` calls an element type.
fn type_name(dtype: DType) -> &'static str {
    match dtype {
        DType::F32 => "float",
        DType::F16 => "Half",
        DType::U32 => "Word",
        _ => unreachable!("no kernel stores {dtype}"),
    }
}

/// The most neighbours along a view's last axis that one aligned access can take.
pub fn aligned_run(view: &View, dtype: DType) -> usize {
    let (last, outer) = (view.shape.len() - 1, view.shape.iter().zip(&view.strides));
    let strides =
        outer.take(last).filter(|(size, _)| **size > 1).map(|(_, stride)| stride.unsigned_abs());
    let multiples =
        strides.fold(view.offset | view.shape[last] | (16 / dtype.bytes()), |all, n| all | n);
    if view.strides[last] == 1 { 1 << multiples.trailing_zeros() } else { 1 }
}

/// Whether a kernel that multiplies in `format` can copy `view` by aligned accesses of 16 bytes.
pub fn is_vectorisable(view: &View, dtype: DType, format: Format) -> bool {
    dtype == format.dtype() && aligned_run(view, dtype) == format.vector_width()
}

impl<'a> KernelWriter<'a> {
    pub fn new(gpu: &'a Gpu, buffers: &'a [Buffer<Binding>]) -> Self {
        let (constants, members, functions, arguments) = Default::default();
        let (largest, reaches, strides) = Default::default();
        Self { gpu, buffers, constants, members, functions, arguments, largest, reaches, strides }
    }

    fn declare(mut self, text: String) -> Self {
        self.constants.push(text);
        self
    }

    /// A constant that stays small.
    pub fn number(self, name: &str, value: impl Into<usize>) -> Self {
        self.declare(format!("constexpr int {name} = {};", value.into()))
    }

    /// A constant that grows with the tensors.
    pub fn size(self, name: &str, value: impl std::fmt::Display) -> Self {
        self.declare(format!("constexpr Index {name} = {value};"))
    }

    /// `NAME_0`, `NAME_1` and so on.
    pub fn sizes(self, name: &str, values: &[impl std::fmt::Display]) -> Self {
        let numbered = values.iter().enumerate();
        numbered.fold(self, |writer, (i, value)| writer.size(&format!("{name}_{i}"), value))
    }

    pub fn float(self, name: &str, value: f32) -> Self {
        self.declare(format!("constexpr Word {name}_BITS = {:#x};", value.to_bits()))
    }

    pub fn element(self, name: &str, dtype: DType) -> Self {
        self.declare(format!("using {name} = {};", type_name(dtype)))
    }

    pub fn block_shape(self, BlockShape { waves, patches, .. }: BlockShape) -> Self {
        self.number("WAVES_DOWN", waves[0])
            .number("WAVES_ACROSS", waves[1])
            .number("PATCHES_DOWN", patches[0])
            .number("PATCHES_ACROSS", patches[1])
    }

    pub fn conv_axes(mut self, axes: &[ConvAxis; 3]) -> Self {
        // Kernels on bits count in pixels.
        self.note_strides([axes[1].size * axes[2].size, axes[2].size, 1]);
        ["Deep", "Down", "Across"].iter().enumerate().fold(self, |mut writer, (i, name)| {
            let ConvAxis { size, outputs, taps, stride, dilation, start } = axes[i];
            let (outputs, taps) = (outputs.count, taps.count);
            writer.reaches[i] =
                outputs * stride + taps * dilation.unsigned_abs() + start.unsigned_abs();
            writer.declare(format!(
                "using {name} = Walk<{size}, {outputs}, {taps}, {stride}, {dilation}, {start}>;"
            ))
        })
    }

    fn note_strides(&mut self, strides: [usize; 3]) {
        self.strides = [0, 1, 2].map(|i| self.strides[i].max(strides[i]));
    }

    fn argument(mut self, member: String, buffer: BufferId, writes: bool) -> Self {
        self.members.push(member);
        self.arguments.push((buffer, writes));
        let Buffer { dtype, bytes, .. } = self.buffers[buffer.0];
        self.largest = self.largest.max(bytes / dtype.bytes());
        self
    }

    fn strided(mut self, name: &str, view: &View, writes: bool) -> Self {
        assert_eq!(view.shape.len(), AXES);
        self.largest = self.largest.max(view.elements());
        let dtype = self.buffers[view.buffer.0].dtype;
        // Broadcasting zeroes the strides of axes that have one element, so that more kernels are equal.
        let strides = view.broadcast(&view.shape).strides;
        self.note_strides([2, 3, 4].map(|axis| strides[axis].unsigned_abs()));
        let strides = Vec::from_iter(strides.iter().map(isize::to_string)).join(", ");
        let (width, run, offset) = (view.shape[AXES - 1], aligned_run(view, dtype), view.offset);
        let member =
            format!("Map<{}, {width}, {run}, {offset}, {strides}> {name};", type_name(dtype));
        self.argument(member, view.buffer, writes)
    }

    pub fn reads(self, name: &str, view: &View) -> Self {
        self.strided(name, view, false)
    }

    pub fn result(self, view: &View) -> Self {
        self.strided("result", view, true)
    }

    /// Adds an argument that is a tensor of floats or of bits.
    pub fn holds(mut self, name: &str, tensor: &Value, writes: bool) -> Self {
        const FORMAT: &str = include_str!("../../kernels/bits/format.h");
        if self.constants.iter().all(|text| text != FORMAT) {
            self.constants.push(FORMAT.to_owned());
        }
        match tensor {
            Value::Strided(view) => self.strided(name, view, writes),
            Value::Bits(bits) => {
                let (pixels, channels, planes) = (bits.pixels(), bits.channels(), &bits.planes);
                self.largest = self.largest.max(pixels * channels);
                let member = format!("Signs<{pixels}, {channels}, {}> {name};", planes.len());
                self.argument(member, planes[0].buffer, writes)
            }
        }
    }

    /// Includes `bits/count.h`, which counts bits by `path`.
    pub fn counting(mut self, path: BitPath) -> Self {
        self.functions.push(include_str!("../../kernels/bits/count.h").to_owned());
        self.declare(format!("#define PATH_NUMBER {}", path as usize))
    }

    /// Includes a header that needs the constants and the arguments.
    pub fn including(mut self, text: &str) -> Self {
        self.functions.push(text.to_owned());
        self
    }

    /// A buffer whose order is the kernel's own business.
    pub fn flat(self, name: &str, buffer: BufferId, writes: bool) -> Self {
        let member = format!("{}* {name};", type_name(self.buffers[buffer.0].dtype));
        self.argument(member, buffer, writes)
    }

    /// Includes the device's micro-kernel for a patch, in `format`.
    pub fn matrix(self, format: Format) -> Self {
        let mut writer =
            self.element("Operand", format.dtype()).number("IS_TF32", format == Format::Tf32);
        let instruction = match writer.gpu.target().matrix_for(format) {
            Some(Matrix::Mma { k }) => {
                writer = writer.number("MMA_DEPTH", k);
                include_str!("../../kernels/matrix/mma.h")
            }
            Some(Matrix::Mfma) => include_str!("../../kernels/matrix/mfma.h"),
            Some(Matrix::Wmma) => include_str!("../../kernels/matrix/wmma.h"),
            None => include_str!("../../kernels/matrix/fma.h"),
        };
        let patch = include_str!("../../kernels/matrix/patch.h");
        writer.functions.extend([patch, instruction].map(str::to_owned));
        writer
    }

    /// For a kernel whose threads each take one of `items`.
    pub fn streaming(self, body: Body, items: usize) -> Kernel {
        self.finish(body, items.div_ceil(STREAMING_THREADS), STREAMING_THREADS, 0)
    }

    pub fn finish(self, body: Body, blocks: usize, threads: usize, shared_bytes: usize) -> Kernel {
        // A window's start is an index even where it lies in the padding.
        let furthest = (0..3).map(|i| self.reaches[i].saturating_mul(self.strides[i]));
        let (device, largest) =
            (&self.gpu.device, furthest.fold(self.largest.max(blocks * threads), usize::max));
        let Target { wave, copies_async, .. } = device.hardware.target;
        let is_wide = largest >= NARROW_INDICES || self.gpu.overrides.wide_indices;
        let index = if is_wide { "long long" } else { "int" };
        let source = [
            format!("using Index = {index};\nusing UnsignedIndex = unsigned {index};"),
            format!(
                "constexpr int WAVE = {wave}, THREADS = {threads}, SHARED_BYTES = {shared_bytes};"
            ),
            format!("#define KERNEL_NAME {}", entry_point(body.family)),
            first_block(0),
            format!("constexpr bool COPIES_ASYNC = {copies_async};"),
            include_str!("../../kernels/types.h").to_owned(),
            device.toolchain.platform().concat(),
            include_str!("../../kernels/maps.h").to_owned(),
            include_str!("../../kernels/functions.h").to_owned(),
            self.constants.join("\n"),
            format!("struct Arguments {{\n    {}\n}};", self.members.join("\n    ")),
            self.functions.join("\n"),
            body.text.to_owned(),
        ];
        let (source, arguments) = (source.join("\n"), self.arguments);
        Kernel { family: body.family, source, blocks, threads, shared_bytes, arguments }
    }
}
