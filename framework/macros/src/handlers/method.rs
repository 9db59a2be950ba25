//! The code that erases the types of one method, so that the runtime can call it.
//!
//! The generated code has two stages. The first decodes the events and works out the entities'
//! keys. The second runs once the entities are loaded: it opens them, calls the user's method, and
//! writes them back.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{Ident, Path, ReturnType};

use super::signature::{Database, EntityParameter, EventParameter, Method, Parameter};

/// What a method returns, which decides how that becomes an `Answer`.
#[derive(Clone, Copy)]
pub enum Returns<'a> {
    /// `Result<()>` or nothing.
    Done,
    /// The `Outcome` or `Deferred` of this step.
    Outcome(&'a Path),
    /// The request for this step's child saga.
    Child(&'a Path),
    /// The output of this step, from its `then` method.
    Output(&'a Path),
}

/// The statements that the parameters need, in the order in which they run.
#[derive(Default)]
struct Statements {
    decode_events: TokenStream,
    /// Binds the events to the user's own names, for the key expressions.
    name_events: TokenStream,
    choose_keys: TokenStream,
    open_entities: TokenStream,
    close_entities: TokenStream,
}

impl Statements {
    /// Returns the argument for the parameter.
    fn add_event(&mut self, local: &Ident, parameter: &EventParameter) -> TokenStream {
        let event = &parameter.event;
        let argument = if parameter.optional {
            self.decode_events
                .extend(quote!(let #local = __p::optional::<#event>(__payloads)?;));
            quote!(#local.as_ref())
        } else {
            self.decode_events
                .extend(quote!(let #local = __p::required::<#event>(__payloads)?;));
            quote!(&#local)
        };
        if let Some(name) = &parameter.name {
            self.name_events.extend(quote!(let #name = #argument;));
        }
        argument
    }

    /// Returns the argument for the parameter.
    fn add_entities(&mut self, local: &Ident, parameter: &EntityParameter) -> TokenStream {
        let holder = &parameter.holder;
        let key = match &parameter.key {
            Some(key) => quote!(#key),
            None => quote!(call.key()?),
        };
        self.choose_keys
            .extend(quote!(let #local = <#holder>::choose(call, &mut __keys, #key)?;));

        if parameter.mutable {
            self.open_entities
                .extend(quote!(let mut #local = <#holder>::open(__cx, #local)?;));
            self.close_entities.extend(quote!(#local.close(__cx)?;));
            quote!(&mut #local)
        } else {
            self.open_entities
                .extend(quote!(let #local = <#holder>::open(__cx, #local)?;));
            quote!(&#local)
        }
    }
}

/// An expression of the type `pavane::dynamic::Method`. `checks` are statements that only have to
/// compile.
pub fn erase(method: &Method, checks: TokenStream, returns: Returns<'_>) -> TokenStream {
    let mut statements = Statements::default();
    let mut copy_call = TokenStream::new();
    let mut arguments = Vec::new();
    for (position, parameter) in method.parameters.iter().enumerate() {
        let local = format_ident!("__parameter{position}");
        arguments.push(match parameter {
            Parameter::Event(event) => statements.add_event(&local, event),
            Parameter::Entities(entities) => statements.add_entities(&local, entities),
            Parameter::Context(_) => quote!(__cx),
            Parameter::Call => {
                // It is a copy, since the method may borrow the context mutably too.
                copy_call = quote!(let __call = ::pavane::Call::clone(__cx););
                quote!(&__call)
            }
            Parameter::Sql(..) => quote!(__p::FromSql::take(__sql)?),
        });
    }
    let Statements {
        decode_events,
        name_events,
        choose_keys,
        open_entities,
        close_entities,
    } = statements;

    let mode = mode(method);
    let event_names = method.events().map(|EventParameter { event, .. }| {
        quote_spanned!(event.span()=> <#event as ::pavane::Event>::NAME)
    });
    let call_and_answer = call_and_answer(method, &arguments, close_entities, returns);

    // A key expression sees `call`, which therefore has no prefix that would hide it.
    quote! {{
        #checks
        let __this = self.clone();
        __p::method(#mode, &[#(#event_names),*], move |call, __payloads| {
            #decode_events
            #[allow(unused_mut)]
            let mut __keys = Vec::new();
            #name_events
            #choose_keys
            let __this = __this.clone();
            Ok(__p::Prepared::new(__keys, move |__cx, __sql| Box::pin(async move {
                #copy_call
                #open_entities
                #call_and_answer
            })))
        })
    }}
}

fn mode(method: &Method) -> TokenStream {
    match method.database() {
        Some(Database::Any) => quote!(__p::Mode::Sql(__p::Database::Any)),
        Some(Database::Sqlite) => quote!(__p::Mode::Sql(__p::Database::Sqlite)),
        Some(Database::Postgres) => quote!(__p::Mode::Sql(__p::Database::Postgres)),
        None if method.is_async => quote!(__p::Mode::Outside),
        None => quote!(__p::Mode::Plain),
    }
}

fn call_and_answer(
    method: &Method,
    arguments: &[TokenStream],
    close_entities: TokenStream,
    returns: Returns<'_>,
) -> TokenStream {
    let name = &method.name;
    let mut call = quote!(__this.#name(#(#arguments),*));
    if method.is_async {
        call.extend(quote!(.await));
    }

    // An error about what the method returns points at its return type.
    let span = match &method.returns {
        ReturnType::Type(_, written) => written.span(),
        ReturnType::Default => name.span(),
    };
    let returned = Ident::new("__returned", span);
    let answer = match returns {
        Returns::Done => quote_spanned!(span=> __p::done(#returned)),
        Returns::Outcome(step) => quote_spanned!(span=> __p::outcome(#step, #returned)),
        Returns::Child(step) => quote_spanned!(span=> __p::spawned(#step, #returned)),
        Returns::Output(step) => quote_spanned!(span=> __p::output(#step, #returned)),
    };
    quote! {
        let #returned = #call;
        #close_entities
        #answer
    }
}
