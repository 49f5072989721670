//! fewmul as a plugin execution provider of ONNX Runtime 1.23 and later.
//!
//! ONNX Runtime loads this library and offers it a graph. [`capability`] picks groups of nodes, which ONNX Runtime
//! fuses into one node each. [`translate`] turns a group into the messages that the importer reads, and a
//! [`group::Group`] runs it as a session.
//!
//! All `unsafe` code is in [`callbacks`], which ONNX Runtime calls, and in [`ort`], which calls ONNX Runtime.

mod callbacks;
mod capability;
mod error;
mod group;
mod ort;
mod partition;
mod provider;
mod release;
mod settings;
mod threads;
mod translate;
mod trial;
