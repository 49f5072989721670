//! What the quantiser tells its caller.

use serde::Serialize;

/// What quantisation has cost. Each error is an L2 distance from the float model, relative to its norm.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// The number of calibration samples.
    pub samples: usize,
    /// How many of them the errors are measured on: up to 8, spread over the set.
    pub measured_samples: usize,
    /// The quantised layers, in order.
    pub layers: Vec<LayerError>,
    /// The layers that could have been quantised and were not, in order.
    pub float_layers: Vec<FloatLayer>,
    /// The model's outputs, in order.
    pub outputs: Vec<OutputError>,
}

/// One quantised layer.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct LayerError {
    /// The float model's nodes that it stands for.
    pub nodes: Vec<String>,
    /// Its operator, and the activation if it has one.
    pub operators: Vec<String>,
    /// The scale of its result.
    pub scale: f32,
    /// The zero point of its result.
    pub zero_point: i32,
    /// The error of its weights, if it has any.
    pub weight_error: Option<f64>,
    /// The error that rounding and clipping its result would make in the float model.
    pub rounding_error: f64,
    /// The error of its result in the quantised model, which includes that of all earlier layers.
    pub error: f64,
}

/// A layer whose result stays in float.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct FloatLayer {
    /// The float model's nodes that it stands for.
    pub nodes: Vec<String>,
    /// Its operator, and the activation if it has one.
    pub operators: Vec<String>,
    /// Why it stays in float.
    pub reason: FloatReason,
    /// For [`FloatReason::Follows`], the node whose result has the small values.
    pub follows: Option<String>,
    /// The error of its weights, if they and its operand are quantised all the same.
    pub weight_error: Option<f64>,
}

/// Why a layer stays in float.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FloatReason {
    /// The caller has named it.
    Requested,
    /// The limit on the outputs' error needs it.
    ErrorLimit,
    /// One scale would destroy an operand, or a part of its result.
    SharedScale,
    /// One scale would destroy a part of what it reads from an earlier node.
    Follows,
    /// It only moves values between float operators.
    FloatNeighbours,
}

/// One of the model's outputs.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OutputError {
    /// The output's name.
    pub name: String,
    /// The largest error of a channel, a joined part or the whole. It is infinite if the shape has
    /// changed, as that of a list of detections may.
    pub error: f64,
    /// The error of all its elements together, in which the largest hide the others.
    pub whole_error: f64,
    /// The channel or part that has the largest error, unless the whole has.
    pub worst_part: Option<OutputPart>,
}

/// A channel or a joined part of an output.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct OutputPart {
    /// The least box around it as a NumPy index, such as `[:, 4:84, :]`.
    pub index: String,
    /// The node that it comes from.
    pub node: String,
}
