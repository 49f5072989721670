//! The provider's name and options.

use std::ffi::CStr;

use fewmul::{Error, Options};
use fewmul_ir::size;

pub const PROVIDER_NAME: &CStr = c"FewmulExecutionProvider";

/// ONNX Runtime stores a provider's options among the session's entries, after its name in lower case.
const PREFIX: &str = "ep.fewmulexecutionprovider.";

const KEYS: [&str; 4] = ["threads", "precision", "algorithm", "memory_limit"];

#[derive(Default)]
pub struct Settings {
    pub options: Options,
    /// The option `threads`, or 0.
    pub threads: usize,
}

impl Settings {
    /// Picks ours from a session's configuration entries.
    pub fn parse(entries: &[(String, String)]) -> Result<Self, Error> {
        let Self { mut options, mut threads } = Self::default();
        for (key, value) in entries {
            if (key.as_str(), value.as_str()) == ("ep.context_enable", "1") {
                return Err(Error::Option(
                    "ep.context_enable is set, but the plugin cannot write a compiled model"
                        .to_owned(),
                ));
            }
            let Some(key) = key.strip_prefix(PREFIX) else { continue };
            let invalid =
                |problem| Error::Option(format!("the option {key} is '{value}'; {problem}"));
            match key {
                "threads" => {
                    threads = value.parse().map_err(|_| invalid("expected a whole number"))?
                }
                "precision" => options = options.precision(value.parse()?),
                "algorithm" => options = options.algorithm(value.parse()?),
                "memory_limit" => {
                    options = options.memory_limit(size::parse(value).map_err(invalid)?)
                }
                _ => {
                    return Err(Error::Option(format!(
                        "unknown option '{key}'; choose from {}",
                        KEYS.join(", ")
                    )));
                }
            }
        }
        Ok(Self { options: options.threads(threads), threads })
    }
}
