//! Literals that several macros read or write.

use std::fmt::Display;
use std::time::Duration;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::parse::{Parse, ParseStream};
use syn::{Error, LitStr, Result};

/// A length of time, such as `"30s"`.
#[derive(Clone, Copy)]
pub struct TimeLimit(pub Duration);

impl Parse for TimeLimit {
    fn parse(input: ParseStream) -> Result<Self> {
        let text: LitStr = input.parse()?;
        match pavane_protocol::parse_time_limit(&text.value()) {
            Ok(duration) => Ok(Self(duration)),
            Err(error) => Err(Error::new(text.span(), error)),
        }
    }
}

impl ToTokens for TimeLimit {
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

/// The code of an `Option` that holds this value.
pub fn option(value: Option<impl ToTokens>) -> TokenStream {
    match value {
        Some(value) => quote!(::std::option::Option::Some(#value)),
        None => quote!(::std::option::Option::None),
    }
}
