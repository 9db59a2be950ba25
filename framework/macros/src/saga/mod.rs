//! `saga!`.

mod check;
mod generate;
mod parse;

pub fn expand(saga: parse::Saga) -> syn::Result<proc_macro2::TokenStream> {
    Ok(generate::saga(&saga, &check::plan(&saga)?))
}
