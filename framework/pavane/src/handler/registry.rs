//! A service's handlers and views, and the checks that they fit together.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pavane_events::dynamic::SagaDefinition;
use pavane_protocol::{Name, check_event_name};

use super::batch_view::BatchView;
use super::definition::{HandlerDefinition, Serves};
use super::method::{Method, Mode};
pub(crate) use super::registered::Handler;
use crate::bus::Message;
use crate::model::error::{Error, ErrorKind};
use crate::record::key::UNJOURNALLED;
use crate::store::Database;

/// A type whose methods handle events.
///
/// Implement it with [`#[handlers]`](macro@crate::handlers) or [`#[view]`](macro@crate::view). To
/// make handlers at run time, implement it by hand as [`dynamic`](crate::dynamic) shows.
#[diagnostic::on_unimplemented(note = "put `#[pavane::handlers]` on the `impl` block of `{Self}`")]
pub trait Handlers: Send + Sync + 'static {
    /// Adds this type's handlers to a service that is being built.
    fn register(self: Arc<Self>, registry: &mut Registry);
}

pub(crate) struct View {
    /// The name that its records are kept under.
    pub stored_name: Name,
    pub version: u32,
    pub folds: Folds,
}

/// What applies events to a view.
pub(crate) enum Folds {
    /// The methods of a `#[view]`.
    Handlers {
        /// By the filter of their event.
        by_event: BTreeMap<Name, Vec<Arc<Handler>>>,
        /// Deletes the SQL rows of a generation that was replaced.
        clear: Option<Method>,
    },
    Batches(Box<dyn BatchView>),
}

impl Folds {
    fn runs_sql(&self) -> bool {
        match self {
            Self::Handlers { by_event, .. } => by_event
                .values()
                .flatten()
                .any(|handler| handler.spec.forward.mode != Mode::Plain),
            Self::Batches(_) => true,
        }
    }
}

/// The handlers of a service that is being built. [`Handlers::register`] adds to it.
#[derive(Default)]
pub struct Registry {
    /// Every handler, by its name.
    pub(crate) handlers: BTreeMap<Name, Arc<Handler>>,
    /// Steps and guests, by the kind of their saga.
    pub(crate) participants: BTreeMap<Name, Vec<Arc<Handler>>>,
    /// The sagas whose first step is here, by their kind.
    pub(crate) owned: BTreeMap<Name, SagaDefinition>,
    /// By the filter of their event.
    pub(crate) reactions: BTreeMap<Name, Vec<Arc<Handler>>>,
    pub(crate) views: BTreeMap<Name, View>,
    /// What was wrong with the handlers that were added. [`Self::check`] reports it.
    problems: Vec<String>,
}

impl View {
    /// Whether it keeps SQL tables of its own.
    pub fn runs_sql(&self) -> bool {
        self.stored_name.starts_with(UNJOURNALLED)
    }

    /// The subjects that it reads. With none, it reads them all.
    pub fn filters(&self, namespace: &str) -> Vec<String> {
        let Folds::Handlers { by_event, .. } = &self.folds else {
            return Vec::new();
        };
        let handlers = by_event.values().flatten();
        let names: BTreeSet<Name> = handlers.flat_map(|handler| handler.filters()).collect();
        names
            .iter()
            .map(|name| Message::subject_of(namespace, name))
            .collect()
    }
}

impl Registry {
    /// The steps and guests of a kind of saga.
    pub(crate) fn participants_of(&self, kind: &str) -> &[Arc<Handler>] {
        self.participants.get(kind).map_or(&[], Vec::as_slice)
    }

    /// Adds a handler.
    ///
    /// If the definition cannot be used, or another handler has its name, the service fails to
    /// start with [`ErrorKind::InvalidDefinition`].
    pub fn add(&mut self, definition: HandlerDefinition) {
        let Some(handler) = self.insert(definition, None) else {
            return;
        };
        let group = match &handler.spec.serves {
            Serves::Step { saga, index, .. } => {
                if *index == 0 {
                    self.owned.insert(saga.kind().into(), saga.clone());
                }
                self.participants.entry(saga.kind().into())
            }
            Serves::Guest(saga, _) => self.participants.entry(saga.kind().into()),
            Serves::Event(event) => self.reactions.entry(event.topic().filter()),
            Serves::Timer(_) => return,
        };
        group.or_default().push(handler);
    }

    /// Adds a view that is made of handlers.
    pub(crate) fn add_view(
        &mut self,
        name: &str,
        version: u32,
        clear: Option<Method>,
        definitions: Vec<HandlerDefinition>,
    ) {
        let mut by_event = BTreeMap::<Name, Vec<Arc<Handler>>>::new();
        for definition in definitions {
            if let Some(handler) = self.insert(definition, Some(name))
                && let Serves::Event(event) = &handler.spec.serves
            {
                let filter = event.topic().filter();
                by_event.entry(filter).or_default().push(handler);
            }
        }
        self.insert_view(name, version, Folds::Handlers { by_event, clear });
    }

    pub(crate) fn insert_view(&mut self, name: &str, version: u32, folds: Folds) {
        let stored_name = if folds.runs_sql() {
            format!("{UNJOURNALLED}{name}").into()
        } else {
            name.into()
        };
        let view = View {
            stored_name,
            version,
            folds,
        };
        if self.views.insert(name.into(), view).is_some() {
            self.problems.push(format!("two views are called `{name}`"));
        }
    }

    /// Returns `None` if the handler cannot even be named.
    fn insert(
        &mut self,
        definition: HandlerDefinition,
        view: Option<&str>,
    ) -> Option<Arc<Handler>> {
        if let Serves::Step { saga, index, .. } = &definition.serves
            && usize::from(*index) >= saga.steps().len()
        {
            let kind = saga.kind();
            self.problems
                .push(format!("`{kind}` has no step at the index {index}"));
            return None;
        }

        let handler = Arc::new(Handler::new(definition, view));
        let name = &handler.name;
        if self
            .handlers
            .insert(name.clone(), handler.clone())
            .is_some()
        {
            self.problems.push(match handler.spec.serves {
                Serves::Step { .. } | Serves::Timer(_) => format!("`{name}` has two handlers"),
                Serves::Guest(..) | Serves::Event(_) => {
                    format!(
                        "two handlers are called `{name}`: give the newer one a `name = \"..\"`"
                    )
                }
            });
        }
        Some(handler)
    }

    /// Refuses handlers that cannot run together, or on a store of this kind. `store` is `None` for
    /// a store without SQL.
    pub(crate) fn check(&self, store: Option<Database>) -> Result<(), Error> {
        let mut problems = self.problems.clone();
        for handler in self.handlers.values() {
            check_options(handler, &mut problems);
            check_connections(handler, store, &mut problems);
            self.check_step(handler, &mut problems);
        }
        if problems.is_empty() {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::InvalidDefinition,
            problems.join("; "),
        ))
    }

    fn check_step(&self, handler: &Handler, problems: &mut Vec<String>) {
        let Serves::Step { saga, index, .. } = &handler.spec.serves else {
            return;
        };
        let name = &handler.name;

        if let Some(child) = handler.child()
            && !self.owned.contains_key(child.kind())
        {
            let child = child.kind();
            problems.push(format!(
                "`{name}` starts `{child}`, whose first step must be in this service"
            ));
        }

        let plan = saga.plan();
        let is_before_pivot = plan.may_reject(*index) && !plan.step(*index).pivot;
        if handler.spec.policy.at_most_once && !is_before_pivot {
            problems.push(format!(
                "`{name}` is `at_most_once`, so it must come before the pivot"
            ));
        }
    }

    pub(super) fn handlers_outside_views(&self) -> impl Iterator<Item = &Arc<Handler>> {
        self.handlers
            .values()
            .filter(|handler| handler.view.is_none())
    }

    /// Whether any handler, apart from those of views, takes a SQL connection.
    pub(crate) fn runs_sql(&self) -> bool {
        self.handlers_outside_views()
            .flat_map(|handler| handler.spec.methods())
            .any(|method| matches!(method.mode, Mode::Sql(_)))
    }
}

/// Checks a handler that was made at run time for what `#[handlers]` refuses while compiling.
fn check_options(handler: &Handler, problems: &mut Vec<String>) {
    let name = &handler.name;
    let policy = &handler.spec.policy;
    if policy.attempts == 0 || policy.concurrency == 0 {
        problems.push(format!(
            "`{name}` needs `attempts` and `concurrency` of at least 1"
        ));
    }
    if let Some(given) = &handler.spec.name
        && let Err(error) = check_event_name(given)
    {
        problems.push(format!("`{name}` has a name that cannot be used: {error}"));
    }
}

fn check_connections(handler: &Handler, store: Option<Database>, problems: &mut Vec<String>) {
    let name = &handler.name;
    for method in handler.spec.methods() {
        let Mode::Sql(wanted) = method.mode else {
            continue;
        };
        let Some(store) = store else {
            problems.push(format!("`{name}` runs SQL, and this store has none"));
            continue;
        };
        if wanted != Database::Any && wanted != store {
            problems.push(format!(
                "`{name}` takes a {wanted:?} connection, and the store is {store:?}: set \
                 DATABASE_URL, or give the service a pool"
            ));
        }
    }
}

#[cfg(test)]
mod tests {
    use pavane_events::dynamic::{EventDefinition, StepDefinition};

    use super::*;
    use crate::handler::method::Answer;

    fn handler_of_step(index: u8) -> HandlerDefinition {
        let request = EventDefinition::untyped("asked");
        let step = StepDefinition::new(vec![request], EventDefinition::untyped("done"));
        let saga = SagaDefinition::new("job", "Run".parse().unwrap(), None, vec![step]).unwrap();
        let serves = Serves::Step {
            saga,
            index,
            may_wait: true,
        };
        HandlerDefinition::new(serves, Method::plain(Vec::new(), |_, _| Ok(Answer::Waits)))
    }

    fn refusal(handler: HandlerDefinition) -> String {
        let mut registry = Registry::default();
        registry.add(handler);
        registry.check(None).unwrap_err().to_string()
    }

    #[test]
    fn a_handler_of_a_step_that_the_plan_lacks_is_refused() {
        assert_eq!(
            refusal(handler_of_step(1)),
            "`job` has no step at the index 1"
        );
    }

    #[test]
    fn a_handler_without_attempts_is_refused() {
        let mut handler = handler_of_step(0);
        handler.policy.attempts = 0;
        assert_eq!(
            refusal(handler),
            "`job.Run` needs `attempts` and `concurrency` of at least 1"
        );
    }
}
