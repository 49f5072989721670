//! `fewmul explain --html`: one page that needs no other file, no network and no script.

mod charts;
mod details;
mod drawing;
mod flow;
mod layout;
mod markup;
mod sheet;
mod timeline;

use std::{path::Path, time::Instant};

use fewmul::Session;

use self::{
    markup::escape,
    sheet::{Sheet, Source},
};
use super::facts;
use crate::{
    commands::bench::profile::{Profile, describe_peak},
    console,
    error::Result,
    model::{Model, ModelArguments, views},
    text,
    writer::{Content, Writer},
};

const DOCTYPE: &str = "<!DOCTYPE html>";

const PAGE: Content = Content {
    noun: "a web page",
    owns_start: |start| start.starts_with(DOCTYPE.as_bytes()),
    owns_extension: |extension| matches!(extension, "html" | "htm"),
};

/// Timing lasts about this long, within these counts of runs.
const SECONDS: f64 = 1.0;
const RUNS: (usize, usize) = (1, 100);

pub fn write(path: &Path, arguments: &ModelArguments, run: bool) -> Result<()> {
    let model = arguments.load()?;
    let writer = Writer::new(PAGE, model.session.files());
    writer.check_file(path)?;
    model.prepare()?;
    let sheet = match run.then(|| measure(&model)) {
        Some(Ok((profile, runs))) => Sheet::measured(model.session.explain(), profile, runs),
        Some(Err(error)) => {
            let why = format!("The model did not run on sample data: {error}.");
            console::note(format_args!("note: the times are estimates. {why}"));
            Sheet::estimated(model.session.explain(), why)
        }
        None => Sheet::estimated(model.session.explain(), "The model was not run.".to_owned()),
    };
    let title = arguments.path.file_name().unwrap_or_default().to_string_lossy();
    writer.write(path, render(&title, &model.session, &sheet).as_bytes())?;
    console::note(format_args!("wrote {}", path.display()));
    Ok(())
}

fn measure(model: &Model) -> Result<(Profile, usize)> {
    let feeds = model.sample_feeds()?;
    let inputs = views(&feeds);
    let start = Instant::now();
    model.session.run(&inputs)?;
    let runs = ((SECONDS / start.elapsed().as_secs_f64()) as usize).clamp(RUNS.0, RUNS.1);
    Ok((Profile::measure(&model.session, &inputs, runs)?, runs))
}

fn render(title: &str, session: &Session, sheet: &Sheet) -> String {
    let mut totals = facts::totals(&sheet.explanation);
    let source = match &sheet.source {
        Source::Measured { .. } if sheet.explanation.accelerator.is_some() => {
            "<b>The accelerator's times are simulated,</b> at its assumed clock. The CPU's are measured.".to_owned()
        }
        Source::Measured { runs, peak, .. } => {
            totals.extend(peak.map(|peak| ("peak", describe_peak(peak))));
            let runs = text::counted(*runs, "run");
            format!("<b>Times are measured:</b> each step's median over {runs} on sample data.")
        }
        Source::Estimated { why } => {
            format!("<b>Times are estimated</b> by the cost model. {}", escape(why))
        }
    };
    let flow = flow::Flow::of(sheet.steps(), session.inputs());
    format!(
        r#"{DOCTYPE}
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{title}: fewmul's plan</title>
<style>
{style}</style>
</head>
<body>
<main>
<div class="overview">
<h1>{title}</h1>
<p class="source">{source}</p>
{totals}
{timeline}{charts}
</div>
<div class="cards">
{details}</div>
</main>
{drawing}
</body>
</html>
"#,
        title = escape(title),
        style = include_str!("style.css"),
        totals = markup::fact_list(totals.iter().map(|(label, fact)| (*label, escape(fact)))),
        timeline = timeline::render(sheet, &session.listings()),
        charts = charts::render(sheet),
        details = details::render(sheet, &flow),
        drawing = drawing::render(sheet, &flow),
    )
}
