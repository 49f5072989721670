//! Steps of several layers, and the templates that find them.

pub mod attention;
pub mod depth_first;
pub mod group_norm;
pub mod horizontal;
pub mod prologue;
pub mod shuffle;
pub mod templates;
