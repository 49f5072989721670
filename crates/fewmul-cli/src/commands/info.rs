//! `fewmul info`

use std::{collections::BTreeMap, path::PathBuf};

use fewmul::{
    Description,
    internal::{Outline, outline},
};
use itertools::{Itertools, chain};
use serde::Serialize;

use crate::{Error, Result, console, table, text::printable};

#[derive(clap::Args)]
pub struct Arguments {
    /// An ONNX file, or one from `fewmul compile`
    #[arg(value_name = "MODEL")]
    path: PathBuf,
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Declared {
    name: String,
    r#type: String,
}

#[derive(Serialize)]
struct Info {
    #[serde(flatten)]
    description: Description,
    opset: Option<i64>,
    metadata: BTreeMap<String, String>,
    inputs: Vec<Declared>,
    outputs: Vec<Declared>,
    operators: BTreeMap<String, usize>,
    runs: bool,
    /// Why the model is refused, a line at a time.
    refusal: Vec<String>,
}

pub fn info(arguments: &Arguments) -> Result<()> {
    let (Outline { description, opset, inputs, outputs, operators, metadata }, refusal) =
        outline(&arguments.path)?;
    let lines = refusal.into_iter().flat_map(|error| Error::from(error).lines());
    let refusal = Vec::from_iter(lines.map(|line| printable(&line)));
    let [inputs, outputs] = [inputs, outputs]
        .map(|all| all.into_iter().map(|(name, r#type)| Declared { name, r#type }).collect());
    let runs = refusal.is_empty();
    let info = Info { description, opset, metadata, inputs, outputs, operators, runs, refusal };
    if arguments.json { console::print_json(&info) } else { console::print(info.render()) }
}

impl Info {
    fn render(&self) -> String {
        /// A list of labels or of characters may fill pages.
        const LONGEST_VALUE: usize = 80;
        let own = [
            ("producer", self.description.producer.clone()),
            ("graph", self.description.graph_name.clone()),
            ("opset", self.opset.map(|opset| opset.to_string()).unwrap_or_default()),
        ];
        let own =
            own.iter().filter(|(_, value)| !value.is_empty()).map(|(key, value)| (*key, value));
        let properties = chain(own, self.metadata.iter().map(|(key, value)| (key.as_str(), value)));
        let property = |(key, value): (&str, &String)| {
            let more = if value.chars().nth(LONGEST_VALUE).is_some() { "..." } else { "" };
            vec![key.to_owned(), value.chars().take(LONGEST_VALUE).chain(more.chars()).collect()]
        };
        let ports = |title, all: &[Declared]| {
            table::render(
                &[title, "type"],
                all.iter().map(|own| vec![own.name.clone(), own.r#type.clone()]),
            )
        };
        let operators = self.operators.iter().sorted_by_key(|&(_, count)| usize::MAX - count);
        let verdict = match self.runs {
            true => "fewmul runs this model".to_owned(),
            false => format!("fewmul does not run this model: {}", self.refusal.join("\n")),
        };
        [
            table::render(&["property", "value"], properties.map(property)),
            ports("input", &self.inputs),
            ports("output", &self.outputs),
            table::render(
                &["operator", ">nodes"],
                operators.map(|(name, count)| vec![name.clone(), count.to_string()]),
            ),
            verdict,
        ]
        .join("\n\n")
    }
}
