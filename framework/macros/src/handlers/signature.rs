//! What a handler method's parameters ask for.

use syn::{
    Attribute, Error, Expr, FnArg, GenericArgument, Ident, ImplItemFn, Meta, Pat, PathArguments,
    Result, ReturnType, Type,
};

#[derive(Clone)]
pub enum Parameter {
    /// `&Event` or `Option<&Event>`.
    Event {
        name: Option<Ident>,
        event: Type,
        optional: bool,
    },
    /// `#[key] &mut One<T>` or `#[keys(..)] &mut Many<T>`, or the same read-only.
    Entities {
        holder: Type,
        key: Option<Expr>,
        mutable: bool,
    },
    /// `&mut Context`.
    Context(Type),
    /// `&Call`.
    Call,
    /// `&mut PgConnection`, `&mut SqliteConnection` or `Sql<'_>`, and the database that it needs.
    Sql(Type, &'static str),
}

#[derive(Clone)]
pub struct Method {
    pub name: Ident,
    pub is_async: bool,
    pub parameters: Vec<Parameter>,
    pub returns: ReturnType,
}

pub fn is_ours(attribute: &Attribute) -> bool {
    attribute.path().is_ident("key") || attribute.path().is_ident("keys")
}

/// The last word of a type's path, and its first type argument.
fn head(of: &Type) -> (String, Option<&Type>) {
    let last = match of {
        Type::Path(path) => path.path.segments.last(),
        Type::Group(group) => return head(&group.elem),
        _ => None,
    };
    let argument = last.and_then(|last| match &last.arguments {
        PathArguments::AngleBracketed(arguments) => match arguments.args.first() {
            Some(GenericArgument::Type(argument)) => Some(argument),
            _ => None,
        },
        _ => None,
    });
    (
        last.map(|last| last.ident.to_string()).unwrap_or_default(),
        argument,
    )
}

impl Method {
    pub fn read(method: &ImplItemFn) -> Result<Self> {
        let signature = &method.sig;
        if signature
            .receiver()
            .is_none_or(|receiver| receiver.reference.is_none() || receiver.mutability.is_some())
        {
            return Err(Error::new(
                signature.ident.span(),
                "a handler takes `&self`: keep its state in entities",
            ));
        }
        let parameters = signature.inputs.iter().filter_map(|input| match input {
            FnArg::Typed(typed) => Some(parameter(&typed.attrs, &typed.pat, &typed.ty)),
            FnArg::Receiver(_) => None,
        });
        let (name, returns) = (signature.ident.clone(), signature.output.clone());
        Ok(Self {
            name,
            is_async: signature.asyncness.is_some(),
            parameters: parameters.collect::<Result<_>>()?,
            returns,
        })
    }

    pub fn database(&self) -> Option<&'static str> {
        self.parameters
            .iter()
            .find_map(|parameter| match parameter {
                Parameter::Sql(_, database) => Some(*database),
                _ => None,
            })
    }

    pub fn can_write(&self) -> bool {
        self.parameters.iter().any(|it| {
            matches!(
                it,
                Parameter::Sql(..) | Parameter::Entities { mutable: true, .. }
            )
        })
    }

    pub fn is_outside(&self) -> bool {
        self.is_async && self.database().is_none()
    }

    /// Each event that it takes, and whether it does without.
    pub fn events(&self) -> impl Iterator<Item = (&Type, bool)> {
        self.parameters
            .iter()
            .filter_map(|parameter| match parameter {
                Parameter::Event {
                    event, optional, ..
                } => Some((event, *optional)),
                _ => None,
            })
    }
}

fn parameter(attributes: &[Attribute], pattern: &Pat, whole: &Type) -> Result<Parameter> {
    let refuse = |message: &str| Err(Error::new_spanned(whole, message));
    let name = if let Pat::Ident(pattern) = pattern {
        Some(pattern.ident.clone())
    } else {
        None
    };
    let (inner, mutable) = match (whole, head(whole)) {
        (Type::Reference(reference), _) => (&*reference.elem, reference.mutability.is_some()),
        (_, (word, Some(Type::Reference(event)))) if word == "Option" => {
            return Ok(Parameter::Event {
                name,
                event: (*event.elem).clone(),
                optional: true,
            });
        }
        (_, (word, _)) if word == "Sql" => return Ok(Parameter::Sql(whole.clone(), "Any")),
        _ => return refuse("take an event by reference, as `&Event`"),
    };
    let attribute = attributes.iter().find(|attribute| is_ours(attribute));
    let key = attribute.filter(|attribute| !matches!(attribute.meta, Meta::Path(_)));
    let key = key.map(Attribute::parse_args).transpose()?;
    let marked = |word: &str| attribute.is_some_and(|attribute| attribute.path().is_ident(word));
    match (head(inner).0.as_str(), mutable) {
        ("One", _) if !marked("key") => {
            refuse("say which entity: `#[key(expression)]`, or `#[key]` for the saga's id")
        }
        ("Many", _) if !marked("keys") || key.is_none() => {
            refuse("say which entities: `#[keys(expression)]`")
        }
        ("One" | "Many", _) => Ok(Parameter::Entities {
            holder: inner.clone(),
            key,
            mutable,
        }),
        _ if attribute.is_some() => {
            refuse("a key belongs on `&mut One<Entity>`, and keys on `&mut Many<Entity>`")
        }
        ("Context", _) => Ok(Parameter::Context(whole.clone())),
        ("Call", false) => Ok(Parameter::Call),
        ("PgConnection", true) => Ok(Parameter::Sql(whole.clone(), "Postgres")),
        ("SqliteConnection", true) => Ok(Parameter::Sql(whole.clone(), "Sqlite")),
        (_, false) => Ok(Parameter::Event {
            name,
            event: inner.clone(),
            optional: false,
        }),
        (_, true) => refuse(
            "expected `&Event`, `&mut One<_>`, `&mut Many<_>`, `&mut Context` or a SQL connection",
        ),
    }
}
