//! Writes the instruction set and an architecture's sizes as a SystemVerilog package.

use fewmul_ir::ops::Addend;
use strum::{VariantArray, VariantNames};

use crate::{
    Architecture,
    device::{Register, Status},
    isa::{
        BURST, BYTES, Buffer, Core, ENGINES, ENTRIES_IN_WORD, Engine, Format, Kind, LOOKUP_PASSES,
        MOST_BURSTS, MOST_NEIGHBOURS, OPCODE_BITS, OPCODES, PAGE, PASSES, POOL_PASSES, QUEUE,
        Region, STEP_BYTES, TABLES,
    },
    verify::MOST_INSTRUCTIONS,
};

/// An enum of the type `{kind}_t`, whose members are numbered from `first`.
fn enumeration(kind: &str, base: &str, names: &[impl ToString], first: usize) -> String {
    let prefix = kind.to_uppercase();
    let item = |(name, number): (String, _)| format!("    {prefix}_{name} = {number}");
    let names = names.iter().map(|name| name.to_string().to_uppercase());
    let items = Vec::from_iter(names.zip(first..).map(item)).join(",\n");
    format!("  typedef enum {base} {{\n{items}\n  }} {kind}_t;\n")
}

/// A packed struct, whose members are given from the lowest bits on.
fn structure(name: &str, members: impl DoubleEndedIterator<Item = String>) -> String {
    let members: String = members.rev().map(|member| format!("    {member}\n")).collect();
    format!("  typedef struct packed {{\n{members}  }} {}_t;\n", name.to_lowercase())
}

fn format(format: &Format) -> String {
    let members = format.fields.iter().map(|field| {
        let sign = if field.kind == Kind::Signed { " signed" } else { "" };
        format!("logic{sign} [{}:0] {};  // {}", field.bits - 1, field.name, field.meaning)
    });
    structure(format.name, members)
}

/// The text of `fewmul_isa.sv`.
pub fn package(architecture: &Architecture) -> String {
    let (core, fabric) = (architecture.core(), architecture.fabric());
    let sizes = || Core::FORMAT.fields.iter().zip(core.numbers());
    let body_bits = 8 * BYTES - OPCODE_BITS as usize - 2 * ENGINES;
    let constants = [
        ("bursts", architecture.memory().bursts),
        ("most_bursts", MOST_BURSTS),
        ("burst", BURST),
        ("page", PAGE),
        ("queue", QUEUE),
        ("passes", PASSES),
        ("lookup_passes", LOOKUP_PASSES),
        ("pool_passes", POOL_PASSES),
        ("most_neighbours", MOST_NEIGHBOURS),
        ("step_bytes", STEP_BYTES),
        ("tables", TABLES),
        ("entries_in_word", ENTRIES_IN_WORD),
        ("engines", ENGINES),
        ("fraction", Addend::FRACTION as usize),
        ("most_instructions", MOST_INSTRUCTIONS),
        ("body_bits", body_bits),
        ("identity", Register::IDENTITY as usize),
    ];
    let constants = sizes().map(|(field, size)| (field.name, size as usize)).chain(constants);
    let constant =
        |(name, value): (&str, _)| format!("  localparam int {} = {value};\n", name.to_uppercase());
    let mut parts = vec![constants.map(constant).collect::<String>()];
    let [packs, uram] = [fabric.packs_products, fabric.uram].map(u8::from);
    parts.push(format!(
        "  localparam bit PACKS_PRODUCTS = {packs};\n  localparam bit USES_URAM = {uram};\n"
    ));

    let opcodes = OPCODES.map(|(name, _)| name);
    parts.extend([
        enumeration("opcode", &format!("logic [{}:0]", OPCODE_BITS - 1), &opcodes, 1),
        enumeration("engine", "int", Engine::VARIANTS, 0),
        enumeration("buffer", "logic [1:0]", Buffer::VARIANTS, 0),
        enumeration("region", "logic", Region::VARIANTS, 0),
        enumeration("register", "int", Register::VARIANTS, 0),
        enumeration("status", "logic [2:0]", Status::VARIANTS, 0),
    ]);
    for (name, formats) in OPCODES.iter().filter(|(_, formats)| !formats.is_empty()) {
        let new = Vec::from_iter(formats.iter().map(format).filter(|own| !parts.contains(own)));
        let members = formats.iter().map(|own| format!("{0}_t {0};", own.name.to_lowercase()));
        parts.extend(new.into_iter().chain([structure(name, members)]));
    }
    let head = [("opcode", OPCODE_BITS as usize), ("waits", ENGINES), ("signals", ENGINES)];
    let members = head.into_iter().chain([("body", body_bits)]);
    let members = members.map(|(name, bits)| format!("logic [{}:0] {name};", bits - 1));
    parts.push(structure("instruction", members));
    let fields = Vec::from_iter(sizes().map(|(field, size)| format!("{}: {size}", field.name)));
    parts.push(format!("  localparam core_t THIS_CORE = '{{{}}};\n", fields.join(", ")));

    let name = architecture.name().escape_debug();
    format!(
        "// The instruction set, and the sizes of \"{name}\". `fewmul rtl` writes this file.\n\
         package fewmul_isa;\n{}endpackage\n",
        parts.join("\n")
    )
}
