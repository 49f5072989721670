//! The epilogues that layers run in their own kernels. On floats they are a bias, a residual and an activation.
//! On bytes they are the requantisation, tables and a residual.

#![allow(unsafe_code)]

mod activation;
mod bytes;
mod elementary;
mod exponential;
mod fused;
mod output;
mod requantize;

use fewmul_compiler::{lowering::PostOp, view::View};

pub use self::{
    activation::{Runs, activate, activate_slice},
    bytes::{ByteOp, Narrowing, RUN_BYTES, apply as apply_to_bytes, copy_bytes},
    exponential::{decay, exp},
    fused::Fused,
    output::{OutputStage, OutputWriter},
    requantize::{
        BLOCK_FILTERS, ByteRuns, Int8Epilogue, Int8Output, Int8Writer, NO_PIXEL, Pixels,
        Requantization, SumBlock, store_sums,
    },
};

/// What a layer does after its sums, in its number format.
#[derive(Clone, Debug)]
pub enum Epilogue {
    Floats {
        bias: Option<View>,
        post_ops: Vec<PostOp>,
    },
    Int8(Int8Epilogue),
    /// A pooling on bytes does nothing more.
    Bytes,
}

impl Epilogue {
    /// The feature map that it reads, if any.
    pub fn residual(&mut self) -> Option<&mut View> {
        match self {
            Self::Floats { post_ops, .. } => post_ops.iter_mut().flat_map(PostOp::operands).next(),
            Self::Int8(epilogue) => epilogue.residual.as_mut(),
            Self::Bytes => None,
        }
    }
}

/// An epilogue, and the NHWC result that it stores. An algorithm takes it in the form of its own format, and
/// the other methods panic.
pub struct LayerOutput {
    pub epilogue: Epilogue,
    pub result: View,
}

impl LayerOutput {
    pub fn floats(self) -> OutputStage {
        let Epilogue::Floats { bias, post_ops } = self.epilogue else {
            panic!("it is not on floats")
        };
        OutputStage::new(bias, post_ops, self.result)
    }

    pub fn int8(self) -> Int8Output {
        let Epilogue::Int8(epilogue) = self.epilogue else { panic!("it is not on integer sums") };
        Int8Output::new(epilogue, self.result)
    }

    pub fn bytes(self) -> View {
        assert!(matches!(self.epilogue, Epilogue::Bytes), "it is not a pooling on bytes");
        self.result
    }
}
