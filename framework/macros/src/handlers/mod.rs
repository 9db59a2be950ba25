//! `#[handlers]` and `#[view]`.

mod attribute;
mod check;
mod generate;
mod signature;

use proc_macro2::TokenStream;
use quote::quote;
use syn::{ImplItem, ItemImpl, Result};

pub use attribute::View;

pub fn expand(view: Option<View>, mut block: ItemImpl) -> Result<TokenStream> {
    let original = block.clone();
    for item in &mut block.items {
        if let ImplItem::Fn(method) = item {
            method.attrs.retain(|attribute| !attribute::is_ours(attribute));
            for parameter in &mut method.sig.inputs {
                if let syn::FnArg::Typed(parameter) = parameter {
                    parameter.attrs.retain(|attribute| !signature::is_ours(attribute));
                }
            }
        }
    }
    // The methods stay callable whatever is wrong, so that one mistake gives one error.
    let registration = check::handlers(view.as_ref(), &original)
        .map(|handlers| generate::registration(view.as_ref(), &original, &handlers))
        .unwrap_or_else(syn::Error::into_compile_error);
    Ok(quote!(#block #registration))
}
