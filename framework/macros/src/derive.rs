//! `#[derive(Event)]` and `#[derive(Entity)]`.

use pavane_protocol::{IdError, check_event_name, check_token};
use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::parse::ParseStream;
use syn::punctuated::Punctuated;
use syn::{
    Attribute, Data, DeriveInput, Error, Expr, Field, Ident, Lit, LitInt, LitStr, Meta,
    MetaNameValue, Path, Result, Token,
};

use crate::literal;

pub fn event(input: DeriveInput) -> Result<TokenStream> {
    let shape = shape(&input, "event", "orders.placed", check_event_name)?;
    let name = &input.ident;
    let marks = marked_fields(&input.data)?;
    let registration = secret_registration(&input, &marks)?;
    let fields = marks.join(",");
    Ok(quote! {
        #registration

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
    let (name, shape) = (
        &input.ident,
        shape(&input, "entity", "account", check_token)?,
    );
    Ok(quote!(impl ::pavane::Entity for #name { #shape }))
}

/// Reads `#[word("name", version = 2, upcast = path)]`.
fn shape(
    input: &DeriveInput,
    word: &str,
    example: &str,
    check: fn(&str) -> std::result::Result<(), IdError>,
) -> Result<TokenStream> {
    let Some(attribute) = input
        .attrs
        .iter()
        .find(|attribute| attribute.path().is_ident(word))
    else {
        let advice = format!(
            "add `#[{word}(\"{example}\")]`: the stored name must outlive a renaming of the type"
        );
        return Err(Error::new(input.ident.span(), advice));
    };
    if !input.generics.params.is_empty() {
        return Err(Error::new_spanned(
            &input.generics,
            format!("an {word} has one name, so it cannot be generic"),
        ));
    }
    attribute.parse_args_with(|arguments: ParseStream| {
        let name = literal::checked(arguments, check)?;
        let mut items = quote!(const NAME: &'static str = #name;);
        while arguments.parse::<Option<Token![,]>>()?.is_some() && !arguments.is_empty() {
            let (key, _): (Ident, Token![=]) = (arguments.parse()?, arguments.parse()?);
            if key == "version" {
                let version = arguments
                    .parse::<LitInt>()?
                    .base10_parse::<std::num::NonZeroU32>()?
                    .get();
                items.extend(quote!(const VERSION: u32 = #version;));
            } else if key == "upcast" {
                let upcast: Path = arguments.parse()?;
                items.extend(
                    quote!(const UPCAST: ::std::option::Option<::pavane::Upcast> = Some(#upcast);),
                );
            } else {
                return Err(Error::new(key.span(), "expected `version` or `upcast`"));
            }
        }
        Ok(items)
    })
}

/// Makes the type's secret fields known to the events that it is nested in.
fn secret_registration(input: &DeriveInput, marks: &[String]) -> Result<TokenStream> {
    let secrets: Vec<&str> = marks
        .iter()
        .filter_map(|mark| mark.strip_prefix('!'))
        .collect();
    if secrets.is_empty() {
        return Ok(TokenStream::new());
    }
    let mut type_name = input.ident.unraw().to_string();
    for option in serde_options(&input.attrs)? {
        if option.path().is_ident("transparent") {
            let problem = "the field of a transparent type has no name in the body, so it cannot be marked secret";
            return Err(Error::new_spanned(option, problem));
        }
        if option.path().is_ident("rename") {
            type_name = serialized_name(&option)?.unwrap_or(type_name);
        }
    }
    Ok(quote! {
        ::pavane::__private::inventory::submit! {
            ::pavane::__private::SecretFields { type_name: #type_name, fields: &[#(#secrets),*] }
        }
    })
}

fn serde_options(attributes: &[Attribute]) -> Result<Vec<Meta>> {
    let mut options = Vec::new();
    for attribute in attributes
        .iter()
        .filter(|attribute| attribute.path().is_ident("serde"))
    {
        options.extend(attribute.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)?);
    }
    Ok(options)
}

/// The name in `rename = "name"` or `rename(serialize = "name")`.
fn serialized_name(rename: &Meta) -> Result<Option<String>> {
    let value = match rename {
        Meta::NameValue(pair) => Some(pair.value.clone()),
        Meta::List(list) => {
            let pairs =
                list.parse_args_with(Punctuated::<MetaNameValue, Token![,]>::parse_terminated)?;
            pairs
                .into_iter()
                .find(|pair| pair.path.is_ident("serialize"))
                .map(|pair| pair.value)
        }
        Meta::Path(_) => None,
    };
    Ok(value.as_ref().and_then(string).map(LitStr::value))
}

fn marked_fields(data: &Data) -> Result<Vec<String>> {
    let fields: Vec<&Field> = match data {
        Data::Struct(data) => data.fields.iter().collect(),
        Data::Enum(data) => data
            .variants
            .iter()
            .flat_map(|variant| &variant.fields)
            .collect(),
        Data::Union(_) => Vec::new(),
    };
    let mut marks = Vec::new();
    for field in fields {
        for attribute in field
            .attrs
            .iter()
            .filter(|attribute| attribute.path().is_ident("event"))
        {
            let mark: Ident = attribute.parse_args()?;
            let sign = match mark.to_string().as_str() {
                "searchable" => '?',
                "secret" => '!',
                _ => return Err(Error::new(mark.span(), "expected `searchable` or `secret`")),
            };
            marks.extend(
                wire_names(field)?
                    .iter()
                    .map(|name| format!("{sign}{name}")),
            );
        }
    }
    Ok(marks)
}

/// The field's name in the body, and the aliases under which a body may hold it.
fn wire_names(field: &Field) -> Result<Vec<String>> {
    let unnamed = || {
        Error::new_spanned(
            field,
            "only a field with one name of its own in the body can be marked",
        )
    };
    let mut names = vec![
        field
            .ident
            .as_ref()
            .ok_or_else(unnamed)?
            .unraw()
            .to_string(),
    ];
    for option in serde_options(&field.attrs)? {
        let name = || match &option {
            Meta::NameValue(pair) => string(&pair.value).map(LitStr::value).ok_or_else(unnamed),
            _ => Err(unnamed()),
        };
        if option.path().is_ident("rename") {
            names[0] = name()?;
        } else if option.path().is_ident("alias") {
            names.push(name()?);
        } else if option.path().is_ident("flatten") {
            return Err(unnamed());
        }
    }
    Ok(names)
}

fn string(value: &Expr) -> Option<&LitStr> {
    match value {
        Expr::Lit(syn::ExprLit {
            lit: Lit::Str(text),
            ..
        }) if !text.value().contains(',') => Some(text),
        _ => None,
    }
}
