//! `#[derive(Event)]` and `#[derive(Entity)]`.

use std::num::NonZeroU32;

use pavane_protocol::{IdError, check_event_name, check_token};
use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::ext::IdentExt;
use syn::parse::ParseStream;
use syn::punctuated::Punctuated;
use syn::spanned::Spanned;
use syn::{
    Attribute, Data, DeriveInput, Error, Expr, Field, Ident, Lit, LitInt, Meta, MetaNameValue,
    Path, Result, Token,
};

use crate::{Root, literal};

/// The attribute that names an event or an entity.
struct NameAttribute {
    word: &'static str,
    example: &'static str,
    check: fn(&str) -> std::result::Result<(), IdError>,
}

const EVENT: NameAttribute = NameAttribute {
    word: "event",
    example: "orders.placed",
    check: check_event_name,
};

const ENTITY: NameAttribute = NameAttribute {
    word: "entity",
    example: "account",
    check: check_token,
};

pub fn event(root: Root, input: &DeriveInput) -> Result<TokenStream> {
    let constants = constants(root, input, &EVENT)?;
    let marks = marked_fields(&input.data)?;
    let registration = secret_registration(root, input, &marks)?;

    let name = &input.ident;
    let fields = marks.join(",");
    Ok(quote! {
        #registration

        impl #root::Event for #name {
            #constants
            const FIELDS: &'static str = #fields;

            fn schema() -> ::std::option::Option<#root::__private::Value> {
                use #root::__private::NoSchema as _;
                #root::__private::Probe::<Self>::schema()
            }
        }
    })
}

pub fn entity(root: Root, input: &DeriveInput) -> Result<TokenStream> {
    let constants = constants(root, input, &ENTITY)?;
    let name = &input.ident;
    Ok(quote!(impl #root::Entity for #name { #constants }))
}

/// Turns `#[event("name", version = 2, upcast = path)]` into the trait's constants.
fn constants(root: Root, input: &DeriveInput, expected: &NameAttribute) -> Result<TokenStream> {
    let NameAttribute { word, example, .. } = expected;
    let Some(attribute) = attributes_named(&input.attrs, word).next() else {
        let advice = format!(
            "add `#[{word}(\"{example}\")]`: the stored name must outlive a renaming of the type"
        );
        return Err(Error::new(input.ident.span(), advice));
    };
    if !input.generics.params.is_empty() {
        let problem = format!("an {word} has one name, so it cannot be generic");
        return Err(Error::new_spanned(&input.generics, problem));
    }

    attribute.parse_args_with(|arguments: ParseStream| {
        let name = literal::checked(arguments, expected.check)?;
        let mut constants = quote!(const NAME: &'static str = #name;);
        while arguments.parse::<Option<Token![,]>>()?.is_some() && !arguments.is_empty() {
            constants.extend(optional_constant(root, arguments)?);
        }
        Ok(constants)
    })
}

/// Reads `version = 2` or `upcast = path`.
fn optional_constant(root: Root, arguments: ParseStream) -> Result<TokenStream> {
    let key: Ident = arguments.parse()?;
    arguments.parse::<Token![=]>()?;

    if key == "version" {
        let version: NonZeroU32 = arguments.parse::<LitInt>()?.base10_parse()?;
        let version = version.get();
        Ok(quote!(const VERSION: u32 = #version;))
    } else if key == "upcast" {
        let function: Path = arguments.parse()?;
        let root = root.at(function.span());
        Ok(quote_spanned! {function.span()=>
            const UPCAST: ::std::option::Option<#root::Upcast> =
                ::std::option::Option::Some(|__from, __body| {
                    #function(__from, __body)
                        .map_err(#root::__private::IntoUpcastError::into_upcast_error)
                });
        })
    } else {
        Err(Error::new(key.span(), "expected `version` or `upcast`"))
    }
}

/// Makes the type's secret fields known to the events that it is nested in.
fn secret_registration(root: Root, input: &DeriveInput, marks: &[String]) -> Result<TokenStream> {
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
            let problem = "the field of a transparent type has no name in the body, so it cannot \
                           be marked secret";
            return Err(Error::new_spanned(option, problem));
        }
        if option.path().is_ident("rename")
            && let Some(renamed) = serialized_name(&option)?
        {
            type_name = renamed;
        }
    }
    Ok(quote! {
        #root::__private::inventory::submit! {
            #root::__private::SecretFields { type_name: #type_name, fields: &[#(#secrets),*] }
        }
    })
}

fn attributes_named<'a>(
    attributes: &'a [Attribute],
    word: &'a str,
) -> impl Iterator<Item = &'a Attribute> {
    attributes
        .iter()
        .filter(move |attribute| attribute.path().is_ident(word))
}

fn serde_options(attributes: &[Attribute]) -> Result<Vec<Meta>> {
    let mut options = Vec::new();
    for attribute in attributes_named(attributes, "serde") {
        options.extend(attribute.parse_args_with(Punctuated::<Meta, Token![,]>::parse_terminated)?);
    }
    Ok(options)
}

/// The name in `rename = "name"` or `rename(serialize = "name")`.
fn serialized_name(rename: &Meta) -> Result<Option<String>> {
    match rename {
        Meta::NameValue(pair) => Ok(name_in(&pair.value)),
        Meta::List(list) => {
            let pairs =
                list.parse_args_with(Punctuated::<MetaNameValue, Token![,]>::parse_terminated)?;
            let serialize = pairs.iter().find(|pair| pair.path.is_ident("serialize"));
            Ok(serialize.and_then(|pair| name_in(&pair.value)))
        }
        Meta::Path(_) => Ok(None),
    }
}

/// Each marked field, as `?name` if it is searchable and as `!name` if it is secret.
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
        for attribute in attributes_named(&field.attrs, "event") {
            let mark: Ident = attribute.parse_args()?;
            let sign = match mark.to_string().as_str() {
                "searchable" => '?',
                "secret" => '!',
                _ => return Err(Error::new(mark.span(), "expected `searchable` or `secret`")),
            };
            for name in wire_names(field)? {
                marks.push(format!("{sign}{name}"));
            }
        }
    }
    Ok(marks)
}

/// The field's name in the body, and the aliases under which a body may hold it.
fn wire_names(field: &Field) -> Result<Vec<String>> {
    let unnamed = || {
        let problem = "only a field with one name of its own in the body can be marked";
        Error::new_spanned(field, problem)
    };
    let given_name = |option: &Meta| match option {
        Meta::NameValue(pair) => name_in(&pair.value).ok_or_else(unnamed),
        _ => Err(unnamed()),
    };

    let ident = field.ident.as_ref().ok_or_else(unnamed)?;
    let mut names = vec![ident.unraw().to_string()];
    for option in serde_options(&field.attrs)? {
        if option.path().is_ident("rename") {
            names[0] = given_name(&option)?;
        } else if option.path().is_ident("alias") {
            names.push(given_name(&option)?);
        } else if option.path().is_ident("flatten") {
            return Err(unnamed());
        }
    }
    Ok(names)
}

/// The text of a string literal. Marks are joined by commas, so a name with one cannot be used.
fn name_in(value: &Expr) -> Option<String> {
    let Expr::Lit(literal) = value else {
        return None;
    };
    match &literal.lit {
        Lit::Str(text) if !text.value().contains(',') => Some(text.value()),
        _ => None,
    }
}
