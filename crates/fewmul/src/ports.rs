//! Matches what a caller gives with the inputs and outputs that a model declares.

use std::{cell::LazyCell, collections::BTreeMap};

use fewmul_ir::{
    Budget, DType, Dim, Fault, Graph, Kind, Model, Port, TensorList, Type, Value, ops::Operand,
};

use crate::{Error, options::FreeAxis};

/// What is given for each of `ports`, in their order.
pub fn all_given<T: Copy>(ports: &[Port], named: &[(&str, T)]) -> Result<Vec<T>, Error> {
    let given = |(port, own): (&Port, Option<T>)| own.ok_or_else(|| missing(port));
    ports.iter().zip(by_port(ports, named)?).map(given).collect()
}

fn missing(port: &Port) -> Error {
    input_error(&port.name, "is missing")
}

/// A checked value for each of `ports`, in their order. An optional that is left out is absent.
pub fn in_order<'a>(ports: &[Port], named: &[(&str, &Value<'a>)]) -> Result<Vec<Value<'a>>, Error> {
    let given = |(port, value): (&Port, Option<&Value<'a>>)| match value {
        None | Some(Value::Absent) if port.is_optional => Ok(Value::Absent),
        None => Err(missing(port)),
        // The graph itself widens a plain tensor.
        Some(value) => check_value(port, value).and_then(|()| {
            Ok(if port.is_tensor() {
                value.clone()
            } else {
                convert(value, DType::F16, DType::F32)?
            })
        }),
    };
    ports.iter().zip(by_port(ports, named)?).map(given).collect()
}

/// Checks values for some of the overridable weights `ports`. The importer has widened float16 ones.
pub fn weights<'a>(
    ports: &[Port],
    named: &[(&str, &Value<'a>)],
) -> Result<BTreeMap<String, Value<'a>>, Error> {
    let given =
        ports.iter().zip(by_port(ports, named)?).filter_map(|(port, value)| Some((port, value?)));
    let checked = |(port, value): (&Port, &Value<'a>)| {
        check_value(port, value)?;
        Ok((port.name.clone(), convert(value, DType::F16, DType::F32)?))
    };
    given.map(checked).collect()
}

/// A result of the graph as the caller gets it.
pub fn output(port: &Port, value: Value) -> Result<Value<'static>, Error> {
    let is_narrowed = port.dtype == DType::F16 && !port.is_tensor();
    Ok(if is_narrowed { convert(&value, DType::F32, DType::F16)? } else { value }.into_owned())
}

/// `value`, with its tensors of type `from` cast to `to`.
fn convert<'a>(value: &Value<'a>, from: DType, to: DType) -> Result<Value<'a>, Fault> {
    Ok(match (value, value.view()) {
        (_, Ok(view)) if view.dtype() == from => view.cast(to).into(),
        (Value::Sequence(items), _) if items.iter().any(|item| item.dtype() == from) => {
            Value::Sequence(TensorList::new(items.iter().map(|item| item.cast(to)))?)
        }
        _ => value.clone(),
    })
}

/// The tensors of a sequence may have any shapes, as in ONNX Runtime.
fn check_value(port: &Port, value: &Value) -> Result<(), Error> {
    let found = match (value, value.view(), port.kind == Kind::Sequence) {
        (_, Ok(view), false) => return check(port, &view.into()),
        (Value::Sequence(items), _, true) => {
            match items.first().filter(|own| own.dtype() != port.dtype) {
                Some(item) => format!("a sequence of {}", item.dtype()),
                None => return Ok(()),
            }
        }
        (Value::Sequence(_), ..) => "a sequence".to_owned(),
        (_, view, _) => view.map_or("absent".to_owned(), |view| Type::from(view).to_string()),
    };
    Err(input_error(&port.name, format!("must be {port}, but is {found}")))
}

/// Gives the free axes that `sizes` name those sizes. `denotations` has those of the inputs' axes.
pub fn fix_sizes(
    model: &mut Model,
    denotations: &[Vec<String>],
    sizes: &[(FreeAxis, usize)],
) -> Result<(), Error> {
    for (at, port) in model.inputs.iter_mut().chain(&mut model.outputs).enumerate() {
        for (axis, dim) in port.shape.iter_mut().flatten().enumerate() {
            let denotation = denotations.get(at).and_then(|own| own.get(axis));
            let declared = dim.clone();
            for (wanted, size) in sizes.iter().filter(|(wanted, _)| match wanted {
                FreeAxis::Name(name) => matches!(&declared, Dim::Free(Some(own)) if own == name),
                FreeAxis::Denotation(wanted) => denotation
                    .is_some_and(|own| !own.is_empty() && own.eq_ignore_ascii_case(wanted)),
            }) {
                if let (Dim::Fixed(own), FreeAxis::Name(name) | FreeAxis::Denotation(name)) =
                    (&*dim, wanted)
                    && own != size
                {
                    return Err(Error::Option(format!(
                        "'{name}' cannot be {size}: axis {axis} of '{}' is {own}",
                        port.name
                    )));
                }
                *dim = Dim::Fixed(*size);
            }
        }
    }
    Ok(())
}

/// Replaces the outputs' free sizes with the true ones, if the inputs' sizes are fixed. No shape in
/// `graph` may depend on data. What is wrong with the graph is left for planning to report.
pub fn infer_output_shapes(model: &mut Model, graph: &Graph, budget: Budget) {
    let is_free = |port: &Port| port.kind == Kind::Tensor && port.fixed_shape().is_none();
    if !model.outputs.iter().any(is_free) || !model.overridable.is_empty() {
        return;
    }
    let fixed = |port: &Port| Type::new(port.dtype, port.fixed_shape()?).ok();
    let Some(types) = model.inputs.iter().map(fixed).collect::<Option<Vec<_>>>() else { return };
    let operands = Vec::from_iter(types.iter().map(|ty| Operand { ty, value: None }));
    let Ok(typed) = fewmul_compiler::infer(graph, &operands, budget) else { return };
    for (port, output) in model.outputs.iter_mut().zip(typed.outputs()) {
        if is_free(port) {
            port.shape = Some(typed.shape(output.node).iter().copied().map(Dim::Fixed).collect());
        }
    }
}

/// The type of each of `ports`, with the given shape or else its default.
pub fn types(ports: &[Port], shapes: &[(&str, &[usize])]) -> Result<Vec<Type>, Error> {
    let input_type = |(port, shape): (&Port, Option<&[usize]>)| {
        if port.kind == Kind::Sequence {
            return Err(input_error(&port.name, format!("is a {port}, which has no one shape")));
        }
        let shape = shape.map(<[_]>::to_vec).or_else(|| default_shape(port));
        let free = || input_error(&port.name, format!("is {port}, so its shape must be given"));
        let ty = Type::new(port.dtype, shape.ok_or_else(free)?);
        let ty = ty.map_err(|fault| input_error(&port.name, format!("is too large: {fault}")))?;
        check(port, &ty).map(|()| ty)
    };
    ports.iter().zip(by_port(ports, shapes)?).map(input_type).collect()
}

/// A function that tells where the first port of a name is.
pub fn finder(ports: &[Port]) -> impl Fn(&str) -> Option<usize> {
    // Searching thousands of ports for each name would take quadratic time. But an index allocates, on every
    // run, so it is only made when the first few ports do not have a name.
    const FEW: usize = 16;
    let names = || ports.iter().map(|port| port.name.as_str());
    let index = LazyCell::new(move || BTreeMap::from_iter(names().zip(0..ports.len()).rev()));
    move |name| names().take(FEW).position(|own| own == name).or_else(|| index.get(name).copied())
}

/// Sorts named values into the order of `ports`.
pub fn by_port<T: Copy>(ports: &[Port], named: &[(&str, T)]) -> Result<Vec<Option<T>>, Error> {
    let (mut sorted, find) = (vec![None; ports.len()], finder(ports));
    for &(name, value) in named {
        let Some(at) = find(name) else {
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
