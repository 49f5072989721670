//! `fewmul devices`

use fewmul::Options;

use crate::{Result, console, table};

#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON instead of text
    #[arg(long)]
    json: bool,
}

pub fn devices(arguments: &Arguments) -> Result<()> {
    let devices = fewmul::devices(&Options::default());
    if arguments.json {
        return console::print_json(&devices);
    }
    let rows = devices.into_iter().map(|device| {
        vec![device.name, if device.available { "yes" } else { "no" }.into(), device.description]
    });
    console::print(table::render(&["device", "usable", "details"], rows))
}
