//! Wraps the core in plain Verilog. A Vivado block design takes neither SystemVerilog nor a port whose
//! width comes from a package.
//!
//! Attributes tell the block design which ports form a bus, and what that bus does. It sizes its
//! interconnect by them, so the master could not otherwise count on keeping all its bursts outstanding.

use crate::{
    Architecture,
    isa::{BURST, PAGE},
};

const SLAVE: &str = "s_axi";
const MASTER: &str = "m_axi";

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
            let attributes = attributes(name, architecture);
            ports.push(format!("{attributes}    {direction:6} wire {range:7} {name}"));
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

/// The lines that come before a port's declaration. None gives a frequency, which Vivado takes from the
/// clock that is connected.
fn attributes(port: &str, architecture: &Architecture) -> String {
    let (interface, parameters) = match (port, port.rsplit_once('_')) {
        ("aclk", _) => (
            "signal:clock:1.0 aclk CLK".to_owned(),
            Some(format!("ASSOCIATED_BUSIF {SLAVE}:{MASTER}, ASSOCIATED_RESET aresetn")),
        ),
        ("aresetn", _) => {
            ("signal:reset:1.0 aresetn RST".to_owned(), Some("POLARITY ACTIVE_LOW".to_owned()))
        }
        ("irq", _) => (
            "signal:interrupt:1.0 irq INTERRUPT".to_owned(),
            Some("SENSITIVITY LEVEL_HIGH".to_owned()),
        ),
        // Any one port of a bus can carry the parameters of the whole.
        (_, Some((bus @ (SLAVE | MASTER), signal))) => (
            format!("interface:aximm:1.0 {bus} {}", signal.to_uppercase()),
            (signal == "awvalid").then(|| bus_parameters(bus, architecture)),
        ),
        _ => return String::new(),
    };
    let mut lines = format!("    (* X_INTERFACE_INFO = \"xilinx.com:{interface}\" *)\n");
    if let Some(parameters) = parameters {
        lines += &format!("    (* X_INTERFACE_PARAMETER = \"{parameters}\" *)\n");
    }
    lines
}

/// What Vivado cannot tell from a bus's ports and their widths.
fn bus_parameters(bus: &str, architecture: &Architecture) -> String {
    let (protocol, outstanding, beats) = match bus {
        MASTER => ("AXI4", architecture.memory().bursts, BURST),
        _ => ("AXI4LITE", 1, 1),
    };
    format!(
        "PROTOCOL {protocol}, READ_WRITE_MODE READ_WRITE, NUM_READ_OUTSTANDING {outstanding}, \
         NUM_WRITE_OUTSTANDING {outstanding}, MAX_BURST_LENGTH {beats}, SUPPORTS_NARROW_BURST 0"
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// The values of each port's attributes, in their order.
    fn ports(architecture: &str) -> BTreeMap<String, Vec<String>> {
        let architecture = Architecture::from_toml(architecture).unwrap();
        let text = wrapper(include_str!("../../rtl/fewmul_core.sv"), &architecture);
        let (mut ports, mut values) = (BTreeMap::new(), Vec::new());
        for line in text.lines() {
            if let Some(value) = line.split('"').nth(1) {
                let name = ["INFO", "PARAMETER"][values.len()];
                assert_eq!(line.trim(), format!("(* X_INTERFACE_{name} = \"{value}\" *)"));
                values.push(value.to_owned());
            } else if line.contains(" wire ") {
                let port = line.trim_end_matches(',').rsplit(' ').next().unwrap();
                ports.insert(port.to_owned(), std::mem::take(&mut values));
            }
        }
        ports
    }

    #[test]
    fn every_port_names_its_interface() {
        let ports = ports("");
        for (port, values) in &ports {
            assert!(!values.is_empty(), "{port}");
        }
        assert_eq!(ports["s_axi_wstrb"], ["xilinx.com:interface:aximm:1.0 s_axi WSTRB"]);
        assert_eq!(ports["m_axi_rlast"], ["xilinx.com:interface:aximm:1.0 m_axi RLAST"]);
        for (port, interface, parameters) in [
            (
                "aclk",
                "clock:1.0 aclk CLK",
                "ASSOCIATED_BUSIF s_axi:m_axi, ASSOCIATED_RESET aresetn",
            ),
            ("aresetn", "reset:1.0 aresetn RST", "POLARITY ACTIVE_LOW"),
            ("irq", "interrupt:1.0 irq INTERRUPT", "SENSITIVITY LEVEL_HIGH"),
        ] {
            assert_eq!(ports[port], [&format!("xilinx.com:signal:{interface}"), parameters]);
        }
    }

    #[test]
    fn each_bus_says_once_what_it_keeps_outstanding() {
        let ports = ports("memory = { bursts = 5 }");
        for (bus, protocol, outstanding, beats) in
            [(MASTER, "AXI4", 5, 16), (SLAVE, "AXI4LITE", 1, 1)]
        {
            let own = ports.iter().filter(|(port, _)| port.starts_with(bus));
            let parameters = own.flat_map(|(_, values)| &values[1..]);
            assert_eq!(
                Vec::from_iter(parameters.flat_map(|text| text.split(", "))),
                [
                    &format!("PROTOCOL {protocol}"),
                    "READ_WRITE_MODE READ_WRITE",
                    &format!("NUM_READ_OUTSTANDING {outstanding}"),
                    &format!("NUM_WRITE_OUTSTANDING {outstanding}"),
                    &format!("MAX_BURST_LENGTH {beats}"),
                    "SUPPORTS_NARROW_BURST 0",
                ]
            );
        }
    }
}
