//! A service's handlers, and the events that they need.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use pavane_protocol::{Name, Plan, Role, SagaRef, StepIndex, StepSet, Topic, VerdictMethods};

use super::spec::{Database, Method, Mode, Serves, Spec};
use crate::Error;
use crate::ErrorKind;
use crate::handler::batch_view::BatchView;
use crate::model::event::EventInfo;
use crate::model::saga::SagaInfo;
use crate::record::Obligations;
use crate::record::key::UNJOURNALLED;

/// A type whose methods handle events. Implement it with [`#[handlers]`](crate::handlers) or [`#[view]`](crate::tasks::views).
#[diagnostic::on_unimplemented(note = "put `#[pavane::handlers]` on the `impl` block of `{Self}`")]
pub trait Handlers: Send + Sync + 'static {
    #[doc(hidden)]
    fn register(self: Arc<Self>, registry: &mut Registry);
}

pub(crate) struct Handler {
    /// Records refer to it by this, so it comes from wire names and never from Rust's.
    pub name: Name,
    /// For a step: its name in the plan.
    pub step: Name,
    pub view: Option<Name>,
    pub spec: Spec,
}

pub(crate) struct View {
    /// What its records are kept under.
    pub stored_name: Name,
    pub version: u32,
    pub folds: Folds,
}

pub(crate) enum Folds {
    Handlers {
        by_event: BTreeMap<Name, Vec<Arc<Handler>>>,
        clear: Option<Method>,
    },
    Batches(Box<dyn BatchView>),
}

#[derive(Default)]
pub struct Registry {
    pub(crate) handlers: BTreeMap<Name, Arc<Handler>>,
    /// Steps and guests, by saga kind.
    pub(crate) participants: BTreeMap<&'static str, Vec<Arc<Handler>>>,
    /// The sagas whose first step is here.
    pub(crate) owned: BTreeMap<&'static str, &'static SagaInfo>,
    /// By [`topic`].
    pub(crate) reactions: BTreeMap<Name, Vec<Arc<Handler>>>,
    pub(crate) views: BTreeMap<Name, View>,
    problems: Vec<String>,
}

/// The filter that matches an event, from whichever source.
pub(crate) fn topic(event: &EventInfo) -> Name {
    event.signal.map_or(event.name.into(), |(kind, word)| {
        Topic::Saga { kind, signal: word }.filter()
    })
}

pub(crate) fn timer_name(event: &str) -> Name {
    Name::from("timer:") + event
}

pub(crate) fn is_timer_name(handler: &str) -> bool {
    handler.starts_with("timer:")
}

impl Handler {
    fn new(spec: Spec, view: Option<&str>) -> Self {
        let plain = |event: &EventInfo| {
            event
                .signal
                .map_or(event.name.into(), |(kind, word)| format!("{kind}.{word}"))
        };
        let given = |event| spec.name.map_or_else(|| plain(event), String::from);
        let (name, step) = match &spec.serves {
            &Serves::Step { saga, index, .. } => (
                saga.handler_name(index),
                saga.plan().step(index).name.clone(),
            ),
            Serves::Guest(saga, event) => (
                format!("{}:{}", saga.kind, given(event)).into(),
                Name::default(),
            ),
            Serves::Timer(event) => (timer_name(event.name), Name::default()),
            Serves::Event(event) => (
                format!("{}:{}", view.unwrap_or("on"), given(event)).into(),
                Name::default(),
            ),
        };
        Self {
            name,
            step,
            view: view.map(Name::from),
            spec,
        }
    }

    /// Its place in a saga's own plan, which may be older or newer than this build's. `owes` is from its record.
    pub fn role(&self, saga: Option<&SagaRef>, owes: Option<Obligations>) -> Option<Role> {
        let owes = owes.unwrap_or(self.spec.obligations());
        let methods = VerdictMethods {
            compensates: owes.compensation,
            early: self.spec.policy.early,
            completes: owes.completion,
        };
        match self.spec.serves {
            Serves::Step { .. } => {
                let plan = &saga?.plan;
                Some(Role::step(plan, plan.find(&self.step)?, methods))
            }
            _ => Some(Role::guest(methods)),
        }
    }

    /// Whether this build counts on the step's never being undone, and the saga's own plan does not promise that.
    pub fn lacks_undo_for(&self, saga: &SagaRef) -> bool {
        let Serves::Step {
            saga: own, index, ..
        } = self.spec.serves
        else {
            return false;
        };
        self.spec.compensate.is_none()
            && self.child().is_none()
            && own.has_pivot
            && own.plan != saga.plan.as_str()
            && own.plan().is_final(index)
            && saga
                .plan
                .find(&self.step)
                .is_some_and(|step| !saga.plan.is_final(step))
    }

    /// For a step: the name of the event of its success.
    pub fn output(&self) -> Option<&'static str> {
        if let Serves::Step { saga, index, .. } = self.spec.serves {
            Some(saga.step(index).output.name)
        } else {
            None
        }
    }

    pub fn may_wait(&self) -> bool {
        matches!(self.spec.serves, Serves::Step { may_wait: true, .. })
    }

    /// For a step that is a child saga: that saga.
    pub fn child(&self) -> Option<&'static SagaInfo> {
        if let Serves::Step { saga, index, .. } = self.spec.serves {
            saga.step(index).child
        } else {
            None
        }
    }

    /// The filters of the events that it needs.
    pub fn filters(&self) -> Vec<Name> {
        let signal = |saga: &SagaInfo, word| {
            Topic::Saga {
                kind: saga.kind,
                signal: word,
            }
            .filter()
        };
        match self.spec.serves {
            Serves::Timer(_) => Vec::new(),
            // A commit may be the end too.
            Serves::Event(EventInfo {
                signal: Some((kind, "ended")),
                ..
            }) => ["committed", "ended"]
                .map(|word| Topic::Saga { kind, signal: word }.filter())
                .into(),
            Serves::Event(event) => vec![topic(&event)],
            Serves::Guest(saga, event) => {
                let words =
                    ["committed", "aborted", Topic::FORGOTTEN].map(|word| signal(saga, word));
                [event.name.into(), Topic::Verdict(saga.kind).filter()]
                    .into_iter()
                    .chain(words)
                    .collect()
            }
            Serves::Step { saga, index, .. } => {
                let (outputs, words) = self.needs(&saga.plan(), index);
                let outputs = outputs
                    .iter()
                    .map(|step| saga.step(step).output.name.into());
                let rejections = saga
                    .steps
                    .iter()
                    .skip(1)
                    .filter_map(|step| step.rejection)
                    .filter(|_| index == 0);
                let words = words.into_iter().map(|word| signal(saga, word));
                let reminders = (index > 0).then(|| Topic::Verdict(saga.kind).filter());
                outputs
                    .chain(rejections.map(|event| event.name.into()))
                    .chain(words)
                    .chain(reminders)
                    .collect()
            }
        }
    }

    /// The steps whose outputs a step needs, and the signals.
    fn needs(&self, plan: &Plan, index: StepIndex) -> (StepSet, Vec<&'static str>) {
        if index == 0 {
            // The owner and the first step share a store, and tell each other directly.
            let mut words = vec!["rejected", "cancel", "completed", "compensated"];
            words.extend(plan.pivot().filter(|&pivot| pivot > 0).map(|_| "waiting"));
            return (plan.watched_by_owner() - StepSet::of(0), words);
        }
        let mut words = vec!["aborted", "compensated", Topic::FORGOTTEN];
        words.extend(
            (self.spec.complete.is_some() || self.spec.then.is_some()).then_some("committed"),
        );
        words.extend(plan.step(index).pivot.then_some("halt"));
        (plan.step(index).parents, words)
    }
}

impl Registry {
    pub fn add(&mut self, spec: Spec) {
        let handler = self.insert(Handler::new(spec, None));
        match handler.spec.serves {
            Serves::Step { saga, .. } | Serves::Guest(saga, _) => {
                if matches!(handler.spec.serves, Serves::Step { index: 0, .. }) {
                    self.owned.insert(saga.kind, saga);
                }
                self.participants
                    .entry(saga.kind)
                    .or_default()
                    .push(handler);
            }
            Serves::Event(event) => self
                .reactions
                .entry(topic(&event))
                .or_default()
                .push(handler),
            Serves::Timer(_) => {}
        }
    }

    pub fn add_view(&mut self, name: &str, version: u32, clear: Option<Method>, specs: Vec<Spec>) {
        let mut by_event = BTreeMap::<_, Vec<_>>::new();
        for spec in specs {
            let handler = self.insert(Handler::new(spec, Some(name)));
            if let Serves::Event(event) = handler.spec.serves {
                by_event.entry(topic(&event)).or_default().push(handler);
            }
        }
        self.insert_view(name, version, Folds::Handlers { by_event, clear });
    }

    pub(crate) fn insert_view(&mut self, name: &str, version: u32, folds: Folds) {
        let runs_sql = match &folds {
            Folds::Handlers { by_event, .. } => by_event
                .values()
                .flatten()
                .any(|each| each.spec.forward.mode != Mode::Plain),
            Folds::Batches(_) => true,
        };
        let stored_name = if runs_sql {
            format!("{UNJOURNALLED}{name}").into()
        } else {
            name.into()
        };
        if self
            .views
            .insert(
                name.into(),
                View {
                    stored_name,
                    version,
                    folds,
                },
            )
            .is_some()
        {
            self.problems.push(format!("two views are called `{name}`"));
        }
    }

    fn insert(&mut self, handler: Handler) -> Arc<Handler> {
        let handler = Arc::new(handler);
        if self
            .handlers
            .insert(handler.name.clone(), handler.clone())
            .is_some()
        {
            self.problems.push(match handler.spec.serves {
                Serves::Step { .. } | Serves::Timer(_) => {
                    format!("`{}` has two handlers", handler.name)
                }
                _ => format!(
                    "two handlers are called `{}`: give the newer one a `name = \"..\"`",
                    handler.name
                ),
            });
        }
        handler
    }

    /// Refuses handlers that cannot run on a store of this kind, or together.
    pub(crate) fn check(&self, database: Option<Database>) -> Result<(), Error> {
        let mut problems = self.problems.clone();
        for handler in self.handlers.values() {
            let name = &handler.name;
            for method in handler.spec.methods() {
                match (method.mode, database) {
                    (Mode::Sql(_), None) => {
                        problems.push(format!("`{name}` runs SQL, and this store has none"))
                    }
                    (Mode::Sql(wanted), Some(store))
                        if wanted != Database::Any && wanted != store =>
                    {
                        let advice = "set DATABASE_URL, or give the service a pool";
                        problems.push(format!(
                            "`{name}` takes a {wanted:?} connection, and the store is {store:?}: {advice}"
                        ));
                    }
                    _ => {}
                }
            }
            if let Serves::Step { saga, index, .. } = handler.spec.serves {
                if let Some(child) = saga
                    .step(index)
                    .child
                    .filter(|child| !self.owned.contains_key(child.kind))
                {
                    problems.push(format!(
                        "`{name}` starts `{}`, whose first step must be in this service",
                        child.kind
                    ));
                }
                if handler.spec.policy.at_most_once
                    && (!saga.plan().may_reject(index) || saga.plan().step(index).pivot)
                {
                    problems.push(format!(
                        "`{name}` is `at_most_once`, so it must come before the pivot"
                    ));
                }
            }
        }
        if problems.is_empty() {
            Ok(())
        } else {
            Err(Error::new(
                ErrorKind::InvalidDefinition,
                problems.join("; "),
            ))
        }
    }

    /// The filters of the service's durable consumer.
    pub(crate) fn filters(&self, service: &str) -> BTreeSet<Name> {
        let handlers = self
            .handlers
            .values()
            .filter(|handler| handler.view.is_none());
        handlers
            .flat_map(|handler| handler.filters())
            .chain([Topic::OperatorCommand(service).filter()])
            .collect()
    }

    pub(crate) fn runs_sql(&self) -> bool {
        let handlers = self
            .handlers
            .values()
            .filter(|handler| handler.view.is_none());
        handlers
            .flat_map(|handler| handler.spec.methods())
            .any(|method| matches!(method.mode, Mode::Sql(_)))
    }
}

/// The filter that a received event's name falls under.
pub(crate) fn topic_of(name: &str) -> Name {
    Topic::of(name).filter()
}
