//! `#[handlers]` and `#[view]`: they leave an `impl` block's methods as they are, and implement
//! `Handlers` for its type.

mod attribute;
mod check;
mod generate;
mod method;
mod signature;

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Error, FnArg, ImplItem, ItemImpl, Result, Signature, parse_quote};

pub use attribute::View;

pub fn expand(view: Option<&View>, mut block: ItemImpl) -> TokenStream {
    // The methods stay callable whatever is wrong, so that one mistake gives one error.
    let registration = registration(view, &block).unwrap_or_else(Error::into_compile_error);

    for item in &mut block.items {
        if let ImplItem::Fn(method) = item {
            method
                .attrs
                .retain(|attribute| attribute::kind(attribute).is_none());
            remove_key_attributes(&mut method.sig);
        }
    }
    quote!(#block #registration)
}

fn registration(view: Option<&View>, block: &ItemImpl) -> Result<TokenStream> {
    let handlers = check::handlers(view, block)?;
    let clear = check::clear_method(view, block)?;
    if handlers.is_empty() {
        let problem = "no method here has `#[step]`, `#[guest]` or `#[on]`";
        return Err(Error::new_spanned(&block.self_ty, problem));
    }
    Ok(generate::registration(
        view,
        block,
        &handlers,
        clear.as_ref(),
    ))
}

/// Removes `#[key]` and `#[keys]`, which the compiler does not know.
///
/// A parameter that they mention has been used, whatever the body does, so it gets no warning.
fn remove_key_attributes(signature: &mut Signature) {
    let mut key_text = String::new();
    for input in &mut signature.inputs {
        if let FnArg::Typed(parameter) = input {
            for key in parameter
                .attrs
                .extract_if(.., |attribute| signature::is_key(attribute))
            {
                key_text.push_str(&key.to_token_stream().to_string());
            }
        }
    }

    let mentioned: Vec<&str> = key_text
        .split(|letter: char| !letter.is_alphanumeric() && letter != '_')
        .collect();
    for input in &mut signature.inputs {
        if let FnArg::Typed(parameter) = input {
            let name = parameter.pat.to_token_stream().to_string();
            if mentioned.contains(&name.as_str()) {
                parameter
                    .attrs
                    .push(parse_quote!(#[allow(unused_variables)]));
            }
        }
    }
}
