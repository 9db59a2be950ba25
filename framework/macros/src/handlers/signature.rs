//! What a handler method's parameters ask for.
//!
//! A macro sees no types, only how they are written. So a parameter is recognised by the last word
//! of its type's path, and any other shared reference is taken for an event.

use syn::{
    Attribute, Error, Expr, FnArg, GenericArgument, Ident, ImplItemFn, Meta, Pat, PatType,
    PathArguments, PathSegment, Result, ReturnType, Type,
};

/// What to write in place of a parameter that is a pool or a service.
pub const DEPENDENCY_ADVICE: &str = "a handler is not given a pool or a `Service`: take \
    `&mut PgConnection` or `&mut SqliteConnection` to run SQL in its transaction, or keep it in \
    `self`";

/// The database that a SQL handler needs.
#[derive(Clone, Copy)]
pub enum Database {
    Any,
    Sqlite,
    Postgres,
}

/// `&Event` or `Option<&Event>`.
pub struct EventParameter {
    /// The parameter's name, unless it is a pattern.
    pub name: Option<Ident>,
    pub event: Type,
    pub optional: bool,
}

/// `#[key] &mut One<T>` or `#[keys(..)] &mut Many<T>`, or the same without `mut`.
pub struct EntityParameter {
    /// `One<T>` or `Many<T>`.
    pub holder: Type,
    /// `None` for a bare `#[key]`.
    pub key: Option<Expr>,
    pub mutable: bool,
}

pub enum Parameter {
    Event(EventParameter),
    Entities(Box<EntityParameter>),
    /// `&mut Context`, as it is written.
    Context(Type),
    /// `&Call`.
    Call,
    /// `&mut PgConnection`, `&mut SqliteConnection` or `Sql<'_>`, as it is written.
    Sql(Type, Database),
}

/// The signature of a method that a handler uses.
pub struct Method {
    pub name: Ident,
    pub is_async: bool,
    pub parameters: Vec<Parameter>,
    pub returns: ReturnType,
}

impl Method {
    pub fn read(method: &ImplItemFn) -> Result<Self> {
        let signature = &method.sig;
        let takes_shared_self = signature
            .receiver()
            .is_some_and(|receiver| receiver.reference.is_some() && receiver.mutability.is_none());
        if !takes_shared_self {
            let problem = "a handler takes `&self`: keep its state in entities";
            return Err(Error::new(signature.ident.span(), problem));
        }

        let mut parameters = Vec::new();
        for input in &signature.inputs {
            if let FnArg::Typed(typed) = input {
                parameters.push(parameter(typed)?);
            }
        }
        Ok(Self {
            name: signature.ident.clone(),
            is_async: signature.asyncness.is_some(),
            parameters,
            returns: signature.output.clone(),
        })
    }

    /// The database of its connection, if it takes one.
    pub fn database(&self) -> Option<Database> {
        self.parameters
            .iter()
            .find_map(|parameter| match parameter {
                Parameter::Sql(_, database) => Some(*database),
                _ => None,
            })
    }

    /// Whether it takes a connection, or an entity to change.
    pub fn can_write(&self) -> bool {
        self.parameters.iter().any(|parameter| match parameter {
            Parameter::Sql(..) => true,
            Parameter::Entities(entities) => entities.mutable,
            _ => false,
        })
    }

    /// Whether it runs outside any transaction.
    pub fn is_outside(&self) -> bool {
        self.is_async && self.database().is_none()
    }

    pub fn events(&self) -> impl Iterator<Item = &EventParameter> {
        self.parameters
            .iter()
            .filter_map(|parameter| match parameter {
                Parameter::Event(event) => Some(event),
                _ => None,
            })
    }
}

/// Whether the attribute is `#[key]` or `#[keys]`.
pub fn is_key(attribute: &Attribute) -> bool {
    attribute.path().is_ident("key") || attribute.path().is_ident("keys")
}

fn last_segment(written: &Type) -> Option<&PathSegment> {
    match written {
        Type::Path(path) => path.path.segments.last(),
        Type::Group(group) => last_segment(&group.elem),
        _ => None,
    }
}

/// The last word of a type's path, such as `One` for `pavane::One<Account>`.
pub fn last_word(written: &Type) -> String {
    match last_segment(written) {
        Some(segment) => segment.ident.to_string(),
        None => String::new(),
    }
}

/// The first type argument, such as `Account` for `One<Account>`.
fn first_argument(written: &Type) -> Option<&Type> {
    let PathArguments::AngleBracketed(arguments) = &last_segment(written)?.arguments else {
        return None;
    };
    match arguments.args.first()? {
        GenericArgument::Type(argument) => Some(argument),
        _ => None,
    }
}

/// Whether the type is a `Service` or one of sqlx's pools. A plain `Pool` may be a user's event.
fn is_dependency(written: &Type) -> bool {
    match last_word(written).as_str() {
        "PgPool" | "SqlitePool" => true,
        "Service" => is_pavanes(written),
        "Pool" => first_argument(written).is_some(),
        _ => false,
    }
}

/// Whether the path is one word, as the prelude gives it, or starts with `pavane`.
fn is_pavanes(written: &Type) -> bool {
    match written {
        Type::Path(path) => {
            let segments = &path.path.segments;
            segments.len() == 1 || segments[0].ident == "pavane"
        }
        Type::Group(group) => is_pavanes(&group.elem),
        _ => false,
    }
}

fn refuse(parameter: &PatType, problem: &str) -> Result<Parameter> {
    Err(Error::new_spanned(&parameter.ty, problem))
}

fn event_parameter(parameter: &PatType, event: &Type) -> EventParameter {
    let name = match &*parameter.pat {
        Pat::Ident(pattern) => Some(pattern.ident.clone()),
        _ => None,
    };
    EventParameter {
        name,
        event: event.clone(),
        optional: false,
    }
}

fn parameter(parameter: &PatType) -> Result<Parameter> {
    let written = &*parameter.ty;
    let Type::Reference(reference) = written else {
        return by_value(parameter);
    };
    let target = &*reference.elem;
    let mutable = reference.mutability.is_some();

    let word = last_word(target);
    if word == "One" || word == "Many" {
        return entities(parameter, target, mutable);
    }
    if parameter.attrs.iter().any(is_key) {
        let problem = "a key belongs on `&mut One<Entity>`, and keys on `&mut Many<Entity>`";
        return refuse(parameter, problem);
    }
    if is_dependency(target) {
        return refuse(parameter, DEPENDENCY_ADVICE);
    }

    match (word.as_str(), mutable) {
        ("Context", _) => Ok(Parameter::Context(written.clone())),
        ("Call", false) => Ok(Parameter::Call),
        ("PgConnection", true) => Ok(Parameter::Sql(written.clone(), Database::Postgres)),
        ("SqliteConnection", true) => Ok(Parameter::Sql(written.clone(), Database::Sqlite)),
        ("PgConnection" | "SqliteConnection", false) => {
            refuse(parameter, &format!("take the connection as `&mut {word}`"))
        }
        (_, false) => Ok(Parameter::Event(event_parameter(parameter, target))),
        (_, true) => refuse(
            parameter,
            "expected `&Event`, `&mut One<_>`, `&mut Many<_>`, `&mut Context` or a SQL connection",
        ),
    }
}

/// Reads a parameter that is not a reference. Only `Option<&Event>` and `Sql<'_>` are allowed.
fn by_value(parameter: &PatType) -> Result<Parameter> {
    let written = &*parameter.ty;
    match (last_word(written).as_str(), first_argument(written)) {
        ("Option", Some(Type::Reference(reference))) => Ok(Parameter::Event(EventParameter {
            optional: true,
            ..event_parameter(parameter, &reference.elem)
        })),
        ("Sql", _) => Ok(Parameter::Sql(written.clone(), Database::Any)),
        ("Service" | "Pool" | "PgPool" | "SqlitePool", _) => refuse(parameter, DEPENDENCY_ADVICE),
        _ => refuse(parameter, "take an event by reference, as `&Event`"),
    }
}

/// Reads a reference to `holder`, which is a `One` or a `Many`.
fn entities(parameter: &PatType, holder: &Type, mutable: bool) -> Result<Parameter> {
    let attribute = parameter.attrs.iter().find(|attribute| is_key(attribute));
    let is_marked = |word| attribute.is_some_and(|attribute| attribute.path().is_ident(word));
    let key = match attribute {
        Some(attribute) if !matches!(attribute.meta, Meta::Path(_)) => {
            Some(attribute.parse_args()?)
        }
        _ => None,
    };

    let is_many = last_word(holder) == "Many";
    if is_many && (!is_marked("keys") || key.is_none()) {
        return refuse(parameter, "say which entities: `#[keys(expression)]`");
    }
    if !is_many && !is_marked("key") {
        let problem = "say which entity: `#[key(expression)]`, or `#[key]` for the saga's id";
        return refuse(parameter, problem);
    }
    Ok(Parameter::Entities(Box::new(EntityParameter {
        holder: holder.clone(),
        key,
        mutable,
    })))
}
