//! What the cost model knows of the machine. Each algorithm has its own formula, in its own folder.
//!
//! Nothing is timed, so that a model gets the same plan, and the same result to the last bit, on every load.

mod constants;
mod machine;

pub use self::constants::Constants;
pub(crate) use self::machine::{FLOAT, Machine, overlapped};
