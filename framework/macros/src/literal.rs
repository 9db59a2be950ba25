//! Literals that several macros read.

use std::fmt::Display;
use std::time::Duration;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::parse::{Parse, ParseStream};
use syn::{Error, LitStr, Result};

/// A length of time, such as `"30s"`.
#[derive(Clone, Copy)]
pub struct Span(pub Duration);

impl Parse for Span {
    fn parse(input: ParseStream) -> Result<Self> {
        let text: LitStr = input.parse()?;
        pavane_protocol::parse_time_limit(&text.value())
            .map(Self)
            .map_err(|error| Error::new(text.span(), error))
    }
}

impl ToTokens for Span {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let millis = u64::try_from(self.0.as_millis()).unwrap_or(u64::MAX);
        tokens.extend(quote!(::std::time::Duration::from_millis(#millis)));
    }
}

/// Reads a string that must pass `check`.
pub fn checked<E: Display>(
    input: ParseStream,
    check: fn(&str) -> std::result::Result<(), E>,
) -> Result<LitStr> {
    let text: LitStr = input.parse()?;
    check(&text.value()).map_err(|error| Error::new(text.span(), error))?;
    Ok(text)
}

/// The code of an `Option`.
pub fn option(value: Option<impl ToTokens>) -> TokenStream {
    value.map_or(
        quote!(::std::option::Option::None),
        |value| quote!(::std::option::Option::Some(#value)),
    )
}
