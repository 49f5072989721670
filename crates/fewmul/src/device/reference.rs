//! The reference interpreter as a device. It runs the graph as the file has it, on one thread.

use fewmul_compiler::{Failure, Plan};

use super::{DeviceKind, DeviceReport, Devices, OpenDevice, PlanRequest, SelfTest};
use crate::{Error, Explanation, Options};

pub struct Kind;

impl DeviceKind for Kind {
    fn list(&self, options: &Options) -> Result<Vec<DeviceReport>, Error> {
        let description = "the interpreter with float64 sums".to_owned();
        Ok(vec![DeviceReport::new(options.device.name(), Ok(description))])
    }

    fn open(&self, options: &Options) -> Result<Devices, Error> {
        // An impossible number of threads is a mistake on any device.
        options.thread_count()?;
        Ok(vec![Box::new(Interpreter)])
    }

    fn self_test(&self, _: &Options, _: SelfTest) -> Result<(), Error> {
        Err(Error::Option("the reference is what the others are tested against".to_owned()))
    }
}

struct Interpreter;

impl OpenDevice for Interpreter {
    fn plan(&self, request: PlanRequest) -> Result<Plan, Failure> {
        Ok(Plan::build_as_it_is(&[], request.graph, request.goal, request.budget)?)
    }

    fn hardware(&self) -> Option<String> {
        None
    }

    fn describe(&self, explanation: &mut Explanation) {
        explanation.threads = 1;
    }

    fn wants_rewrites(&self) -> bool {
        false
    }
}
