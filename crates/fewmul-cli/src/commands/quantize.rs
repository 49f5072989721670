//! `fewmul quantize`

use std::path::PathBuf;

use fewmul::{
    DType, Options, Session,
    quantize::{Quantizer, Report},
};

use crate::{
    console::{self, Progress},
    error::{Error, Result},
    inputs::{self, Job},
    model::{GivenShape, Model, parse_shape, views},
    picture::{Preparation, PreparationFlags},
    table::Table,
    text,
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
    #[arg(long, value_name = "TYPE", default_value = "int8")]
    activations: Activations,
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
    #[arg(long, value_name = "SIZE", value_parser = fewmul::internal::parse_size)]
    memory_limit: Option<usize>,
    #[command(flatten)]
    preparation: PreparationFlags,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Activations {
    Int8,
    Uint8,
}

pub fn quantize(arguments: &Arguments) -> Result<()> {
    let output = &arguments.output;
    // Any other file might hold a model's weights.
    if !output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx")) {
        return Err(Error::Usage(format!("-o '{}' must end in .onnx", output.display())));
    }
    let model = load(arguments)?;
    let preparation = Preparation::new(&arguments.preparation, model.session.metadata())?;
    let jobs = inputs::jobs(&arguments.calibration, &model)?;
    let files = jobs.iter().flat_map(Job::paths).chain([arguments.model.as_path()]);
    let writer = Writer::new(Content::QUANTIZED, files);
    writer.check_file(output)?;

    let activations = match arguments.activations {
        Activations::Int8 => DType::I8,
        Activations::Uint8 => DType::U8,
    };
    let mut quantizer = Quantizer::new(&model.session, activations)?;
    let progress = Progress::new(jobs.len());
    for job in &jobs {
        let loaded = job.load(&model, &preparation)?;
        if let Some(layout) = &loaded.picture {
            progress.suspend(|| preparation.announce_defaults(layout));
        }
        quantizer.observe(&views(&loaded.feeds)).map_err(|error| job.blame(error))?;
        progress.advance(job.name());
    }
    drop((progress, model));

    let quantized = quantizer.finish()?;
    writer.write(output, &quantized.onnx)?;
    console::note(format_args!(
        "wrote {} ({})",
        output.display(),
        text::bytes(quantized.onnx.len())
    ));
    match arguments.json {
        true => console::print_json(&quantized.report),
        false => console::print(tables(&quantized.report)),
    }
}

fn load(arguments: &Arguments) -> Result<Model> {
    let mut options = Options::default().threads(arguments.threads.unwrap_or(0));
    if let Some(bytes) = arguments.memory_limit {
        options = options.memory_limit(bytes);
    }
    Model::new(
        Session::open(&arguments.model, &options)?,
        &arguments.shapes,
        arguments.memory_limit,
    )
}

fn tables(report: &Report) -> String {
    let percent = |error: f64| format!("{:.2}%", 100.0 * error);
    let mut layers = Table::new([
        ">#",
        "operators",
        ">scale",
        ">zero",
        ">weights",
        ">rounding",
        ">error",
        "nodes",
    ]);
    for (index, layer) in report.layers.iter().enumerate() {
        layers.add_row([
            (index + 1).to_string(),
            layer.operators.join("+"),
            format!("{:.2e}", layer.scale),
            layer.zero_point.to_string(),
            text::or_dash(layer.weight_error, percent),
            percent(layer.rounding_error),
            percent(layer.error),
            layer.nodes.join(", "),
        ]);
    }
    let mut outputs = Table::new(["output", ">error"]);
    for output in &report.outputs {
        outputs.add_row([output.name.clone(), percent(output.error)]);
    }
    format!(
        "{}\n\n{}\n\nrelative L2 errors against the float model, on {} of {}",
        layers.render(),
        outputs.render(),
        report.measured_samples,
        text::counted(report.samples, "calibration sample"),
    )
}
