//! Steps of several layers, and the templates that find them.

pub mod depth_first;
pub mod horizontal;
pub mod templates;
