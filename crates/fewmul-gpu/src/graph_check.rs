//! Checks a device's graphs before a model relies on them, as its kernels are checked on first use.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use fewmul_compiler::{DeviceError, Failure, lowering::Emit};
use fewmul_ir::{Budget, DType};

use crate::{Device, Format, Gpu, context::Binding, lower::Builder, program::Program};

/// Enough for several blocks.
const ELEMENTS: usize = 1 << 12;

/// Has a graph pass some values along a chain of two copies, unless one has on this device.
pub fn before_first_graph(device: &Arc<Device>) -> Result<(), Failure> {
    if device.trusts_graphs.load(Relaxed) {
        return Ok(());
    }
    let gpu = &Gpu::unchecked(Arc::clone(device), Format::Fp32, false)?;
    let mut builder = Builder::new(gpu);
    let views = [0, 1, 2].map(|at| builder.external(Binding::Lent(at), &[ELEMENTS], DType::F32));
    views.windows(2).for_each(|pair| builder.copy(&pair[0], &pair[1]));
    let program = Program::new(gpu, builder.into(), &mut { Budget::UNLIMITED })?;

    let (sent, mut found) = (Vec::from_iter((0..ELEMENTS).map(|i| i as f32)), vec![0f32; ELEMENTS]);
    let filled = |values: &[f32]| {
        let memory = device.allocate(size_of_val(values))?;
        device.driver()?.upload(memory.address, bytemuck::cast_slice(values)).map(|()| memory)
    };
    let memory = [filled(&sent)?, filled(&found)?, filled(&found)?];
    let graph = program.graph_on(&memory.each_ref().map(|own| own.address))?;
    graph.launch()?;
    device.driver()?.download(memory[2].address, bytemuck::cast_slice_mut(&mut found))?;
    if found != sent {
        let name = &device.hardware.name;
        let problem =
            format!("a graph of kernels gives wrong results on the {name}; update its driver");
        return Err(DeviceError::WrongResult(problem).into());
    }
    device.trusts_graphs.store(true, Relaxed);
    Ok(())
}
