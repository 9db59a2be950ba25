//! `saga!`: parses a saga's lines, checks that they make a plan, and generates its types.

mod check;
mod generate;
mod parse;

use crate::Root;

pub fn expand(root: Root, saga: &parse::Saga) -> syn::Result<proc_macro2::TokenStream> {
    let plan = check::plan(saga)?;
    Ok(generate::saga(root, saga, &plan))
}
