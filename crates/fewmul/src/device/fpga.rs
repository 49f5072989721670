//! The FPGA accelerator as a device: in the simulator, under Verilator, or on a board.

use std::{path::Path, slice};

use fewmul_compiler::{Failure, Goal, Plan, integer::is_quantised};
use fewmul_fpga::{Fpga, Simulator, board, device::Device as Cores, rtl, sample};
use fewmul_ir::Graph;

use super::{DeviceKind, DeviceReport, Devices, OpenDevice, PlanRequest, SelfTest, Trial, cpu};
use crate::{Device, Error, Explanation, Options, Precision, environment};

pub struct Kind;

impl DeviceKind for Kind {
    fn list(&self, options: &Options) -> Result<Vec<DeviceReport>, Error> {
        let description = match options.device {
            Device::FpgaSim => "the FPGA accelerator's cycle-level simulator".to_owned(),
            Device::FpgaRtl => format!("its SystemVerilog, under {}", rtl::verilator_version()?),
            _ => open(options).map(|_| "the accelerator on this board".to_owned())?,
        };
        Ok(vec![DeviceReport::new(options.device.name(), Ok(description))])
    }

    fn open(&self, options: &Options) -> Result<Devices, Error> {
        // The precision and the algorithm mean nothing to the accelerator, so they have to suit the CPU.
        let mut devices = cpu::Kind.open(options)?;
        devices.insert(0, Box::new(open(options)?));
        Ok(devices)
    }

    /// Runs small networks of each kind of layer, and then of all kinds.
    fn self_test(&self, options: &Options, test: SelfTest) -> Result<(), Error> {
        let (fpga, goal) = (open(options)?, Goal::default());
        let (precision, tolerance) = (Precision::default(), 0.0);
        let each = sample::KINDS.iter().map(|kind| (*kind, slice::from_ref(kind), 2));
        let all = each.chain([("mixed", &sample::KINDS[..], 12)]);
        for (algorithm, kinds, layers) in all.filter(|(name, ..)| (test.is_wanted)(name)) {
            for seed in 0..3 {
                let sample = sample::Sample::new(seed, kinds, layers, 20);
                let error = sample.plan(&fpga, &goal).and_then(|plan| sample.error(&plan));
                let (case, error) = (format!("network {seed}"), error.map_err(Error::from));
                if let Err(Error::Interrupted) = error {
                    return Err(Error::Interrupted);
                }
                (test.on_trial)(Trial { algorithm, case, precision, error, tolerance });
            }
        }
        Ok(())
    }
}

/// Fails if the options have an architecture, but a device that is not the accelerator.
pub fn check_architecture_is_used(options: &Options) -> Result<(), Error> {
    match options.device {
        device if device.is_fpga() || options.architecture.is_none() => Ok(()),
        other => Err(Error::Option(format!(
            "an architecture is for fpga-sim, fpga-rtl or fpga, but the device is {other}"
        ))),
    }
}

fn open(options: &Options) -> Result<Fpga, Error> {
    let architecture = &options.architecture.clone().unwrap_or_default();
    // The seed for random delays in the simulator, and for stalls on the RTL's bus.
    let parse = |text: &str| text.parse().ok();
    let stalls = || environment::variable("FEWMUL_FPGA_STALLS", parse, "must be a number");
    let cores: Box<dyn Cores> = match options.device {
        Device::FpgaSim => Box::new(
            stalls()?.into_iter().fold(Simulator::new(architecture), Simulator::with_delays),
        ),
        Device::FpgaRtl => Box::new(rtl::Rtl::start(architecture, stalls()?)?),
        _ => board::open(architecture)?,
    };
    Ok(Fpga::new(options.device.name(), architecture, cores))
}

impl OpenDevice for Fpga {
    fn plan(&self, request: PlanRequest) -> Result<Plan, Failure> {
        Fpga::plan(self, request.graph, request.compilers, request.goal, request.budget)
    }

    fn hardware(&self) -> Option<String> {
        Some(self.architecture().to_string())
    }

    fn describe(&self, explanation: &mut Explanation) {
        explanation.accelerator = self.hardware();
    }

    fn check_model(&self, graph: &Graph, file: Option<&Path>) -> Result<(), Error> {
        if is_quantised(graph) {
            return Ok(());
        }
        let model = file.and_then(Path::file_name).unwrap_or("MODEL.onnx".as_ref()).display();
        Err(Error::Option(format!(
            "{} runs int8 models, and this one is not quantised; run \
             `fewmul quantize {model} --calibration PICTURES -o int8.onnx`, and use that file",
            self.name()
        )))
    }
}
