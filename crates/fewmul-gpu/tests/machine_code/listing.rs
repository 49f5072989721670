//! Reads a kernel's machine code: its instructions, its main loop, its registers and its spills.

use fewmul_gpu::Vendor;

use crate::collector::output_of;

/// What the tools say of one kernel.
pub struct Listing {
    pub code: String,
    pub registers: usize,
    /// Whether it keeps anything in private memory.
    pub spills: bool,
}

/// A line of a listing that matters to its loops.
enum Line<'a> {
    Label(&'a str),
    Instruction { opcode: &'a str, operands: &'a str },
}

impl Listing {
    pub fn of(vendor: Vendor, image: &[u8]) -> Self {
        match vendor {
            Vendor::Nvidia => {
                let code = output_of("nvdisasm", &["-c"], image);
                let spills = code.contains(" STL") || code.contains(" LDL");
                // The attribute EIATTR_REGCOUNT: its tag and size, a symbol's index, and the count.
                let at = image.windows(4).position(|own| own == [0x04, 0x2f, 8, 0]).unwrap();
                Self { code, registers: image[at + 8].into(), spills }
            }
            Vendor::Amd => {
                let notes = output_of("llvm-readelf", &["--notes"], image);
                let field = |name: &str| -> usize {
                    let value = notes.split_once(name).unwrap().1.split_whitespace().next();
                    value.unwrap().parse().unwrap()
                };
                Self {
                    code: output_of("llvm-objdump", &["-d", "--symbolize-operands"], image),
                    registers: field(".vgpr_count:"),
                    spills: field(".vgpr_spill_count:") + field(".private_segment_fixed_size:") > 0,
                }
            }
        }
    }

    /// nvdisasm writes `.L_x_1:` and `/*00a0*/ @P0 BRA `(.L_x_1) ;`. llvm-objdump writes `<L1>:` and
    /// `s_branch L1 // 00A0: ...`.
    fn lines(&self) -> impl Iterator<Item = Line<'_>> {
        self.code.lines().map(str::trim).filter_map(|line| {
            if let Some(label) = line.strip_suffix(':') {
                return label.trim_end_matches('>').rsplit('<').next().map(Line::Label);
            }
            let text = match line.strip_prefix("/*") {
                Some(rest) => rest.split_once("*/")?.1.trim(),
                None => line.split_once("//")?.0.trim(),
            };
            let text = if text.starts_with('@') { text.split_once(' ')?.1.trim() } else { text };
            let (opcode, operands) = text.split_once(' ').unwrap_or((text, ""));
            (!opcode.is_empty()).then_some(Line::Instruction { opcode, operands })
        })
    }

    /// The opcodes of the loop that has the most instructions which start with `useful`, among the loops
    /// that have no other inside them. So no instruction in it runs twice in one trip.
    pub fn main_loop(&self, useful: &str) -> Vec<&str> {
        let (mut opcodes, mut labels, mut loops) = (Vec::new(), Vec::new(), Vec::new());
        for line in self.lines() {
            match line {
                Line::Label(name) => labels.push((name, opcodes.len())),
                Line::Instruction { opcode, operands } => {
                    opcodes.push(opcode);
                    let words = || operands.split([' ', '(', ')']);
                    let target = labels.iter().find(|(name, _)| words().any(|word| word == *name));
                    loops.extend(target.map(|&(_, start)| start..opcodes.len()));
                }
            }
        }
        let is_innermost = |outer: &&std::ops::Range<usize>| {
            loops.iter().all(|inner| inner.start <= outer.start || inner.end > outer.end)
        };
        let bodies = loops.iter().filter(is_innermost).map(|range| &opcodes[range.clone()]);
        let count = |body: &[&str]| body.iter().filter(|own| own.starts_with(useful)).count();
        // Of several branches back to one label, the last closes the loop.
        bodies.max_by_key(|body| (count(body), body.len())).unwrap_or_default().to_vec()
    }
}
