//! Keeps a view up with the stream, and rebuilds it beside the generation that readers use.

mod clear;
mod follower;

use std::future::pending;
use std::sync::Arc;

use pavane_protocol::Name;
use tokio::sync::Notify;

use self::follower::Follower;
use super::dispatch::Dispatcher;
use super::journal::Identity;
use crate::Error;
use crate::bus::{Bus, Stream};
use crate::definition::ServiceDefinition;
use crate::handler::registry::View;
use crate::handles::database::Database;
use crate::handles::history::History;
use crate::handles::supervisor::Supervisor;
use crate::handles::turns::Turns;
use crate::random::Random;
use crate::record::{Generation, ViewState};
use crate::turn::TurnFactory;

/// A generation that starts below this still fits a signed 32-bit column after any number of
/// rebuilds.
const MAX_FIRST_GENERATION: u64 = 1 << 30;

pub(crate) struct ViewKeeper {
    /// The name of the view that it keeps.
    pub name: Name,
    pub service: Arc<ServiceDefinition>,
    pub bus: Arc<dyn Bus>,
    pub database: Arc<Database>,
    pub history: Arc<History>,
    pub turns: Arc<Turns>,
    pub factory: Arc<TurnFactory>,
    pub dispatcher: Arc<Dispatcher>,
    pub random: Arc<Random>,
    pub view_advanced: Arc<Notify>,
    pub supervisor: Supervisor,
}

impl ViewKeeper {
    pub async fn run(self) {
        self.supervisor.supervise(|| self.keep()).await;
    }

    fn view(&self) -> &View {
        &self.service.registry.views[&self.name]
    }

    /// Starts over whenever the view's state has been changed, by an operator or by this task.
    async fn keep(&self) -> Result<(), Error> {
        let version = self.view().version;
        loop {
            let state = self.open().await?;
            // An older generation that is being replaced stays as it is, since this build may not
            // fit its shape.
            let live = state.live.filter(|live| {
                live.version == version || (live.version < version && state.building.is_none())
            });
            let building = state
                .building
                .filter(|building| building.version == version);
            tokio::select! { biased;
                result = self.follow(&state, live) => result?,
                result = self.follow(&state, building) => result?,
                result = self.clear_next(&state) => result?,
            }
        }
    }

    async fn follow(&self, state: &ViewState, generation: Option<Generation>) -> Result<(), Error> {
        match generation {
            Some(generation) => Follower::new(self, state, generation).run().await,
            None => pending().await,
        }
    }

    async fn clear_next(&self, state: &ViewState) -> Result<(), Error> {
        match state.retired.first() {
            Some(&generation) => clear::clear(&self.database, self.view(), generation).await,
            None => pending().await,
        }
    }

    /// Reads the view's state, after beginning a generation if the view is new or has a new
    /// version.
    async fn open(&self) -> Result<ViewState, Error> {
        let view = self.view();
        let is_stream_whole = self.bus.state(&Stream::Events).await?.first <= 1;
        let may_share_tables = view.runs_sql() && self.has_predecessor().await?;

        let key = ViewState::key(&view.stored_name);
        let edit = self.database.edit(&key, |state, _, _| {
            // The rows of another store's generations must be neither added to nor deleted.
            if state.last_number == 0 && may_share_tables {
                state.last_number = (self.random.u64() % MAX_FIRST_GENERATION) as u32;
            }
            match state.building.or(state.live) {
                Some(newest) if newest.version >= view.version => {}
                Some(_) if !is_stream_whole => self.report_skipped_rebuild(),
                _ => state.rebuild(view.version),
            }
            state.clone()
        });
        Ok(edit.await?)
    }

    /// Whether another store may have written to the user's tables before this one.
    async fn has_predecessor(&self) -> Result<bool, Error> {
        if self.service.is_passive {
            return Ok(true);
        }
        let identity = self.database.read(&Identity::key()).await?;
        Ok(identity.is_some_and(|identity| identity.is_chosen))
    }

    fn report_skipped_rebuild(&self) {
        let service = &self.service.name;
        let name = &self.name;
        tracing::error!(
            %service,
            "the view `{name}` has a new version, but is not rebuilt: the stream has lost its \
             oldest events to retention, and the result would lack them. To rebuild it anyway: \
             pavane replay {service} {name} --rebuild --force"
        );
    }
}
