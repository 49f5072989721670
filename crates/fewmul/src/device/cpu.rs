//! The CPU as a device. It also runs the nodes that a GPU or the accelerator declines.

use std::sync::Arc;

use fewmul_compiler::{CacheLock, Compiler, Failure, Peak};
use fewmul_cpu::{
    Cpu, IntegerIsa, Isa, OpenMp,
    training::{Nesting, Pass, PassReport, Placement, Request, Task},
};
use fewmul_ir::Budget;

use super::{DeviceKind, DeviceReport, Devices, OpenDevice, SelfTest, Trial};
use crate::{
    Algorithm, Error, Explanation, Options, Precision, environment,
    passes::{Convolution, Layout, PassCache, PassCall, Passes},
};

pub struct Kind;

impl DeviceKind for Kind {
    fn list(&self, options: &Options) -> Result<Vec<DeviceReport>, Error> {
        let description = format!("{}, {} threads", isa()?.name(), options.thread_count()?);
        Ok(vec![DeviceReport::new(options.device.name(), Ok(description))])
    }

    fn open(&self, options: &Options) -> Result<Devices, Error> {
        check_options(options)?;
        Ok(vec![open(options)?])
    }

    fn train(&self, options: &Options, openmp: Option<OpenMp>) -> Result<Box<dyn Passes>, Error> {
        check_options(options)?;
        if options.precision == Precision::Int16 {
            return Err(Error::Option("int16 is for inference; the cpu trains in fp32".to_owned()));
        }
        let cpu = Cpu::with_openmp(isa()?.checked_for_training(), options.thread_count()?, openmp);
        Ok(Box::new(CpuPasses { cpu, budget: options.budget(), plans: CacheLock::default() }))
    }

    fn self_test(&self, _: &Options, test: SelfTest) -> Result<(), Error> {
        let (precision, tolerance) = (Precision::Fp32, Precision::Fp32.layer_tolerance());
        for isa in Isa::available() {
            let errors = isa.errors().into_iter();
            for (algorithm, error) in errors.filter(|own| (test.is_wanted)(own.0)) {
                let (case, error) = (isa.name().to_owned(), error.map_err(Error::from));
                (test.on_trial)(Trial { algorithm, case, precision, error, tolerance });
            }
            for form in isa.integer_forms().into_iter().filter(|_| (test.is_wanted)("int8")) {
                let (case, error) = (form.name(), form.error().map_err(Error::from));
                (test.on_trial)(Trial {
                    algorithm: "int8",
                    case,
                    precision,
                    error,
                    tolerance: 0.0,
                });
            }
            for form in isa.integer_forms().into_iter().filter(|_| (test.is_wanted)("int16")) {
                let (case, error) = (form.name(), form.int16_error().map_err(Error::from));
                let (precision, tolerance) = (Precision::Int16, Precision::Int16.layer_tolerance());
                (test.on_trial)(Trial { algorithm: "int16", case, precision, error, tolerance });
            }
        }
        Ok(())
    }
}

/// The fastest ISA of this machine, unless the environment names another.
fn isa() -> Result<Isa, Error> {
    let all = Isa::available();
    let names = Vec::from_iter(all.iter().map(|isa| isa.name())).join(", ");
    let named = |name: &str| all.iter().copied().find(|isa| isa.name() == name);
    let problem = format!("this machine runs only {names}");
    Ok(environment::variable("FEWMUL_VECTOR_LEVEL", named, &problem)?.unwrap_or(all[0]))
}

/// The fastest form of `isa` for integers, unless the environment turns the dot products off.
fn integer_form(isa: Isa) -> Result<IntegerIsa, Error> {
    let parse = |text: &str| ["0", "1"].iter().position(|own| *own == text);
    let fastest = isa.integer_forms()[0];
    Ok(match environment::variable("FEWMUL_DOT_PRODUCTS", parse, "must be 0 or 1")? {
        Some(0) => fastest.without_dot_products(),
        _ => fastest,
    })
}

fn check_options(options: &Options) -> Result<(), Error> {
    use Algorithm::*;
    let problem = match (options.precision, options.algorithm.unwrap_or_default()) {
        (precision @ (Precision::Fp16 | Precision::Tf32), _) => {
            format!("{precision} needs a GPU; the cpu computes in fp32 or int16")
        }
        (_, Auto | Direct | Winograd | WinogradF2 | WinogradF4 | WinogradF6) => return Ok(()),
        (_, algorithm) => format!("{algorithm} runs only on a GPU"),
    };
    Err(Error::Option(problem))
}

/// Starts the threads, whatever the options' precision and algorithm, which may be meant for a GPU.
pub fn open(options: &Options) -> Result<Box<dyn OpenDevice>, Error> {
    let threads = options.thread_count()?;
    let isa = isa()?.checked();
    let form = integer_form(isa)?;
    let mut cpu = Cpu::new(isa, threads).with_int8(form, IntegerIsa::checked);
    if options.precision == Precision::Int16
        && let Some(form) = form.checked_for_int16()
    {
        cpu = cpu.with_int16(form);
    }
    Ok(Box::new(OpenCpu { cpu, threads }))
}

struct OpenCpu {
    cpu: Cpu,
    threads: usize,
}

impl OpenDevice for OpenCpu {
    fn compiler(&self) -> Option<&dyn Compiler> {
        Some(&self.cpu)
    }

    fn hardware(&self) -> Option<String> {
        Some(self.cpu.hardware())
    }

    fn describe(&self, explanation: &mut Explanation) {
        explanation.threads = self.threads;
        explanation.vector_level = Some(self.cpu.isa().name().to_owned());
    }

    fn can_tune(&self) -> bool {
        true
    }

    fn measure_peak(&self) -> Result<Option<Peak>, Failure> {
        self.cpu.measure_peak().map(Some)
    }
}

/// What decides the plan of a pass. It ends with the result's shape and layout.
type PassKey = (Task, Nesting, Convolution, Vec<Placement>, Vec<usize>, Layout);

struct CpuPasses {
    cpu: Cpu,
    budget: Budget,
    plans: PassCache<PassKey, Pass>,
}

impl Passes for CpuPasses {
    fn run(&self, call: PassCall) -> Result<PassReport, Error> {
        let PassCall { task, nesting, convolution, axes, operands, result } = call;
        let placements = operands.iter().map(|operand| operand.placement.clone()).collect();
        let key = (task, nesting, convolution.clone(), placements, result.shape, result.layout);
        let pass = Arc::clone(self.plans.lock().0.get_or_insert_with_key(key, |key| {
            let (.., operands, shape, layout) = key;
            let (groups, channels_last) = (convolution.groups, *layout == Layout::ChannelsLast);
            let request = Request { task, groups, axes, operands, shape, channels_last, nesting };
            Arc::new(Pass::new(&self.cpu, &request))
        }));
        let bytes = pass.report.workspace_bytes.saturating_add(pass.report.copy_bytes);
        self.budget.allow(bytes).map_err(Failure::Plan)?;
        let values = Vec::from_iter(operands.iter().map(|operand| operand.values));
        Ok(pass.run(&values, result.values)?.clone())
    }
}
