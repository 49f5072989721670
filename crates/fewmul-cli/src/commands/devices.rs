//! `fewmul devices`

use fewmul::Options;

use crate::{console, error::Result, table::Table};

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
    let mut table = Table::new(["device", "usable", "details"]);
    for device in devices {
        table.add_row([
            device.name,
            if device.available { "yes" } else { "no" }.to_owned(),
            device.description,
        ]);
    }
    console::print(table.render())
}
