//! Completes the declarations of a model's inputs and outputs from the types that they had in a run.

use fewmul_ir::{Dim, Port, Type};

/// ONNX's checker refuses a declaration that has no number of axes, or that is at odds with the nodes. fewmul
/// loads both. What is right in a declaration stays, and other sizes become free.
pub fn completed(ports: &[Port], seen: &[Type]) -> Vec<Port> {
    let complete = |(port, ty): (&Port, &Type)| {
        let declared = port.shape.as_ref().filter(|dims| dims.len() == ty.shape.len());
        let dim = |(axis, &size): (usize, &usize)| match declared.map(|dims| &dims[axis]) {
            Some(dim) if !matches!(*dim, Dim::Fixed(own) if own != size) => dim.clone(),
            _ => Dim::Free(None),
        };
        Port::new(port.name.clone(), ty.dtype, Some(ty.shape.iter().enumerate().map(dim).collect()))
    };
    ports.iter().zip(seen).map(complete).collect()
}
