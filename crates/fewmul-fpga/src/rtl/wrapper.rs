//! Wraps the core in plain Verilog. A Vivado block design takes neither SystemVerilog nor a port whose
//! width comes from a package.

use crate::{Architecture, isa::PAGE};

/// The text of `fewmul_top.v`, which has the ports that `core`, the text of `fewmul_core.sv`, declares.
pub fn wrapper(core: &str, architecture: &Architecture) -> String {
    let channels = architecture.core().channels;
    let address_bits = 32 + PAGE.ilog2() as usize;
    let widths =
        [("ADDRESS_BITS", address_bits), ("WORD_BITS", 8 * channels), ("CHANNELS", channels)];
    let (mut ports, mut links) = (Vec::new(), Vec::new());
    for line in core.lines().take_while(|line| *line != ");") {
        let words = Vec::from_iter(line.trim_end_matches(',').split_whitespace());
        if let [direction @ ("input" | "output"), "logic", range @ .., name] = &words[..] {
            let literal = |range: String, (constant, bits): &(&str, usize)| {
                range.replace(&format!("{constant}-1"), &(bits - 1).to_string())
            };
            let range = widths.iter().fold(range.concat(), literal);
            ports.push(format!("    {direction:6} wire {range:7} {name}"));
            links.push(format!("      .{name}({name})"));
        }
    }
    format!(
        "// fewmul_core, for tools that take only Verilog at the top. `fewmul rtl` writes this file.\n\
         module fewmul_top (\n{}\n);\n  fewmul_core core (\n{}\n  );\nendmodule\n",
        ports.join(",\n"),
        links.join(",\n")
    )
}
