//! When each of the FPGA accelerator's engines works, and for which step.

use fewmul::fpga::Listing;

use crate::text;

const ENGINES: [&str; 5] = ["load", "conv", "pool", "eltwise", "save"];
/// The chart's width in SVG units. Gaps below one unit are closed, which bounds the page's size.
pub const WIDTH: f64 = 2000.0;
/// Steps take this many colours in turn, so that neighbours differ.
pub const COLOURS: usize = 6;

/// A Gantt chart of the accelerator's programs, one after another.
pub struct Timeline {
    pub cycles: u64,
    /// The share of the array's multiply-adds that do useful work.
    pub utilisation: String,
    pub engines: [Engine; 5],
}

pub struct Engine {
    pub name: &'static str,
    /// The share of the cycles in which it works.
    pub busy: String,
    pub bars: Vec<Bar>,
}

/// The cycles in which an engine works for one step.
pub struct Bar {
    pub step: usize,
    pub start: u64,
    pub end: u64,
}

impl Timeline {
    /// Returns `None` if nothing runs on the accelerator.
    pub fn of(listings: &[Listing]) -> Option<Self> {
        let (mut spans, mut cycles) = (Vec::new(), 0);
        for listing in listings {
            spans.extend(listing.timeline.iter().map(|span| (cycles, span)));
            cycles += listing.timeline.iter().map(|span| span.cycles.end).max().unwrap_or(0);
        }
        let share = |part: f64| text::percent(part / cycles as f64);
        let is_narrow = |gap: u64| gap as f64 * WIDTH < cycles as f64;
        let engines = ENGINES.map(|name| {
            let (mut bars, mut busy) = (Vec::<Bar>::new(), 0);
            for (offset, span) in spans.iter().filter(|(_, span)| span.engine == name) {
                let start = bars.last().map_or(0, |bar| bar.end).max(offset + span.cycles.start);
                let (step, end) = (span.step, offset + span.cycles.end);
                busy = busy + end - start;
                match bars.last_mut() {
                    Some(bar) if bar.step == step && is_narrow(start - bar.end) => bar.end = end,
                    _ => bars.push(Bar { step, start, end }),
                }
            }
            Engine { name, busy: share(busy as f64), bars }
        });
        let utilisation = share(listings.iter().map(|listing| listing.full_cycles).sum());
        (cycles > 0).then_some(Self { cycles, utilisation, engines })
    }

    /// A bar's left edge and its width, in SVG units.
    pub fn extent(&self, bar: &Bar) -> (f64, f64) {
        let scale = WIDTH / self.cycles as f64;
        (bar.start as f64 * scale, (bar.end - bar.start) as f64 * scale)
    }
}
