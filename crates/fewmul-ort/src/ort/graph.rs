//! Graphs and their nodes.

use std::{
    ffi::c_char,
    ptr::{self, NonNull},
};

use ort_sys::{OrtGraph, OrtNode};

use super::{
    Attribute, Owned, Ref, Value,
    abi::{API_VERSION, OrtEpApi, OrtEpGraphSupportInfo, OrtNodeFusionOptions},
    check, required, text,
};
use crate::error::Result;

pub type Graph<'g> = Ref<'g, OrtGraph>;
pub type Node<'g> = Ref<'g, OrtNode>;
/// Takes the groups of a graph's nodes that we run.
pub type Support<'g> = Ref<'g, OrtEpGraphSupportInfo>;

fn all<T>(objects: Result<Vec<Option<T>>>) -> Result<Vec<T>> {
    objects?.into_iter().map(required).collect()
}

impl<'g> Graph<'g> {
    /// Each node comes after those that it reads from.
    pub fn nodes(self) -> Result<Vec<Node<'g>>> {
        all(self.parts(self.api.Graph_GetNumNodes, self.api.Graph_GetNodes))
    }

    pub fn inputs(self) -> Result<Vec<Value<'g>>> {
        all(self.parts(self.api.Graph_GetNumInputs, self.api.Graph_GetInputs))
    }

    pub fn outputs(self) -> Result<Vec<Value<'g>>> {
        all(self.parts(self.api.Graph_GetNumOutputs, self.api.Graph_GetOutputs))
    }

    pub fn initializers(self) -> Result<Vec<Value<'g>>> {
        all(self.parts(self.api.Graph_GetNumInitializers, self.api.Graph_GetInitializers))
    }

    /// Whether it is a branch or a body. Release 1.23 gives no parent, but such a graph seldom has the main one's name.
    pub fn is_nested(self) -> Result<bool> {
        Ok(self.part(self.api.Graph_GetParentNode)?.is_some()
            || self.text(self.api.Graph_GetName)? != self.main_name()?)
    }

    /// The name of the model's main graph.
    fn main_name(self) -> Result<String> {
        let (api, mut metadata, mut allocator, mut name) =
            (self.api, ptr::null_mut(), ptr::null_mut(), ptr::null_mut());
        // SAFETY: the graph is alive and is only read. The metadata is ours, and so is the name, a C string from `allocator`.
        unsafe {
            check(api, (api.Graph_GetModelMetadata)(self.raw(), &mut metadata))?;
            let metadata = Owned {
                api,
                pointer: required(NonNull::new(metadata))?,
                release: api.ReleaseModelMetadata,
            };
            check(api, (api.GetAllocatorWithDefaultOptions)(&mut allocator))?;
            check(
                api,
                (api.ModelMetadataGetGraphName)(metadata.borrow().raw(), allocator, &mut name),
            )?;
            let copy = text(name);
            check(api, (api.AllocatorFree)(allocator, name.cast())).map(|()| copy)
        }
    }

    /// Each domain, and its version.
    pub fn opsets(self) -> Result<Vec<(String, i64)>> {
        let count = self.get(self.api.Graph_GetNumOperatorSets)?;
        let (mut domains, mut versions) = (vec![ptr::null(); count], vec![0; count]);
        // SAFETY: both arrays have `count` items, and the names are C strings that the graph owns.
        unsafe {
            let fill = self.api.Graph_GetOperatorSets;
            check(self.api, fill(self.raw(), domains.as_mut_ptr(), versions.as_mut_ptr(), count))?;
            Ok(domains.into_iter().map(|domain| text(domain)).zip(versions).collect())
        }
    }
}

impl<'g> Node<'g> {
    pub fn name(self) -> Result<String> {
        self.text(self.api.Node_GetName)
    }

    pub fn domain(self) -> Result<String> {
        self.text(self.api.Node_GetDomain)
    }

    pub fn op_type(self) -> Result<String> {
        self.text(self.api.Node_GetOperatorType)
    }

    /// The provider that has taken it, or nothing.
    pub fn provider(self) -> Result<String> {
        self.text(self.api.Node_GetEpName)
    }

    /// `None` stands for one that is left out.
    pub fn inputs(self) -> Result<Vec<Option<Value<'g>>>> {
        self.parts(self.api.Node_GetNumInputs, self.api.Node_GetInputs)
    }

    /// `None` stands for one that is left out.
    pub fn outputs(self) -> Result<Vec<Option<Value<'g>>>> {
        self.parts(self.api.Node_GetNumOutputs, self.api.Node_GetOutputs)
    }

    /// The values that its branches or its body take from outside.
    pub fn captures(self) -> Result<Vec<Value<'g>>> {
        all(self.parts(self.api.Node_GetNumImplicitInputs, self.api.Node_GetImplicitInputs))
    }

    /// Its inputs, and then its captures.
    pub fn operands(self) -> Result<Vec<Value<'g>>> {
        Ok(self.inputs()?.into_iter().flatten().chain(self.captures()?).collect())
    }

    /// They include the defaults of those that the file leaves out.
    pub fn attributes(self) -> Result<Vec<Attribute<'g>>> {
        all(self.parts(self.api.Node_GetNumAttributes, self.api.Node_GetAttributes))
    }

    /// Its branches or its body, each after its attribute's name.
    pub fn subgraphs(self) -> Result<Vec<(String, Graph<'g>)>> {
        let count = self.get(self.api.Node_GetNumSubgraphs)?;
        let (mut graphs, mut names) =
            (vec![ptr::null(); count], vec![ptr::null::<c_char>(); count]);
        // SAFETY: both arrays have `count` items, and the node owns the graphs and the C strings.
        unsafe {
            let fill = self.api.Node_GetSubgraphs;
            check(self.api, fill(self.raw(), graphs.as_mut_ptr(), count, names.as_mut_ptr()))?;
            let named = |(name, graph)| Ok((text(name), required(Ref::new(self.api, graph))?));
            names.into_iter().zip(graphs).map(named).collect()
        }
    }
}

impl<'g> Support<'g> {
    /// Has ONNX Runtime fuse `nodes` into one for us. We copy their weights, so it may free its own.
    pub fn fuse(self, nodes: &[Node<'g>]) -> Result<()> {
        let nodes = Vec::from_iter(nodes.iter().map(|node| node.raw().cast_const()));
        let options =
            OrtNodeFusionOptions { version: API_VERSION, drop_constant_initializers: true };
        let add = OrtEpApi::of(self.api).add_nodes_to_fuse;
        // SAFETY: the nodes are alive, and the function copies the array and the options.
        check(self.api, unsafe { add(self.raw(), nodes.as_ptr(), nodes.len(), &options) })
    }
}
