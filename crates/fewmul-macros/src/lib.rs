//! The attribute that compiles a CPU kernel for its ISA.
//!
//! This crate is internal to fewmul and may change in any release; depend on `fewmul` instead.

use proc_macro::TokenStream;
use quote::{format_ident, quote};
use syn::{Error, FnArg, ItemFn, parse_macro_input, parse_quote};

/// How many arguments `BaseIsa::enter` passes on.
const ARGUMENTS: usize = 6;

/// Compiles a function of `fewmul-cpu` with the instructions of the ISA that is its first argument.
///
/// The body becomes a closure for that ISA's `enter`. The arguments are passed to it and not captured,
/// so they stay in registers, and the compiler still knows that references do not alias.
#[proc_macro_attribute]
pub fn simd(_: TokenStream, item: TokenStream) -> TokenStream {
    let mut function = parse_macro_input!(item as ItemFn);
    let signature = &mut function.sig;
    let has_receiver = signature.receiver().is_some();
    if has_receiver || !(1..=ARGUMENTS).contains(&signature.inputs.len()) {
        let message = format!("a kernel takes 1 to {ARGUMENTS} arguments, and no `self`");
        return Error::new_spanned(signature, message).into_compile_error().into();
    }

    let (mut parameters, mut arguments) = (Vec::new(), Vec::new());
    for (i, input) in signature.inputs.iter_mut().enumerate() {
        if let FnArg::Typed(input) = input {
            let (pattern, name) = (&input.pat, format_ident!("argument_{i}"));
            parameters.push(quote!(#pattern));
            arguments.push(quote!(#name));
            input.pat = parse_quote!(#name);
        }
    }
    parameters.resize(ARGUMENTS, quote!(()));
    arguments.resize(ARGUMENTS, quote!(()));

    let (isa, body) = (&arguments[0], &function.block);
    function.block = parse_quote!({
        crate::isa::BaseIsa::enter(#isa, #(#arguments,)* #[inline(always)] |#(#parameters),*| #body)
    });
    quote!(#function).into()
}
