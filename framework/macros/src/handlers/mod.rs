//! `#[handlers]` and `#[view]`.

mod attribute;
mod check;
mod generate;
mod signature;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{FnArg, ImplItem, ItemImpl, Result, Signature, parse_quote};

pub use attribute::View;

pub fn expand(view: Option<View>, mut block: ItemImpl) -> Result<TokenStream> {
    let original = block.clone();
    for item in &mut block.items {
        if let ImplItem::Fn(method) = item {
            method
                .attrs
                .retain(|attribute| !attribute::is_ours(attribute));
            take_keys(&mut method.sig);
        }
    }
    // The methods stay callable whatever is wrong, so that one mistake gives one error.
    let registration = check::handlers(view.as_ref(), &original)
        .map(|handlers| generate::registration(view.as_ref(), &original, &handlers))
        .unwrap_or_else(syn::Error::into_compile_error);
    Ok(quote!(#block #registration))
}

/// Removes `#[key]` and `#[keys]`. A parameter that they mention has been used, whatever the body does.
fn take_keys(signature: &mut Signature) {
    let typed = signature.inputs.iter_mut().filter_map(|input| {
        if let FnArg::Typed(typed) = input {
            Some(typed)
        } else {
            None
        }
    });
    let mut parameters = Vec::from_iter(typed);
    let keys = parameters.iter_mut().flat_map(|parameter| {
        parameter
            .attrs
            .extract_if(.., |attribute| signature::is_ours(attribute))
    });
    let keys = String::from_iter(keys.map(|attribute| attribute.to_token_stream().to_string()));
    for parameter in parameters {
        let name = parameter.pat.to_token_stream().to_string();
        if keys
            .split(|char: char| !char.is_alphanumeric() && char != '_')
            .any(|word| word == name)
        {
            parameter
                .attrs
                .push(parse_quote!(#[allow(unused_variables)]));
        }
    }
}
