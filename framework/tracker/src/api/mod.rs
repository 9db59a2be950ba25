//! What the tracker's JSON API takes and answers.
//!
//! | Route | Takes | Answers |
//! |---|---|---|
//! | `GET /api/sagas` | [`Search`] | [`SagaList`] |
//! | `GET /api/sagas/{kind}/{id}` | `run` | [`SagaDetail`] |
//! | `GET /api/kinds` | `id` | [`KindList`] |
//! | `GET /api/parked` | `cursor` | [`ParkedList`] |
//! | `GET /api/services` | | a list of [`ServiceDetail`] |
//! | `POST /api/orders` | [`CommandRequest`] | a list of [`CommandOutcome`](pavane::admin::CommandOutcome) |

mod detail;
mod parked;
mod routes;
mod sagas;
mod services;

pub use self::detail::{Awaited, EventDetail, SagaDetail, StepDetail, Tone};
pub use self::parked::{ParkedItem, ParkedList};
pub(crate) use self::routes::{CursorQuery, RunQuery, routes};
pub use self::sagas::{KindList, SagaList, SagaSummary, Search};
pub use self::services::{CommandRequest, ServiceDetail};

/// The most sagas, or pieces of parked work, in one answer.
pub const MAX_PAGE_SIZE: usize = 1000;
