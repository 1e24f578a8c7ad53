//! `#[distributed_lock]`.
//!
//! The upper of two attributes expands first, and so ends up innermost. Neither case below wants
//! that. Above `#[optimistic_update]`, the lock moves itself below it, in order to wrap the
//! transaction. Above other locks, it expands them all, so that they are taken from the top down.

mod emit;
mod keys;
mod parse;

use proc_macro2::TokenStream;
use quote::ToTokens;
use syn::{Attribute, Meta, Result};

use self::parse::Lock;
use crate::function::{Function, is_named};
use crate::{fallback, runtime, update};

pub const NAME: &str = "distributed_lock";

/// The variable that holds the request. It also marks a body that a lock has wrapped.
pub const REQUEST: &str = "__distributed_lock";

pub fn expand(options: TokenStream, item: TokenStream) -> TokenStream {
    let mut function: Function = match syn::parse2(item.clone()) {
        Ok(function) => function,
        Err(error) => return fallback::item(&error, &item),
    };
    let runtime = runtime::path();
    let others = function.attributes.extract_if(.., |a| is_named(a, NAME));
    let stack: Vec<_> = [options]
        .into_iter()
        .chain(others.map(options_of))
        .collect();

    if function
        .attributes
        .iter()
        .any(|a| is_named(a, update::NAME))
    {
        let moved = stack
            .iter()
            .map(|options| syn::parse_quote!(#[#runtime::distributed_lock(#options)]));
        function.attributes.extend(moved);
        return function.into_token_stream();
    }

    match parse_all(&stack, &function) {
        Ok(locks) => {
            let mut stacked = (locks.len() > 1).then_some(locks.len());
            for lock in locks.iter().rev() {
                function.work = emit::guarded_work(lock, stacked, &function, &runtime);
                stacked = Some(0);
            }
            function.into_token_stream()
        }
        Err(error) => {
            let bindings: Vec<_> = stack
                .iter()
                .filter_map(fallback::intended_binding)
                .collect();
            fallback::function(&error, function, &bindings)
        }
    }
}

fn parse_all(stack: &[TokenStream], function: &Function) -> Result<Vec<Lock>> {
    function.check("LockError")?;
    let parse = |options: &TokenStream| Lock::parse(options.clone(), &function.arguments);
    stack.iter().map(parse).collect()
}

fn options_of(attribute: Attribute) -> TokenStream {
    match attribute.meta {
        Meta::List(list) => list.tokens,
        Meta::Path(_) | Meta::NameValue(_) => TokenStream::new(),
    }
}
