//! Matches what a caller gives with the inputs that a model declares.

use fewmul_ir::{DType, Dim, Port, Tensor, TensorView, Type};

use crate::Error;

/// A tensor for each of `ports`, in their order.
pub fn in_order<'a>(
    ports: &[Port],
    named: &[(&str, TensorView<'a>)],
) -> Result<Vec<TensorView<'a>>, Error> {
    let given = |(port, tensor): (&Port, Option<_>)| {
        tensor.ok_or_else(|| input_error(&port.name, "is missing"))
    };
    ports.iter().zip(by_port(ports, named)?).map(given).collect()
}

/// The type of each of `ports`, with the given shape or else its default.
pub fn types(ports: &[Port], shapes: &[(&str, &[usize])]) -> Result<Vec<Type>, Error> {
    let input_type = |(port, shape): (&Port, Option<&[usize]>)| {
        let shape = shape.map(<[_]>::to_vec).or_else(|| default_shape(port));
        let free = || input_error(&port.name, format!("is {port}, so its shape must be given"));
        let ty = Type::new(port.dtype, shape.ok_or_else(free)?);
        let ty = ty.map_err(|fault| input_error(&port.name, format!("is too large: {fault}")))?;
        check(port, &ty).map(|()| ty)
    };
    ports.iter().zip(by_port(ports, shapes)?).map(input_type).collect()
}

/// Sorts named values into the order of `ports`.
pub fn by_port<T: Copy>(ports: &[Port], named: &[(&str, T)]) -> Result<Vec<Option<T>>, Error> {
    let mut sorted = vec![None; ports.len()];
    for &(name, value) in named {
        let Some(at) = ports.iter().position(|port| port.name == name) else {
            let known: Vec<_> = ports.iter().map(|port| format!("'{}'", port.name)).collect();
            let problem = format!("is not in the model, whose inputs are {}", known.join(", "));
            return Err(input_error(name, problem));
        };
        if sorted[at].replace(value).is_some() {
            return Err(input_error(name, "is given twice"));
        }
    }
    Ok(sorted)
}

/// Those of `weights` that are float16, as float32. The graph has them so, since the importer widens them.
pub fn widened<'a>(weights: &[(&'a str, TensorView)]) -> Vec<(&'a str, Tensor)> {
    let halves = weights.iter().filter(|(_, tensor)| tensor.dtype() == DType::F16);
    halves.map(|&(name, tensor)| (name, tensor.cast(DType::F32))).collect()
}

fn default_shape(port: &Port) -> Option<Vec<usize>> {
    let size = |(axis, dim): (usize, &Dim)| match dim {
        Dim::Fixed(size) => Some(*size),
        Dim::Free(_) => (axis == 0).then_some(1),
    };
    port.shape.as_ref()?.iter().enumerate().map(size).collect()
}

pub fn check(port: &Port, ty: &Type) -> Result<(), Error> {
    if ty.dtype == port.dtype && port.accepts(&ty.shape) {
        return Ok(());
    }
    Err(input_error(&port.name, format!("must be {port}, but is {ty}")))
}

pub fn input_error(name: &str, problem: impl Into<String>) -> Error {
    Error::Input { name: name.to_owned(), problem: problem.into() }
}
