//! Wraps a function's work in a retry loop.
//!
//! ```text
//! #[optimistic_update(db = pool)]
//! async fn rename(pool: &PgPool, name: String) -> Result<(), AppError> { work }
//! ```
//!
//! becomes
//!
//! ```text
//! async fn rename(pool: &PgPool, name: String) -> Result<(), AppError> {
//!     let update = Update::new(&Site { .. }, 0).db(&pool, Default);
//!     update.run(move |mut attempts| async move {
//!         loop {
//!             let name = name.clone();
//!             let tx = attempts.begin().await?;
//!             let result = async { let name = name; let tx = tx; work }.await;
//!             if let Some(finished) = attempts.finish(Some(result)).await? {
//!                 return Ok(finished);
//!             }
//!         }
//!     }).await?
//! }
//! ```
//!
//! The inner block is not `move`, or the first attempt would take `self: Arc<Self>` with it. With
//! `batch`, a `Watchdog` awaits that block, and gives `None` if it has to stop it.

use proc_macro2::{Ident, Span, TokenStream, TokenTree};
use quote::{quote, quote_spanned};
use syn::FnArg;
use syn::spanned::Spanned;
use syn::visit_mut::VisitMut;

use super::parse::{Isolation, Update};
use crate::arguments::{Argument, Bindings, Passing};
use crate::function::{Form, Function, is_named, local};
use crate::tokens::rewrite_moves;
use crate::{lock, runtime};

pub fn retrying(update: &Update, mut function: Function, runtime: &TokenStream) -> Function {
    let (request, attempts, result) = (local("__update"), local("__attempts"), local("__result"));
    // Such a body would leave every batch that it entered.
    let is_batched = update.batch && !takes_connection(&function.work, &update.bind);
    let start = start(update, &function, runtime);
    let batch = is_batched.then(|| quote!(.batch()));
    let copies = repeated(&function).map(|argument| copy(argument, runtime));
    let tx = &update.bind;
    let attempt = attempt(update, &function);
    let attempt = match is_batched {
        true => {
            quote!(#runtime::__private::Watchdog::new(#tx).run(::core::pin::pin!(#attempt)).await)
        }
        false => quote!(::core::option::Option::Some(#attempt.await)),
    };
    let run = quote! {
        #request.run(move |mut #attempts| async move {
            loop {
                #(#copies)*
                let #tx = #attempts.begin().await?;
                let #result = #attempt;
                if let ::core::option::Option::Some(#result) = #attempts.finish(#result).await? {
                    return ::core::result::Result::Ok(#result);
                }
            }
        })
    };
    let run = match function.form {
        Form::Blocking => quote!(#runtime::__private::block_on(#run)),
        Form::Async | Form::Deferred(_) => quote!(#run.await),
    };
    let run = function.flatten(&run);
    function.work = quote! {
        let #request = #start #batch;
        #run
    };

    // Only the copies are changed now.
    for input in &mut function.signature.inputs {
        if let FnArg::Typed(typed) = input {
            Bindings(|binding: &mut syn::PatIdent| binding.mutability = None)
                .visit_pat_mut(&mut typed.pat);
        }
    }
    function
}

fn start(update: &Update, function: &Function, runtime: &TokenStream) -> TokenStream {
    let template = update.key.as_ref().map_or("", |key| &key.source);
    let site = runtime::site(runtime, &function.signature.ident, template);
    let stacked = function
        .attributes
        .iter()
        .filter(|a| is_named(a, lock::NAME))
        .count();
    let isolation = match update.isolation {
        Isolation::Default => quote!(Default),
        Isolation::ReadCommitted => quote!(ReadCommitted),
        Isolation::RepeatableRead => quote!(RepeatableRead),
        Isolation::Serializable => quote!(Serializable),
    };
    let db = update.db.as_ref().map(|pool| {
        let pool = quote_spanned!(pool.span()=> &#pool);
        quote!(.db(#pool, #runtime::__private::Isolation::#isolation))
    });
    let attempts = update
        .attempts
        .as_ref()
        .map(|count| quote!(.attempts(#count)));
    let timeout = update
        .timeout
        .as_ref()
        .map(|timeout| quote!(.timeout(#timeout)));
    let key = update
        .key
        .as_ref()
        .map(|key| &key.display)
        .map(|key| quote!(.key(#key)));
    quote!(#runtime::__private::Update::new(#site, #stacked) #db #attempts #timeout #key)
}

/// Whether the tokens hold `tx.connection`.
fn takes_connection(work: &TokenStream, tx: &Ident) -> bool {
    let tokens: Vec<_> = work.clone().into_iter().collect();
    (0..tokens.len()).any(|index| match &tokens[index..] {
        [TokenTree::Group(group), ..] => takes_connection(&group.stream(), tx),
        [
            TokenTree::Ident(receiver),
            TokenTree::Punct(dot),
            TokenTree::Ident(method),
            ..,
        ] => receiver == tx && dot.as_char() == '.' && method == "connection",
        _ => false,
    })
}

/// The arguments of which each attempt gets its own copy.
fn repeated(function: &Function) -> impl Iterator<Item = &Argument> {
    let arguments = function
        .arguments
        .iter()
        .filter(|argument| argument.name != "self");
    arguments.filter(|argument| argument.passing == Passing::Owned || argument.mutable)
}

/// The copy is made outside the attempt's block, which would need `Sync` to borrow the original.
fn copy(argument: &Argument, runtime: &TokenStream) -> TokenStream {
    let Argument {
        name, conditions, ..
    } = argument;
    let original = quote_spanned!(Span::call_site().located_at(name.span())=> &#name);
    quote!(#(#conditions)* let #name = #runtime::__private::Repeatable::for_attempt(#original);)
}

fn attempt(update: &Update, function: &Function) -> TokenStream {
    let moves = repeated(function).map(
        |Argument {
             name,
             conditions,
             mutable,
             ..
         }| {
            let mutable = mutable.then(|| quote!(mut));
            quote!(#(#conditions)* #[allow(unused_variables)] let #mutable #name = #name;)
        },
    );
    let mut work = function.work.clone();
    if let Form::Deferred(_) = function.form {
        // `#[async_trait]` moves `self` and the other arguments into the block.
        let owns_self = function
            .arguments
            .iter()
            .any(|a| a.name == "self" && a.passing == Passing::Owned);
        work = rewrite_moves(work, &|pattern, source| {
            if owns_self && source == "self" {
                return Some(quote!(let #(#pattern)* = ::core::clone::Clone::clone(&#source);));
            }
            let is_argument = function
                .arguments
                .iter()
                .any(|argument| argument.name == *source);
            (is_argument && source != "self")
                .then(|| quote!(#[allow(unused_variables)] let #(#pattern)* = #source;))
        });
    }
    let (hint, tx) = (function.result_hint(), &update.bind);
    let block = function.block(quote! {
        #hint
        #(#moves)*
        #[allow(unused_variables)]
        let #tx = #tx;
        #work
    });
    quote!(async #block)
}
