use std::{env, fs};

use fewmul_fpga::{
    device::{Register, Status},
    isa::{Field, Kind, OPCODES},
    verify,
};
use strum::{EnumMessage, VariantArray};

use crate::common::assembled;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/isa.md");
const MARK: &str = "--test accelerator manual -->\n";

fn table(titles: &str, rows: impl Iterator<Item = String>) -> String {
    let rule = "|---".repeat(titles.split('|').count());
    format!(
        "\n| {titles} |\n{rule}|\n{}",
        String::from_iter(rows.map(|row| format!("| {row} |\n")))
    )
}

fn field(field: &Field) -> String {
    let values = match field.kind {
        Kind::Unsigned => String::new(),
        Kind::Signed => ", signed".to_owned(),
        Kind::Named(names) => format!(": {}", names.join(", ")),
    };
    format!("`{}` | {}{values} | {}", field.name, field.bits, field.meaning)
}

#[test]
fn the_manual_has_every_field_and_register() {
    let operations = OPCODES.iter().zip(1..).map(|((name, parts), opcode)| {
        format!(
            "{opcode} | `{name}` | {}",
            Vec::from_iter(parts.iter().map(|part| part.name)).join(", ")
        )
    });
    let (mut text, mut seen) = (table("Opcode | Operation | Parts", operations), Vec::new());
    for part in OPCODES.iter().flat_map(|(_, parts)| *parts) {
        if !seen.contains(&part.name) {
            seen.push(part.name);
            text += &format!(
                "\n### {}\n{}",
                part.name,
                table("Field | Bits | Meaning", part.fields.iter().map(field))
            );
        }
    }
    let registers = Register::VARIANTS
        .iter()
        .map(|own| format!("{} | {own:?} | {}", own.offset(), own.get_documentation().unwrap()));
    let statuses = Status::VARIANTS
        .iter()
        .map(|own| format!("{} | {own:?} | {}", *own as usize, own.get_documentation().unwrap()));
    text += &format!("\n## Registers\n{}", table("Byte | Register | Meaning", registers));
    text += &table("Value | Status | Meaning", statuses);

    let page = fs::read_to_string(PAGE).unwrap();
    let (prose, written) = page.split_once(MARK).unwrap();
    verify(&assembled(prose.split("```").find_map(|block| block.strip_prefix("asm")).unwrap()))
        .unwrap();
    if env::var_os("FEWMUL_WRITE_DOCS").is_some() {
        return fs::write(PAGE, [prose, MARK, &text].concat()).unwrap();
    }
    assert_eq!(written, text, "the page is stale; its comment says how to renew it");
}
