//! The slow, obvious interpreter that judges every back end. Its sums are in float64.

pub use crate::distance::{Distance, relative_error};
use crate::{
    Graph, GraphError, Node, Op, Tensor, TensorView, Type, interrupt,
    ops::{Operands, Operator},
    tensor::check_size,
};

fn operator(node: &Node) -> &dyn Operator {
    node.op.operator().expect("inputs and constants are not evaluated")
}

/// Checks an operation's operands, and gives the type of its result.
pub fn infer(node: &Node, operands: Operands) -> Result<Type, GraphError> {
    interrupt::check().map_err(|fault| node.error(fault))?;
    // `Tensor::vector` can make an operand that no `Type::new` has seen.
    let sizes = operands.0.iter().try_for_each(|operand| check_size(&operand.ty.shape));
    sizes.and_then(|()| operator(node).infer(operands)).map_err(|fault| node.error(fault))
}

/// The result of an operation whose type has been inferred.
pub fn compute(node: &Node, operands: Operands, ty: &Type) -> Result<Tensor, GraphError> {
    let result = match ty.elements() {
        0 if !node.op.is_sized_by_data() => Tensor::sample(ty.dtype, &ty.shape, 0),
        _ => operator(node).evaluate(operands, ty),
    };
    // An interrupt may have cut the operator's loops short.
    interrupt::check().and(result).map_err(|fault| node.error(fault))
}

/// Evaluates one operation of a verified graph.
pub fn evaluate(node: &Node, inputs: &[TensorView]) -> Result<Tensor, GraphError> {
    Operands::with_values(inputs, |operands| compute(node, operands, &infer(node, operands)?))
}

/// Does what [`evaluate`] does, on owned tensors.
pub fn evaluate_tensors<'a>(
    node: &Node,
    inputs: impl IntoIterator<Item = &'a Tensor>,
) -> Result<Tensor, GraphError> {
    evaluate(node, &Vec::from_iter(inputs.into_iter().map(Tensor::view)))
}

/// Evaluates a whole graph.
///
/// # Panics
/// If there are fewer `inputs` than the graph has.
pub fn run(graph: &Graph, inputs: &[TensorView]) -> Result<Vec<Tensor>, GraphError> {
    graph.verify()?;
    let mut inputs = inputs.iter();
    let mut uses_left = graph.use_counts();
    let mut values: Vec<Option<Tensor>> = Vec::new();
    fn live(value: &Option<Tensor>) -> &Tensor {
        value.as_ref().expect("a value is dropped only after its last use")
    }
    for (_, node) in graph.nodes() {
        let value = match &node.op {
            Op::Input => {
                let input = inputs.next().expect("one tensor for each input");
                input.copy_until_stopped().map_err(|fault| node.error(fault))?
            }
            Op::Constant(tensor) => tensor.clone(),
            _ => evaluate_tensors(node, node.inputs.iter().map(|id| live(&values[id.index()])))?,
        };
        values.push(Some(value));
        for input in &node.inputs {
            uses_left[input.index()] -= 1;
            if uses_left[input.index()] == 0 {
                values[input.index()] = None;
            }
        }
    }
    Ok(graph.outputs().iter().map(|output| live(&values[output.node.index()]).clone()).collect())
}
