//! `fewmul quantize`

use std::path::PathBuf;

use fewmul::{
    DType, Options, Session,
    internal::size,
    quantize::{FloatLayer, FloatReason, Quantizer, Report},
};
use itertools::Itertools;

use crate::{
    Error, Result,
    console::{self, Progress},
    inputs::{self, Job},
    model::{GivenShape, Model, parse_shape, views},
    picture::{Preprocessing, PreprocessingFlags},
    table, text,
    writer::{Content, Writer},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// An ONNX file, or one from `fewmul compile`
    model: PathBuf,
    /// Typical inputs, as for `run`. An array may hold many samples along its first axis
    #[arg(long, value_name = "INPUT", num_args = 1.., required = true)]
    calibration: Vec<PathBuf>,
    /// The file to write
    #[arg(short, long, value_name = "FILE.onnx")]
    output: PathBuf,
    /// The type of the activations. Weights are always int8
    #[arg(long, value_name = "TYPE", default_value = "uint8")]
    activations: Activations,
    /// Nodes whose layers stay in float, named as in the report. Commas separate names too
    #[arg(long, value_name = "NODE", num_args = 1..)]
    keep_float: Vec<String>,
    /// Leave the fewest layers in float that keep each output's error within this, such as 0.02 or 2%
    #[arg(long, value_name = "ERROR", value_parser = parse_limit)]
    max_error: Option<f64>,
    /// Print the errors as JSON
    #[arg(long)]
    json: bool,
    /// The number of threads [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<usize>,
    /// The shape that pictures are resized to, for an input with free sizes
    #[arg(long = "shape", value_name = "NAME=1,3,224,224", value_parser = parse_shape)]
    shapes: Vec<GivenShape>,
    /// Refuse a run or a file that needs more memory, such as 512M or 2G [default: the machine's memory]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    memory_limit: Option<usize>,
    #[command(flatten)]
    preprocessing: PreprocessingFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Activations {
    Int8,
    Uint8,
}

fn parse_limit(text: &str) -> std::result::Result<f64, &'static str> {
    let (number, unit) = text.strip_suffix('%').map_or((text, 1.0), |number| (number, 100.0));
    let limit = number.parse().ok().filter(|limit: &f64| *limit > 0.0 && limit.is_finite());
    limit.map(|limit| limit / unit).ok_or("it must be a number above 0, such as 0.02 or 2%")
}

pub fn quantize(arguments: &Arguments) -> Result<()> {
    let output = &arguments.output;
    // A file with another extension might hold a model's external weights.
    if !output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx")) {
        return Err(Error::Usage(format!("-o '{}' must end in .onnx", output.display())));
    }
    let model = load(arguments)?;
    let preprocessing = Preprocessing::new(&arguments.preprocessing, model.session.metadata())?;
    let jobs = inputs::jobs(&arguments.calibration, &model)?;
    let files = jobs.iter().flat_map(Job::paths).chain(model.session.files());
    let writer = Writer::new(Content::ONNX, files);
    writer.check_file(output)?;

    let activations = match arguments.activations {
        Activations::Int8 => DType::I8,
        Activations::Uint8 => DType::U8,
    };
    let mut quantizer = Quantizer::new(&model.session, activations)?;
    for names in &arguments.keep_float {
        // A name may have a comma of its own.
        if quantizer.keep_float(&[names]).is_err() {
            quantizer.keep_float(&Vec::from_iter(names.split(',').map(str::trim)))?;
        }
    }
    if let Some(limit) = arguments.max_error {
        quantizer.max_error(limit)?;
    }
    let progress = Progress::new(jobs.len());
    for job in &jobs {
        let loaded = job.load(&model, &preprocessing)?;
        if let Some(original) = &loaded.picture {
            progress.suspend(|| preprocessing.announce_defaults(&original.descriptor));
        }
        quantizer.observe(&views(&loaded.feeds)).map_err(|error| job.blame(error))?;
        progress.advance(job.name());
    }
    drop((progress, model));

    let quantized = quantizer.finish()?;
    writer.write(output, &quantized.onnx)?;
    let written = size::format(quantized.onnx.len());
    console::note(format_args!("wrote {} ({written})", output.display()));
    match arguments.json {
        true => console::print_json(&quantized.report),
        false => console::print(tables(&quantized.report)),
    }
}

fn load(arguments: &Arguments) -> Result<Model> {
    let options = Options::default().threads(arguments.threads.unwrap_or(0));
    let options = arguments.memory_limit.into_iter().fold(options, Options::memory_limit);
    let session = Session::open(&arguments.model, &options)?;
    Model::new(session, &arguments.shapes, arguments.memory_limit)
}

fn percent(error: f64) -> String {
    format!("{:.2}%", 100.0 * error)
}

fn tables(report: &Report) -> String {
    let tables = [
        (!report.layers.is_empty()).then(|| layer_table(report)),
        (!report.float_layers.is_empty()).then(|| float_table(report)),
        Some(output_table(report)),
    ];
    let (tables, measured) = (tables.iter().flatten().join("\n\n"), report.measured_samples);
    let samples = text::counted(report.samples, "calibration sample");
    format!("{tables}\n\nrelative L2 errors against the float model, on {measured} of {samples}")
}

fn layer_table(report: &Report) -> String {
    let titles = [">#", "operators", ">scale", ">zero", ">weights", ">rounding", ">error", "nodes"];
    let rows = report.layers.iter().enumerate().map(|(index, layer)| {
        vec![
            (index + 1).to_string(),
            layer.operators.join("+"),
            format!("{:.2e}", layer.scale),
            layer.zero_point.to_string(),
            text::or_dash(layer.weight_error, percent),
            percent(layer.rounding_error),
            percent(layer.error),
            layer.nodes.join(", "),
        ]
    });
    table::render(&titles, rows)
}

fn float_table(report: &Report) -> String {
    let rows = report.float_layers.iter().map(|layer| {
        let weight_error = text::or_dash(layer.weight_error, percent);
        vec![layer.operators.join("+"), weight_error, because(layer), layer.nodes.join(", ")]
    });
    table::render(&["in float", ">weights", "because", "nodes"], rows)
}

/// Why a layer was left in float.
fn because(layer: &FloatLayer) -> String {
    match (layer.reason, &layer.follows) {
        (_, Some(node)) => format!("one scale would destroy a part of '{node}'"),
        (FloatReason::Requested, _) => "--keep-float names it".to_owned(),
        (FloatReason::ErrorLimit, _) => "--max-error needs it".to_owned(),
        (FloatReason::FloatNeighbours, _) => "its neighbours are in float".to_owned(),
        _ => "one scale would destroy a part of it".to_owned(),
    }
}

fn output_table(report: &Report) -> String {
    let rows = report.outputs.iter().map(|output| {
        let part = output.worst_part.as_ref();
        let part = part.map_or("-".to_owned(), |part| format!("{} from {}", part.index, part.node));
        vec![output.name.clone(), percent(output.error), percent(output.whole_error), part]
    });
    table::render(&["output", ">error", ">whole", "worst part"], rows)
}
