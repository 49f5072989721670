//! A kernel's source and its launch geometry.

use fewmul_compiler::view::BufferId;

/// A launch, before it has memory and code.
pub struct Kernel {
    pub family: &'static str,
    pub source: String,
    pub blocks: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    /// Each argument's buffer, and whether that is written.
    pub arguments: Vec<(BufferId, bool)>,
}

/// What a family's kernels are called in their code, and so in a profiler.
pub fn entry_point(family: &str) -> String {
    format!("fewmul_{family}")
}

impl Kernel {
    /// As launches of at most `most_blocks`, each of which numbers its blocks from where the last ended.
    pub fn split(self, most_blocks: usize) -> Vec<Self> {
        if self.blocks <= most_blocks {
            return vec![self];
        }
        let part = |first| Self {
            source: self.source.replacen(&first_block(0), &first_block(first), 1),
            blocks: most_blocks.min(self.blocks - first),
            arguments: self.arguments.clone(),
            ..self
        };
        (0..self.blocks).step_by(most_blocks).map(part).collect()
    }
}

/// The line of a kernel's source that numbers its first block.
pub fn first_block(number: usize) -> String {
    format!("constexpr Index FIRST_BLOCK = {number};")
}
