//! The macros of Pavane. The `pavane` crate exports and documents them.

mod derive;
mod handlers;
mod literal;
mod saga;

use proc_macro::TokenStream;

fn expand(result: syn::Result<proc_macro2::TokenStream>) -> TokenStream {
    result.unwrap_or_else(syn::Error::into_compile_error).into()
}

#[proc_macro_derive(Event, attributes(event))]
pub fn event(input: TokenStream) -> TokenStream {
    expand(syn::parse(input).and_then(derive::event))
}

#[proc_macro_derive(Entity, attributes(entity))]
pub fn entity(input: TokenStream) -> TokenStream {
    expand(syn::parse(input).and_then(derive::entity))
}

#[proc_macro]
pub fn saga(input: TokenStream) -> TokenStream {
    expand(syn::parse(input).and_then(saga::expand))
}

#[proc_macro_attribute]
pub fn handlers(arguments: TokenStream, block: TokenStream) -> TokenStream {
    expand(
        syn::parse::<syn::parse::Nothing>(arguments)
            .and_then(|_| handlers::expand(None, syn::parse(block)?)),
    )
}

#[proc_macro_attribute]
pub fn view(arguments: TokenStream, block: TokenStream) -> TokenStream {
    expand(syn::parse(arguments).and_then(|view| handlers::expand(Some(view), syn::parse(block)?)))
}
