//! Keeps the manual's table of operators equal to the importer's.

use std::{collections::BTreeMap, env, fmt::Write, fs};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operators.md");
const MARK: &str = "<!-- The rest is generated: FEWMUL_WRITE_DOCS=1 cargo test -p fewmul --test operator_table -->\n";

#[test]
fn the_manual_lists_what_the_importer_knows() {
    let mut rows: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for operator in fewmul::internal::OPERATORS {
        rows.entry((operator.domain, operator.note)).or_default().push(operator.name);
    }
    let (first, last) = (fewmul::internal::OPSETS.start(), fewmul::internal::OPSETS.end());
    let mut table =
        format!("\nOpsets {first} to {last}.\n\n| Domain | Operators | Limits |\n|---|---|---|\n");
    for ((domain, note), names) in rows {
        let domain = if domain.is_empty() { "ai.onnx" } else { domain };
        writeln!(table, "| {domain} | {} | {note} |", names.join(", ")).unwrap();
    }

    let page = fs::read_to_string(PAGE).unwrap();
    let (prose, written) = page.split_once(MARK).unwrap();
    if env::var_os("FEWMUL_WRITE_DOCS").is_some() {
        return fs::write(PAGE, [prose, MARK, &table].concat()).unwrap();
    }
    assert_eq!(written, table, "the page is stale; its comment says how to renew it");
}
