//! The macros of Pavane. The crates `pavane` and `pavane-events` export and document them.
//!
//! Generated code has to name a crate that its user depends on. So the derives and `saga!` each
//! have two entry points: one names `pavane`, and the shared one names `pavane_events`.

mod derive;
mod handlers;
mod literal;
mod saga;

use proc_macro::TokenStream;
use quote::{ToTokens, quote_spanned};

/// The crate through which generated code reaches Pavane's traits.
#[derive(Clone, Copy)]
enum Root {
    Pavane,
    PavaneEvents,
}

impl Root {
    /// The crate's path, placed so that an error in the code around it points at `span`.
    fn at(self, span: proc_macro2::Span) -> proc_macro2::TokenStream {
        match self {
            Self::Pavane => quote_spanned!(span=> ::pavane),
            Self::PavaneEvents => quote_spanned!(span=> ::pavane_events),
        }
    }
}

impl ToTokens for Root {
    fn to_tokens(&self, tokens: &mut proc_macro2::TokenStream) {
        tokens.extend(self.at(proc_macro2::Span::call_site()));
    }
}

/// Parses a macro's input and generates its code, or else a compile error.
fn expand<T: syn::parse::Parse>(
    input: TokenStream,
    generate: impl FnOnce(T) -> syn::Result<proc_macro2::TokenStream>,
) -> TokenStream {
    match syn::parse(input).and_then(generate) {
        Ok(code) => code.into(),
        Err(error) => error.into_compile_error().into(),
    }
}

#[proc_macro_derive(Event, attributes(event))]
pub fn event(input: TokenStream) -> TokenStream {
    expand(input, |item| derive::event(Root::Pavane, &item))
}

#[proc_macro_derive(SharedEvent, attributes(event))]
pub fn shared_event(input: TokenStream) -> TokenStream {
    expand(input, |item| derive::event(Root::PavaneEvents, &item))
}

#[proc_macro_derive(Entity, attributes(entity))]
pub fn entity(input: TokenStream) -> TokenStream {
    expand(input, |item| derive::entity(Root::Pavane, &item))
}

#[proc_macro_derive(SharedEntity, attributes(entity))]
pub fn shared_entity(input: TokenStream) -> TokenStream {
    expand(input, |item| derive::entity(Root::PavaneEvents, &item))
}

#[proc_macro]
pub fn saga(input: TokenStream) -> TokenStream {
    expand(input, |saga| saga::expand(Root::Pavane, &saga))
}

#[proc_macro]
pub fn shared_saga(input: TokenStream) -> TokenStream {
    expand(input, |saga| saga::expand(Root::PavaneEvents, &saga))
}

#[proc_macro_attribute]
pub fn handlers(arguments: TokenStream, block: TokenStream) -> TokenStream {
    expand(arguments, |_: syn::parse::Nothing| {
        Ok(handlers::expand(None, syn::parse(block)?))
    })
}

#[proc_macro_attribute]
pub fn view(arguments: TokenStream, block: TokenStream) -> TokenStream {
    expand(arguments, |view| {
        Ok(handlers::expand(Some(&view), syn::parse(block)?))
    })
}
