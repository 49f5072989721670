//! `fewmul explain --html`: one page that needs no other file, no network and no script.
//!
//! The markup is in this crate's `templates` folder. The modules here compute what it shows.

mod drawing;
mod graph;
mod placement;
mod steps;
mod timeline;

use std::{path::Path, time::Instant};

use askama::Template;

use self::{
    drawing::Drawing,
    graph::{Role, Vertex},
    steps::{Charts, Step},
    timeline::Timeline,
};
use super::{breakdown::Breakdown, facts};
use crate::{
    Error, Result,
    commands::bench::profile::{Profile, describe_peak},
    console,
    model::{Model, ModelArguments, views},
    text,
    writer::{Content, Writer},
};

const PAGE: Content = Content {
    noun: "a web page",
    owns_start: |start| start.starts_with(b"<!DOCTYPE html>"),
    owns_extension: |extension| matches!(extension, "html" | "htm"),
};

/// Timing lasts about this long, within these counts of runs.
const SECONDS: f64 = 1.0;
const RUNS: (usize, usize) = (1, 100);

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    title: &'a str,
    source: Source,
    totals: Vec<facts::Fact>,
    timeline: Option<Timeline>,
    charts: Option<Charts<'a>>,
    steps: Vec<Step<'a>>,
    drawing: Drawing,
    graph: Vec<Vertex<'a>>,
}

/// Where the page's times come from.
enum Source {
    Measured { runs: String },
    Simulated,
    Estimated { why: String },
}

/// Writes the page to `path`. Its times are the cost model's, unless `run` is set and succeeds.
pub fn write(path: &Path, arguments: &ModelArguments, run: bool) -> Result<()> {
    let model = arguments.load()?;
    let writer = Writer::new(PAGE, model.session.files());
    writer.check_file(path)?;
    model.prepare()?;
    let measured = run.then(|| measure(&model));
    let mut plan = model.session.explain();
    let (source, profile) = match measured {
        Some(Ok((profile, _))) if plan.accelerator.is_some() => (Source::Simulated, Some(profile)),
        Some(Ok((profile, runs))) => {
            (Source::Measured { runs: text::counted(runs, "run") }, Some(profile))
        }
        Some(Err(error)) => {
            let why = format!("The model did not run on sample data: {error}.");
            console::note(format_args!("note: the times are estimates. {why}"));
            (Source::Estimated { why }, None)
        }
        None => (Source::Estimated { why: "The model was not run.".to_owned() }, None),
    };
    let (mut breakdown, mut peak) = (Breakdown::estimated(&plan.steps), None);
    if let Some(profile) = &profile {
        plan.steps = profile.steps.iter().map(|timing| timing.step.clone()).collect();
        let seconds = profile.steps.iter().map(|timing| Some(timing.speed.median_seconds));
        breakdown = Breakdown::new(&plan.steps, seconds.collect());
        peak = profile.peak.filter(|_| plan.accelerator.is_none());
    }
    let mut totals = facts::totals(&plan);
    totals.extend(peak.map(|peak| ("peak", describe_peak(peak))));
    let graph = graph::of_steps(&plan.steps, model.session.inputs());
    let page = Page {
        title: &arguments.path.file_name().unwrap_or_default().to_string_lossy(),
        source,
        totals,
        timeline: Timeline::of(&model.session.listings()),
        charts: Charts::of(&breakdown),
        steps: steps::describe(&plan.steps, &breakdown, profile.as_ref()),
        drawing: Drawing::of(&graph),
        graph,
    };
    writer.write(path, page.render().map_err(|cause| Error::write(path, cause))?.as_bytes())?;
    console::note(format_args!("wrote {}", path.display()));
    Ok(())
}

/// Times each step on sample data. Also returns the number of runs.
fn measure(model: &Model) -> Result<(Profile, usize)> {
    let feeds = model.sample_feeds()?;
    let inputs = views(&feeds);
    let start = Instant::now();
    model.run(&inputs)?;
    let runs = ((SECONDS / start.elapsed().as_secs_f64()) as usize).clamp(RUNS.0, RUNS.1);
    Ok((Profile::measure(&model.session, &inputs, runs)?, runs))
}
