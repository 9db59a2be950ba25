//! `#[derive(Event)]` and `#[derive(Entity)]`.

use pavane_protocol::{IdError, check_event_name, check_token};
use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::parse::ParseStream;
use syn::punctuated::Punctuated;
use syn::{Data, DeriveInput, Error, Expr, Field, Ident, Lit, LitInt, LitStr, Meta, Path, Result, Token};

use crate::literal;

pub fn event(input: DeriveInput) -> Result<TokenStream> {
    let shape = shape(&input, "event", "orders.placed", check_event_name)?;
    let (name, fields) = (&input.ident, marked_fields(&input.data)?.join(","));
    Ok(quote! {
        impl ::pavane::Event for #name {
            #shape
            const FIELDS: &'static str = #fields;

            fn schema() -> ::std::option::Option<::pavane::__private::Value> {
                use ::pavane::__private::NoSchema as _;
                ::pavane::__private::Probe::<Self>::schema()
            }
        }
    })
}

pub fn entity(input: DeriveInput) -> Result<TokenStream> {
    let (name, shape) = (&input.ident, shape(&input, "entity", "account", check_token)?);
    Ok(quote!(impl ::pavane::Entity for #name { #shape }))
}

/// Reads `#[word("name", version = 2, upcast = path)]`.
fn shape(
    input: &DeriveInput,
    word: &str,
    example: &str,
    check: fn(&str) -> std::result::Result<(), IdError>,
) -> Result<TokenStream> {
    let Some(attribute) = input.attrs.iter().find(|attribute| attribute.path().is_ident(word)) else {
        let advice = format!("add `#[{word}(\"{example}\")]`: the stored name must outlive a renaming of the type");
        return Err(Error::new(input.ident.span(), advice));
    };
    if !input.generics.params.is_empty() {
        return Err(Error::new_spanned(&input.generics, format!("an {word} has one name, so it cannot be generic")));
    }
    attribute.parse_args_with(|arguments: ParseStream| {
        let name = literal::checked(arguments, check)?;
        let mut items = quote!(const NAME: &'static str = #name;);
        while arguments.parse::<Option<Token![,]>>()?.is_some() && !arguments.is_empty() {
            let (key, _): (Ident, Token![=]) = (arguments.parse()?, arguments.parse()?);
            if key == "version" {
                let version = arguments.parse::<LitInt>()?.base10_parse::<std::num::NonZeroU32>()?.get();
                items.extend(quote!(const VERSION: u32 = #version;));
            } else if key == "upcast" {
                let upcast: Path = arguments.parse()?;
                items.extend(quote!(const UPCAST: ::std::option::Option<::pavane::Upcast> = Some(#upcast);));
            } else {
                return Err(Error::new(key.span(), "expected `version` or `upcast`"));
            }
        }
        Ok(items)
    })
}

fn marked_fields(data: &Data) -> Result<Vec<String>> {
    let fields: Vec<&Field> = match data {
        Data::Struct(data) => data.fields.iter().collect(),
        Data::Enum(data) => data.variants.iter().flat_map(|variant| &variant.fields).collect(),
        Data::Union(_) => Vec::new(),
    };
    let mut marks = Vec::new();
    for field in fields {
        for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("event")) {
            let mark: Ident = attribute.parse_args()?;
            let sign = match mark.to_string().as_str() {
                "searchable" => '?',
                "secret" => '!',
                _ => return Err(Error::new(mark.span(), "expected `searchable` or `secret`")),
            };
            marks.push(format!("{sign}{}", wire_name(field)?));
        }
    }
    Ok(marks)
}

fn wire_name(field: &Field) -> Result<String> {
    let unnamed = || Error::new_spanned(field, "only a field with one name of its own in the body can be marked");
    let mut name = field.ident.as_ref().ok_or_else(unnamed)?.unraw().to_string();
    for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("serde")) {
        for option in attribute.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)? {
            match (option.path().is_ident("rename"), &option) {
                (true, Meta::NameValue(pair)) => name = string(&pair.value).ok_or_else(unnamed)?.value(),
                (true, _) => return Err(unnamed()),
                _ if option.path().is_ident("flatten") => return Err(unnamed()),
                _ => {}
            }
        }
    }
    Ok(name)
}

fn string(value: &Expr) -> Option<&LitStr> {
    match value {
        Expr::Lit(syn::ExprLit { lit: Lit::Str(text), .. }) if !text.value().contains(',') => Some(text),
        _ => None,
    }
}
