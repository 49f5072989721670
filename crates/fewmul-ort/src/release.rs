//! What depends on ONNX Runtime's release, although its interface is the same.

/// The numbers of a release, such as 1.23.2.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub struct Release([u32; 3]);

impl Release {
    /// A part that is no number counts as 0.
    pub fn parse(version: &str) -> Self {
        let mut numbers = version.split('.').map(|part| part.parse().unwrap_or(0));
        Self([(); 3].map(|()| numbers.next().unwrap_or(0)))
    }

    /// 1.23.0 puts copies between its own nodes and a plugin's, and fails because it has no kernel for them.
    pub fn can_split(self) -> bool {
        self >= Self([1, 23, 1])
    }

    /// Whether a fused node is fed the values that only its branches and bodies read.
    pub fn feeds_captures(self) -> bool {
        self >= Self([1, 27, 0])
    }
}
