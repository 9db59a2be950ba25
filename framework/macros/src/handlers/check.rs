//! Gathers each handler's methods, and refuses what is wrong on the face of it. Types are checked
//! by the generated code.

use quote::ToTokens;
use syn::{Attribute, Error, Ident, ImplItem, ImplItemFn, ItemImpl, Result};

use super::attribute::{self, Kind, Options, View};
use super::signature::{DEPENDENCY_ADVICE, Method, Parameter, last_word};

/// A marked method, with the other methods that its attribute names.
pub struct Handler {
    pub kind: Kind,
    attribute: Attribute,
    pub options: Options,
    pub forward: Method,
    pub then: Option<Method>,
    pub complete: Option<Method>,
    pub compensate: Option<Method>,
}

fn refuse<T>(at: impl ToTokens, problem: &str) -> Result<T> {
    Err(Error::new_spanned(at, problem))
}

fn functions(block: &ItemImpl) -> impl Iterator<Item = &ImplItemFn> {
    block.items.iter().filter_map(|item| match item {
        ImplItem::Fn(function) => Some(function),
        _ => None,
    })
}

fn method_named(block: &ItemImpl, name: &Ident) -> Result<Method> {
    match functions(block).find(|function| function.sig.ident == *name) {
        Some(function) => Method::read(function),
        None => refuse(name, &format!("this `impl` block has no method `{name}`")),
    }
}

/// The method that an option such as `compensate = ..` names. `none` and `keep` name no method.
fn optional_method(block: &ItemImpl, name: Option<&Ident>) -> Result<Option<Method>> {
    match name {
        Some(name) if name != "none" && name != "keep" => Ok(Some(method_named(block, name)?)),
        _ => Ok(None),
    }
}

pub fn handlers(view: Option<&View>, block: &ItemImpl) -> Result<Vec<Handler>> {
    let mut handlers = Vec::new();
    for function in functions(block) {
        for attribute in &function.attrs {
            let Some(kind) = attribute::kind(attribute) else {
                continue;
            };
            let options = Options::read(kind, attribute)?;
            let handler = Handler {
                kind,
                attribute: attribute.clone(),
                then: optional_method(block, options.then.as_ref())?,
                complete: optional_method(block, options.complete.as_ref())?,
                compensate: optional_method(block, options.compensate.as_ref())?,
                forward: Method::read(function)?,
                options,
            };

            handler.check()?;
            if view.is_some() {
                handler.check_in_view()?;
            }
            handlers.push(handler);
        }
    }
    Ok(handlers)
}

/// The method that `#[view(.., clear = method)]` names.
pub fn clear_method(view: Option<&View>, block: &ItemImpl) -> Result<Option<Method>> {
    let Some(name) = view.and_then(|view| view.clear.as_ref()) else {
        return Ok(None);
    };
    let method = method_named(block, name)?;
    if method.database().is_none() {
        let problem = "`clear` deletes an old generation's rows, so it takes a SQL connection";
        return refuse(name, problem);
    }
    Ok(Some(method))
}

impl Handler {
    fn methods(&self) -> impl Iterator<Item = &Method> {
        std::iter::once(&self.forward)
            .chain(&self.then)
            .chain(&self.complete)
            .chain(&self.compensate)
    }

    fn check(&self) -> Result<()> {
        if self.kind == Kind::Step {
            self.check_step()?;
        } else {
            self.check_guest_or_reaction()?;
        }

        if let Some(option) = &self.options.outside_only
            && !self.methods().any(Method::is_outside)
        {
            let problem =
                "this is for a handler that reaches the outside: an `async fn` without SQL";
            return refuse(option, problem);
        }
        if let Some(option) = &self.options.sql_only
            && self.methods().all(|method| method.database().is_none())
        {
            return refuse(option, "this is for a handler that takes a SQL connection");
        }

        for method in self.methods() {
            check_parameters(method)?;
        }
        Ok(())
    }

    fn check_step(&self) -> Result<()> {
        if self.options.targets.is_empty() {
            let problem = "name the step, as in `#[step(Checkout::Reserve)]`";
            return refuse(&self.attribute, problem);
        }

        let says_how_to_undo = self.options.compensate.is_some();
        match &self.options.then {
            Some(then) if says_how_to_undo || self.complete.is_some() => refuse(
                then,
                "a child saga is completed and compensated by its own steps",
            ),
            None if !says_how_to_undo => refuse(
                &self.forward.name,
                "say how this step is undone: `compensate = method`, or `compensate = none`",
            ),
            _ => Ok(()),
        }
    }

    fn check_guest_or_reaction(&self) -> Result<()> {
        if self.kind == Kind::Guest && self.options.targets.len() != 1 {
            return refuse(&self.attribute, "name one saga, as in `#[guest(Checkout)]`");
        }
        if self.forward.events().count() == 1 {
            return Ok(());
        }

        // A user's event may be called `Pool`, but this handler is wrong in any case.
        for parameter in self.forward.events() {
            if last_word(&parameter.event) == "Pool" {
                return refuse(&parameter.event, DEPENDENCY_ADVICE);
            }
        }
        refuse(
            &self.forward.name,
            "this handler reacts to one event: take it as `&Event`, and keep clients and other \
             dependencies in `self`",
        )
    }

    fn check_in_view(&self) -> Result<()> {
        if self.kind != Kind::On || self.options.timer {
            return refuse(
                &self.attribute,
                "a view has only `#[on]` handlers of events",
            );
        }
        for parameter in &self.forward.parameters {
            if let Parameter::Context(context) = parameter {
                return refuse(
                    context,
                    "a view cannot emit, since a rebuild would emit again: take `&Call` for the \
                     event's details",
                );
            }
        }
        if self.forward.is_outside() {
            let problem = "a view cannot reach the outside, since a rebuild would do so again";
            return refuse(&self.forward.name, problem);
        }
        Ok(())
    }
}

fn check_parameters(method: &Method) -> Result<()> {
    for parameter in &method.parameters {
        match parameter {
            Parameter::Sql(connection, _) if !method.is_async => {
                return refuse(connection, "a SQL handler is an `async fn`");
            }
            Parameter::Entities(entities) if entities.mutable && method.is_outside() => {
                return refuse(
                    &entities.holder,
                    "an `async fn` without SQL runs outside the turn: read the entity through `&`, \
                     and write it with `cx.update`",
                );
            }
            _ => {}
        }
    }
    Ok(())
}
