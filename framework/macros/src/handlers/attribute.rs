//! The syntax of `#[step]`, `#[guest]`, `#[on]` and `#[view]`.

use std::num::NonZeroU32;

use pavane_protocol::{check_event_name, check_token};
use proc_macro2::TokenStream;
use quote::{quote, quote_spanned};
use syn::parse::{Parse, ParseStream};
use syn::spanned::Spanned;
use syn::{Attribute, Error, Expr, ExprLit, Ident, Lit, LitInt, LitStr, Meta, Path, Result, Token};

use crate::literal::{self, TimeLimit};

/// Which attribute marks a method as a handler.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Step,
    Guest,
    On,
}

/// Returns `None` for an attribute that is not Pavane's.
pub fn kind(attribute: &Attribute) -> Option<Kind> {
    match attribute.path().get_ident()?.to_string().as_str() {
        "step" => Some(Kind::Step),
        "guest" => Some(Kind::Guest),
        "on" => Some(Kind::On),
        _ => None,
    }
}

/// What one `#[step(..)]`, `#[guest(..)]` or `#[on(..)]` says.
#[derive(Default)]
pub struct Options {
    /// The steps that the handler serves, or the saga that it follows.
    pub targets: Vec<Path>,
    pub name: Option<LitStr>,
    /// The name of a method, `none` or `keep`.
    pub compensate: Option<Ident>,
    pub complete: Option<Ident>,
    pub then: Option<Ident>,
    pub timer: bool,
    /// An option that was given, and that only a handler with an outside call can have.
    pub outside_only: Option<Ident>,
    /// An option that was given, and that only a SQL handler can have.
    pub sql_only: Option<Ident>,
    /// Assignments to the fields of `Policy`, each as `field = value`.
    pub policy: Vec<TokenStream>,
}

impl Options {
    pub fn read(kind: Kind, attribute: &Attribute) -> Result<Self> {
        let mut options = Self::default();
        if matches!(attribute.meta, Meta::Path(_)) {
            return Ok(options);
        }
        attribute.parse_args_with(|input: ParseStream| {
            while !input.is_empty() {
                options.read_one(kind, input)?;
                if !input.is_empty() {
                    input.parse::<Token![,]>()?;
                }
            }
            Ok(())
        })?;
        Ok(options)
    }

    fn read_one(&mut self, kind: Kind, input: ParseStream) -> Result<()> {
        let path: Path = input.parse()?;
        let has_value = input.parse::<Option<Token![=]>>()?.is_some();
        let key = path.get_ident().cloned();
        let word = key.as_ref().map(Ident::to_string).unwrap_or_default();

        let in_saga = kind != Kind::On;
        match (word.as_str(), has_value) {
            ("compensate", true) if in_saga => self.compensate = Some(input.parse()?),
            ("complete", true) if in_saga => self.complete = Some(input.parse()?),
            ("then", true) if kind == Kind::Step => self.then = Some(input.parse()?),
            ("name", true) if kind != Kind::Step => {
                self.name = Some(literal::checked(input, check_event_name)?);
            }
            ("timer", false) if kind == Kind::On => self.timer = true,
            ("early" | "at_most_once", false) if kind == Kind::Step => {
                self.policy.push(quote!(#key = true));
            }
            ("replayable", false) => self.policy.push(quote!(#key = true)),
            ("attempts" | "concurrency", true) => {
                let count = count(&word, input.parse()?)?;
                self.policy.push(quote!(#key = #count));
            }
            ("backoff" | "max_backoff" | "timeout", true) => {
                let limit: TimeLimit = input.parse()?;
                self.policy.push(quote!(#key = #limit));
            }
            (_, false) if in_saga && !word.starts_with(char::is_lowercase) => {
                self.targets.push(path);
            }
            _ => return Err(unknown_option(kind, &path)),
        }

        match word.as_str() {
            "concurrency" | "at_most_once" => self.outside_only = key,
            "replayable" => self.sql_only = key,
            _ => {}
        }
        Ok(())
    }
}

/// The code of a count that is at least 1. It may be any constant `u32`, such as `u32::MAX`.
fn count(option: &str, value: Expr) -> Result<TokenStream> {
    if let Expr::Lit(ExprLit {
        lit: Lit::Int(number),
        ..
    }) = &value
    {
        let count = number.base10_parse::<NonZeroU32>()?.get();
        return Ok(quote!(#count));
    }

    let message = format!("`{option}` must be at least 1");
    Ok(quote_spanned! {value.span()=>
        const {
            let count: u32 = #value;
            assert!(count > 0, #message);
            count
        }
    })
}

fn unknown_option(kind: Kind, option: &Path) -> Error {
    let own = match kind {
        Kind::Step => {
            "a step such as `Checkout::Reserve`, `compensate = `, `complete = `, `then = `, \
             `early`, `at_most_once`"
        }
        Kind::Guest => "a saga, `compensate = `, `complete = `, `name = `",
        Kind::On => "`timer`, `name = `",
    };
    let shared = "`attempts = `, `backoff = `, `max_backoff = `, `timeout = `, `concurrency = ` or \
                  `replayable`";
    Error::new_spanned(option, format!("expected {own}, {shared}"))
}

/// The arguments of `#[view("name", version = 2, clear = method)]`.
pub struct View {
    pub name: LitStr,
    pub version: u32,
    pub clear: Option<Ident>,
}

impl Parse for View {
    fn parse(input: ParseStream) -> Result<Self> {
        let mut view = Self {
            name: literal::checked(input, check_token)?,
            version: 1,
            clear: None,
        };
        while input.parse::<Option<Token![,]>>()?.is_some() && !input.is_empty() {
            let key: Ident = input.parse()?;
            input.parse::<Token![=]>()?;
            match key.to_string().as_str() {
                "version" => view.version = input.parse::<LitInt>()?.base10_parse()?,
                "clear" => view.clear = Some(input.parse()?),
                _ => return Err(Error::new(key.span(), "expected `version` or `clear`")),
            }
        }
        Ok(view)
    }
}
