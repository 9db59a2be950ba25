//! Gathers each handler's methods, and refuses what is wrong on the face of it. Types are checked by the generated code.

use quote::ToTokens;
use syn::{Error, Ident, ImplItem, ImplItemFn, ItemImpl, Result};

use super::attribute::{Kind, Marking, View};
use super::signature::{Method, Parameter};

pub struct Handler {
    pub marking: Marking,
    pub forward: Method,
    pub then: Option<Method>,
    pub complete: Option<Method>,
    pub compensate: Option<Method>,
}

fn refuse<T>(at: impl ToTokens, message: &str) -> Result<T> {
    Err(Error::new_spanned(at, message))
}

fn functions(block: &ItemImpl) -> impl Iterator<Item = &ImplItemFn> {
    block.items.iter().filter_map(|item| {
        if let ImplItem::Fn(method) = item {
            Some(method)
        } else {
            None
        }
    })
}

pub fn named(block: &ItemImpl, name: &Ident) -> Result<Method> {
    match functions(block).find(|method| method.sig.ident == *name) {
        Some(method) => Method::read(method),
        None => refuse(name, &format!("this `impl` block has no method `{name}`")),
    }
}

pub fn handlers(view: Option<&View>, block: &ItemImpl) -> Result<Vec<Handler>> {
    let mut handlers = Vec::new();
    for function in functions(block) {
        for marking in function.attrs.iter().filter_map(Marking::read) {
            let marking = marking?;
            let find = |name: &Option<Ident>| {
                name.as_ref()
                    .filter(|name| *name != "none" && *name != "keep")
                    .map(|name| named(block, name))
            };
            let [then, complete, compensate] =
                [&marking.then, &marking.complete, &marking.compensate].map(find);
            let (then, complete, compensate) = (
                then.transpose()?,
                complete.transpose()?,
                compensate.transpose()?,
            );
            let handler = Handler {
                marking,
                forward: Method::read(function)?,
                then,
                complete,
                compensate,
            };
            handler.check()?;
            if view.is_some() {
                handler.check_in_view()?;
            }
            handlers.push(handler);
        }
    }
    if let Some(clear) = view.and_then(|view| view.clear.as_ref())
        && named(block, clear)?.database().is_none()
    {
        return refuse(
            clear,
            "`clear` deletes an old generation's rows, so it takes a SQL connection",
        );
    }
    if handlers.is_empty() {
        return refuse(
            &block.self_ty,
            "no method here has `#[step]`, `#[guest]` or `#[on]`",
        );
    }
    Ok(handlers)
}

impl Handler {
    pub fn methods(&self) -> impl Iterator<Item = &Method> {
        [&self.forward]
            .into_iter()
            .chain(&self.then)
            .chain(&self.complete)
            .chain(&self.compensate)
    }

    fn check(&self) -> Result<()> {
        let Marking {
            kind,
            attribute,
            targets,
            compensate,
            then,
            outside_only,
            sql_only,
            ..
        } = &self.marking;
        let name = &self.forward.name;
        match kind {
            Kind::Step if targets.is_empty() => {
                return refuse(
                    attribute,
                    "name the step, as in `#[step(Checkout::Reserve)]`",
                );
            }
            Kind::Step if then.is_some() && (compensate.is_some() || self.complete.is_some()) => {
                return refuse(
                    then,
                    "a child saga is completed and compensated by its own steps",
                );
            }
            Kind::Step if then.is_none() && compensate.is_none() => {
                return refuse(
                    name,
                    "say how this step is undone: `compensate = method`, or `compensate = none`",
                );
            }
            Kind::Guest if targets.len() != 1 => {
                return refuse(attribute, "name one saga, as in `#[guest(Checkout)]`");
            }
            Kind::Guest | Kind::On if self.forward.events().count() != 1 => {
                return refuse(
                    name,
                    "this handler reacts to one event: take it as `&Event`",
                );
            }
            _ => {}
        }
        if outside_only.is_some() && !self.methods().any(Method::is_outside) {
            return refuse(
                outside_only,
                "this is for a handler that reaches the outside: an `async fn` without SQL",
            );
        } else if sql_only.is_some() && self.methods().all(|method| method.database().is_none()) {
            return refuse(
                sql_only,
                "this is for a handler that takes a SQL connection",
            );
        }
        self.methods().try_for_each(check_parameters)
    }

    fn check_in_view(&self) -> Result<()> {
        let context = self
            .forward
            .parameters
            .iter()
            .find_map(|parameter| match parameter {
                Parameter::Context(context) => Some(context),
                _ => None,
            });
        if self.marking.kind != Kind::On || self.marking.timer {
            refuse(
                &self.marking.attribute,
                "a view has only `#[on]` handlers of events",
            )
        } else if context.is_some() {
            refuse(
                context,
                "a view cannot emit, since a rebuild would emit again: take `&Call` for the event's details",
            )
        } else if self.forward.is_outside() {
            refuse(
                &self.forward.name,
                "a view cannot reach the outside, since a rebuild would do so again",
            )
        } else {
            Ok(())
        }
    }
}

fn check_parameters(method: &Method) -> Result<()> {
    method.parameters.iter().try_for_each(|parameter| match parameter {
        Parameter::Sql(connection, _) if !method.is_async => refuse(connection, "a SQL handler is an `async fn`"),
        Parameter::Entities { holder, mutable: true, .. } if method.is_outside() => refuse(
            holder,
            "an `async fn` without SQL runs outside the turn: read the entity through `&`, and write it with `cx.update`",
        ),
        _ => Ok(()),
    })
}
