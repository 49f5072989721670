//! Reads a kernel's machine code: its instructions, its main loop, its registers and its spills.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

use fewmul_gpu::Vendor;

use crate::collector::output_of;

/// What the tools say of one kernel.
pub struct Listing {
    pub code: String,
    pub registers: usize,
    /// Whether it keeps anything in private memory.
    pub spills: bool,
}

struct Instruction<'a> {
    opcode: &'a str,
    /// The instruction that it may branch to.
    target: Option<usize>,
    falls_through: bool,
}

/// Whether a path leads from `from` to `to` within a loop's `body`, without starting it again.
fn reaches(code: &[Instruction], body: &Range<usize>, from: usize, to: usize) -> bool {
    let (mut seen, mut pending) = (HashSet::new(), vec![from]);
    while let Some(at) = pending.pop() {
        if at > body.start && at < body.end && seen.insert(at) {
            pending.extend(code[at].target);
            pending.extend(code[at].falls_through.then_some(at + 1));
        }
    }
    seen.contains(&to)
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
    fn instructions(&self) -> Vec<Instruction<'_>> {
        let (mut texts, mut labels) = (Vec::new(), HashMap::new());
        for line in self.code.lines().map(str::trim) {
            if let Some(label) = line.strip_suffix(':') {
                labels.insert(label.trim_end_matches('>').rsplit('<').next().unwrap(), texts.len());
            }
            let text = match line.strip_prefix("/*") {
                Some(rest) => rest.split_once("*/").map(|(_, text)| text),
                None => line.split_once("//").map(|(text, _)| text),
            };
            texts.extend(text.map(str::trim).filter(|text| !text.is_empty()));
        }
        let parse = |text| {
            let mut words = str::split(text, [' ', '(', ')']).filter(|word| !word.is_empty());
            let is_predicated = text.starts_with('@');
            let opcode = words.nth(is_predicated.into()).unwrap();
            let target = words.find_map(|word| labels.get(word).copied());
            let is_branch = opcode.starts_with("BRA") || opcode.contains("branch");
            let always =
                !is_predicated && ["BRA", "s_branch"].contains(&opcode) && !text.contains(',');
            Instruction { opcode, target: target.filter(|_| is_branch), falls_through: !always }
        };
        texts.into_iter().map(parse).collect()
    }

    /// The opcodes of the innermost loop around the most instructions that start with `useful`. It must have no
    /// loop inside, so a trip runs each of them at most once.
    pub fn main_loop(&self, useful: &str) -> Vec<&str> {
        let code = self.instructions();
        let backward = |at: usize| Some((code[at].target.filter(|&start| start <= at)?, at + 1));
        // Of several branches back to one label, the last closes the loop.
        let loops: HashMap<_, _> = (0..code.len()).filter_map(backward).collect();
        let count = |body: &Range<usize>| {
            code[body.clone()].iter().filter(|own| own.opcode.starts_with(useful)).count()
        };
        let bodies = loops.iter().map(|(&start, &end)| start..end);
        let body = bodies.min_by_key(|body| (usize::MAX - count(body), body.len())).unwrap();
        let repeats = |(start, end)| reaches(&code, &body, start, end - 1);
        assert!(
            !body.clone().filter_map(backward).any(repeats),
            "the main loop has another inside"
        );
        code[body].iter().map(|own| own.opcode).collect()
    }
}
