//! The syntax of `#[step]`, `#[guest]`, `#[on]` and `#[view]`.

use pavane_protocol::{check_event_name, check_token};
use proc_macro2::TokenStream;
use quote::quote;
use syn::parse::{Parse, ParseStream};
use syn::{Attribute, Error, Ident, LitInt, LitStr, Meta, Path, Result, Token};

use crate::literal::{self, Span};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Step,
    Guest,
    On,
}

pub struct Marking {
    pub kind: Kind,
    pub attribute: Attribute,
    /// The steps that it serves, or the saga that it follows.
    pub targets: Vec<Path>,
    pub name: Option<LitStr>,
    /// A method, or `none`.
    pub compensate: Option<Ident>,
    pub complete: Option<Ident>,
    pub then: Option<Ident>,
    pub timer: bool,
    /// Options that only an outside handler can have, and then those that only a SQL handler can.
    pub outside_only: Option<Ident>,
    pub sql_only: Option<Ident>,
    /// Fields of `Policy`.
    pub policy: TokenStream,
}

fn kind(attribute: &Attribute) -> Option<Kind> {
    let kinds = [
        ("step", Kind::Step),
        ("guest", Kind::Guest),
        ("on", Kind::On),
    ];
    kinds
        .into_iter()
        .find(|(word, _)| attribute.path().is_ident(word))
        .map(|(_, kind)| kind)
}

pub fn is_ours(attribute: &Attribute) -> bool {
    kind(attribute).is_some()
}

impl Marking {
    pub fn read(attribute: &Attribute) -> Option<Result<Self>> {
        let (targets, name, compensate, complete, then, timer, outside_only, sql_only, policy) =
            Default::default();
        let (kind, attribute) = (kind(attribute)?, attribute.clone());
        let mut marking = Self {
            kind,
            attribute,
            targets,
            name,
            compensate,
            complete,
            then,
            timer,
            outside_only,
            sql_only,
            policy,
        };
        if matches!(marking.attribute.meta, Meta::Path(_)) {
            return Some(Ok(marking));
        }
        let read = marking
            .attribute
            .clone()
            .parse_args_with(|input: ParseStream| {
                while !input.is_empty() {
                    marking.option(input)?;
                    if !input.is_empty() {
                        input.parse::<Token![,]>()?;
                    }
                }
                Ok(())
            });
        Some(read.map(|()| marking))
    }

    fn option(&mut self, input: ParseStream) -> Result<()> {
        let path: Path = input.parse()?;
        let has_value = input.parse::<Option<Token![=]>>()?.is_some();
        let key = path.get_ident().cloned();
        let word = key.as_ref().map(Ident::to_string).unwrap_or_default();
        let in_saga = self.kind != Kind::On;
        match (word.as_str(), has_value) {
            ("compensate", true) if in_saga => self.compensate = Some(input.parse()?),
            ("complete", true) if in_saga => self.complete = Some(input.parse()?),
            ("then", true) if self.kind == Kind::Step => self.then = Some(input.parse()?),
            ("name", true) if self.kind != Kind::Step => {
                self.name = Some(literal::checked(input, check_event_name)?)
            }
            ("timer", false) if !in_saga => self.timer = true,
            ("early" | "at_most_once", false) if self.kind == Kind::Step => {
                self.policy.extend(quote!(#key: true,))
            }
            ("replayable", false) => self.policy.extend(quote!(#key: true,)),
            ("attempts" | "concurrency", true) => {
                let count = input
                    .parse::<LitInt>()?
                    .base10_parse::<std::num::NonZeroU32>()?
                    .get();
                self.policy.extend(quote!(#key: #count,));
            }
            ("backoff" | "max_backoff" | "timeout", true) => {
                let span: Span = input.parse()?;
                self.policy.extend(quote!(#key: #span,));
            }
            (_, false) if in_saga && !word.starts_with(char::is_lowercase) => {
                self.targets.push(path)
            }
            _ => {
                let own = match self.kind {
                    Kind::Step => {
                        "a step such as `Checkout::Reserve`, `compensate = `, `complete = `, `then = `, `early`, `at_most_once`"
                    }
                    Kind::Guest => "a saga, `compensate = `, `complete = `, `name = `",
                    Kind::On => "`timer`, `name = `",
                };
                let shared = "`attempts = `, `backoff = `, `max_backoff = `, `timeout = `, `concurrency = ` or `replayable`";
                return Err(Error::new_spanned(
                    path,
                    format!("expected {own}, {shared}"),
                ));
            }
        }
        match word.as_str() {
            "concurrency" | "at_most_once" => self.outside_only = key,
            "replayable" => self.sql_only = key,
            _ => {}
        }
        Ok(())
    }
}

/// `"name", version = 2, clear = method`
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
            let (key, _): (Ident, Token![=]) = (input.parse()?, input.parse()?);
            match key.to_string().as_str() {
                "version" => view.version = input.parse::<LitInt>()?.base10_parse()?,
                "clear" => view.clear = Some(input.parse()?),
                _ => return Err(Error::new(key.span(), "expected `version` or `clear`")),
            }
        }
        Ok(view)
    }
}
