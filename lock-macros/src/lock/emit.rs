//! Wraps a function's work in a lock.
//!
//! ```text
//! #[distributed_lock(key = "seat:{id}", ttl = "5s")]
//! async fn book(id: u64) -> Result<Ticket, AppError> { work }
//! ```
//!
//! becomes
//!
//! ```text
//! async fn book(id: u64) -> Result<Ticket, AppError> {
//!     let request = lock(&Site { .. }, format_args!("seat:{}", id)).ttl(Duration::new(5, 0));
//!     request.run_made(move |_| async move { work }).await?
//! }
//! ```
//!
//! The request has a statement of its own, so that no temporary of an option outlives it. The
//! body goes in a closure, since each layer that passed its future on would hold a copy's room.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;

use super::REQUEST;
use super::keys::Keys;
use super::parse::{Lock, OnLost, Wait};
use crate::arguments::Passing;
use crate::function::{Form, Function, local};
use crate::runtime;
use crate::tokens::{mentions, rewrite_moves};

/// Where a function has several locks, only the innermost knows whether the body has started, and
/// so it sets the lock delay of them all. `stacked` is then their number for it, and 0 for the others.
pub fn guarded_work(
    lock: &Lock,
    stacked: Option<usize>,
    function: &Function,
    runtime: &TokenStream,
) -> TokenStream {
    let request = local(REQUEST);
    let start = start(&lock.keys, function, runtime);
    let settings = settings(lock, runtime);
    let stacked = stacked.map(|locks| quote!(.delayed_locks(#locks)));
    let run = run(lock, function, &start);
    let result = function.flatten(&quote!(#request.#run));
    quote! {
        let #request = #start #settings #stacked;
        #result
    }
}

fn start(keys: &Keys, function: &Function, runtime: &TokenStream) -> TokenStream {
    let (constructor, source, keys) = match keys {
        Keys::One(key) => (quote!(lock), key.source.clone(), key.display.clone()),
        Keys::Listed(keys) => {
            let sources: Vec<_> = keys.iter().map(|key| key.source.as_str()).collect();
            let displays = keys.iter().map(|key| &key.display);
            (
                quote!(lock_all),
                sources.join(", "),
                quote!([#(#displays),*]),
            )
        }
        Keys::Computed(keys) => {
            let keys = keys.to_token_stream();
            (quote!(lock_all), keys.to_string(), keys)
        }
    };
    let site = runtime::site(runtime, &function.signature.ident, &source);
    quote!(#runtime::__private::#constructor(#site, #keys))
}

fn settings(lock: &Lock, runtime: &TokenStream) -> TokenStream {
    let calls = [
        lock.locks
            .as_ref()
            .map(|locks| quote_spanned!(locks.span()=> .locks(&#locks))),
        lock.backend.as_ref().map(|name| quote!(.backend(#name))),
        lock.ttl.as_ref().map(|ttl| quote!(.ttl(#ttl))),
        lock.renew.then(|| quote!(.renew())),
        lock.wait.as_ref().map(|wait| match wait {
            Wait::For(limit) => quote!(.wait(#limit)),
            Wait::Forever => quote!(.wait_forever()),
        }),
        lock.shared.then(|| quote!(.shared())),
        lock.permits.as_ref().map(|count| quote!(.permits(#count))),
        lock.hold_at_most
            .as_ref()
            .map(|most| quote!(.hold_at_most(#most))),
        lock.hold_at_least
            .as_ref()
            .map(|least| quote!(.hold_at_least(#least))),
        lock.lock_delay
            .as_ref()
            .map(|delay| quote!(.lock_delay(#delay))),
        matches!(lock.on_lost, OnLost::Finish).then(|| quote!(.on_lost(#runtime::OnLost::Finish))),
    ];
    calls.into_iter().flatten().collect()
}

fn run(lock: &Lock, function: &Function, start: &TokenStream) -> TokenStream {
    let work = work(lock, function, start);
    let hint = function.result_hint();
    match (&function.form, &lock.bind) {
        (Form::Blocking, bind) => {
            let lease = bind.as_ref().map_or(quote!(_), ToTokens::to_token_stream);
            let (result, block) = (function.result_type(), function.block(work));
            quote!(run_blocking(move |#lease| -> #result #block))
        }
        (_, None) => {
            let block = function.block(quote!(#hint #work));
            quote!(run_made(move |_| async move #block).await)
        }
        (_, Some(name)) => {
            let lease = local("__lease");
            let block = function.block(quote!(#hint let #name = &#lease; #work));
            quote!(run_made(move |#lease| {
                let #lease = ::core::clone::Clone::clone(#lease);
                async move #block
            }).await)
        }
    }
}

fn work(lock: &Lock, function: &Function, start: &TokenStream) -> TokenStream {
    let work = &function.work;
    if let Form::Deferred(_) = function.form {
        // `#[async_trait]` binds each argument anew, which leaves one that only we use unused.
        return rewrite_moves(work.clone(), &|pattern, source| {
            let name = source.to_string();
            (mentions(start, &name) || mentions(&lock.values, &name))
                .then(|| quote!(#[allow(unused_variables)] let #(#pattern)* = #source;))
        });
    }

    // Captures drop in the order of their first use. Naming the owned arguments, last first, drops
    // them as the function would have, and under the lock. An option may have consumed one.
    let owned: Vec<_> = (function.arguments.iter().rev())
        .filter(|argument| argument.passing == Passing::Owned && argument.conditions.is_empty())
        .map(|argument| &argument.name)
        .filter(|name| !mentions(&lock.values, &name.to_string()))
        .collect();
    let capture = (!owned.is_empty()).then(|| quote!(let _ = (#(&#owned,)*);));
    quote!(#capture #work)
}
