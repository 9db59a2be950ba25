//! What a handler can do besides returning. Nothing takes effect unless the handler succeeds.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use pavane_events::{Saga, Step};
use pavane_protocol::{Name, Payload, Version, check_id};
use serde::Serialize;

use super::call::{Call, Token};
use super::effects::{Effects, Timer};
use super::entities::One;
use super::failure::cut_short;
use super::plain;
use super::requests::{FinishStep, StartSaga};
use crate::model::error::Error;
use crate::model::event::{Entity, Event, encode};
use crate::model::value;
use crate::record::key::Key;

/// Lets a handler emit events, set timers and more, all in the same commit as its other work.
///
/// It also offers everything that a [`Call`] does.
///
/// # How its methods fail
///
/// They return nothing. If one cannot do what it is asked, the handler goes on, and its attempt
/// fails when it returns. The work is then parked, since a retry would fail in the same way. Each
/// method says when that happens. A key or id is wrong if it is empty or longer than
/// [`MAX_ID_BYTES`](crate::MAX_ID_BYTES). An event is refused if it would not read back from its
/// JSON as the same value, or if it is larger than the server's `max_payload`.
///
/// # In a unit test
///
/// Make one with [`Context::new`], call the handler, and ask what it did with
/// [`Context::inspect`]. The examples below work that way.
pub struct Context {
    pub(crate) call: Call,
    /// The entities that the handler asked for and has not opened yet.
    pub(crate) loaded: BTreeMap<Key, Option<(Version, Bytes)>>,
    /// The lock lets a method take `&self`, and so an argument that borrows from the context, as in
    /// `cx.schedule(cx.saga_id(), ..)`. The runtime and `emit` have `&mut`, and never take it.
    pub(crate) effects: Mutex<Effects>,
}

impl Deref for Context {
    type Target = Call;

    fn deref(&self) -> &Call {
        &self.call
    }
}

impl Context {
    /// A context in which nothing has been done yet. For a unit test, pass [`Call::for_test`].
    pub fn new(call: Call) -> Self {
        Self {
            call,
            loaded: BTreeMap::new(),
            effects: Mutex::default(),
        }
    }

    /// Publishes an event. The attempt fails if the event is refused.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// #[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
    /// #[event("stock.low")]
    /// struct StockLow {
    ///     left: u32,
    /// }
    ///
    /// let mut cx = Context::new(Call::for_test());
    /// cx.emit(&StockLow { left: 2 });
    ///
    /// assert_eq!(cx.inspect().emitted::<StockLow>(), [StockLow { left: 2 }]);
    /// ```
    pub fn emit<E: Event>(&mut self, event: &E) {
        let effects = self.effects.get_mut();
        match encode(event) {
            Ok(event) => effects.events.push((None, event)),
            Err(error) => effects.fail(error),
        }
    }

    /// Publishes an event addressed to a key, which its handlers get through a bare `#[key]`. The
    /// attempt fails if the key is wrong or the event is refused.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// #[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
    /// #[event("loyalty.earned")]
    /// struct Earned {
    ///     points: u32,
    /// }
    ///
    /// let cx = Context::new(Call::for_test());
    /// cx.send("ann", &Earned { points: 5 });
    ///
    /// assert_eq!(cx.inspect().sent::<Earned>("ann"), [Earned { points: 5 }]);
    /// ```
    pub fn send<E: Event>(&self, to: &str, event: &E) {
        match encode_for(to, event) {
            Ok(event) => self.effects.lock().events.push((Some(to.into()), event)),
            Err(error) => self.fail(error),
        }
    }

    /// Publishes plain JSON to a subject of someone else's stream, with a `Nats-Msg-Id` and no
    /// other header.
    ///
    /// The attempt fails if the subject has a wildcard, a space or a leading `$`, or if the body
    /// cannot be written as JSON. The message is sent after the commit, and is retried by itself if
    /// no stream takes it.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// use serde_json::json;
    ///
    /// let cx = Context::new(Call::for_test());
    /// cx.publish("erp.invoices", &json!({ "cents": 500 }));
    ///
    /// assert_eq!(cx.inspect().published("erp.invoices"), [json!({ "cents": 500 })]);
    /// ```
    pub fn publish(&self, subject: &str, body: &impl Serialize) {
        let body = value::write_only(subject, body);
        match body.and_then(|body| plain::message(subject, body)) {
            Ok(message) => self.effects.lock().messages.push(message),
            Err(error) => self.fail(error),
        }
    }

    /// Hands `event` to this service's `#[on(timer)]` handler after a delay. It replaces the timer
    /// of the same type and key.
    ///
    /// The attempt fails if the key is wrong, if the event is refused, or if the service has no
    /// such handler.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// use std::time::Duration;
    ///
    /// use pavane::TimerChange;
    ///
    /// #[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
    /// #[event("carts.expired")]
    /// struct Expired;
    ///
    /// let hour = Duration::from_secs(3600);
    /// let cx = Context::new(Call::for_test());
    /// cx.schedule("cart-7", hour, &Expired);
    ///
    /// let timer = cx.inspect().timer::<Expired>("cart-7");
    /// assert_eq!(timer, TimerChange::Set { after: hour, event: Expired });
    /// ```
    pub fn schedule<E: Event>(&self, key: &str, after: Duration, event: &E) {
        match encode_for(key, event) {
            Ok(event) => self.change_timer::<E>(key, Some((after, event))),
            Err(error) => self.fail(error),
        }
    }

    /// Cancels the timer of this type and key, if there is one. The attempt fails if the key is
    /// wrong, or if the service has no handler for such timers.
    ///
    /// ```
    /// # use pavane::{TimerChange, prelude::*};
    /// # #[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
    /// # #[event("carts.expired")]
    /// # struct Expired;
    /// let cx = Context::new(Call::for_test());
    /// cx.unschedule::<Expired>("cart-7");
    ///
    /// assert_eq!(cx.inspect().timer::<Expired>("cart-7"), TimerChange::Cancelled);
    /// ```
    pub fn unschedule<E: Event>(&self, key: &str) {
        match check_id(key) {
            Ok(()) => self.change_timer::<E>(key, None),
            Err(error) => self.fail(error.into()),
        }
    }

    fn change_timer<E: Event>(&self, key: &str, set: Option<(Duration, Payload)>) {
        self.effects.lock().timers.push(Timer {
            event: E::NAME,
            key: key.into(),
            set,
        });
    }

    /// Changes an entity in the commit that records the handler's result. This is how an outside
    /// call writes.
    ///
    /// `change` runs after the handler has returned, and again if the commit has to be redone. The
    /// attempt fails if the key is wrong, if the entity cannot be read or written, or if `change`
    /// panics. After a panic, the handler is retried.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// #[derive(Default, Entity, Serialize, Deserialize)]
    /// #[entity("customer")]
    /// struct Customer {
    ///     is_verified: bool,
    /// }
    ///
    /// let cx = Context::new(Call::for_test());
    /// cx.update("ann", |customer: &mut One<Customer>| {
    ///     customer.or_default().is_verified = true;
    /// });
    ///
    /// let mut ann = One::<Customer>::new("ann", None);
    /// cx.inspect().apply_updates(&mut ann)?;
    /// assert!(ann.existing()?.is_verified);
    /// # Ok::<(), pavane::Failure>(())
    /// ```
    pub fn update<T: Entity>(
        &self,
        key: &str,
        change: impl Fn(&mut One<T>) + Send + Sync + 'static,
    ) {
        let stored_key = match Key::entity(&self.call.scope, T::NAME, key) {
            Ok(stored_key) => stored_key,
            Err(error) => return self.fail(error),
        };

        let chosen = (Name::from(key), stored_key.clone());
        let apply = move |cx: &mut Context| {
            let mut entity = One::open(cx, chosen.clone())?;
            change(&mut entity);
            entity.close(cx)
        };
        self.effects
            .lock()
            .changes
            .push((stored_key, Arc::new(apply)));
    }

    /// Starts a saga that this service owns. If the id is taken, nothing is started.
    ///
    /// The attempt fails if the id is wrong, if the request is refused, or if the saga's first step
    /// is not in this service.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
    /// # #[event("refunds.requested")]
    /// # pub struct RequestRefund { cents: u64 }
    /// # #[derive(Event, Serialize, Deserialize)]
    /// # #[event("refunds.paid")]
    /// # pub struct RefundPaid;
    /// saga! {
    ///     Refund {
    ///         Pay: RequestRefund => RefundPaid;
    ///     }
    /// }
    ///
    /// let cx = Context::new(Call::for_test());
    /// cx.start::<Refund>("refund-7", &RequestRefund { cents: 500 });
    ///
    /// let request = cx.inspect().started::<Refund>("refund-7");
    /// assert_eq!(request, Some(RequestRefund { cents: 500 }));
    /// ```
    pub fn start<S: Saga>(&self, id: &str, request: &S::Request) {
        match StartSaga::new::<S>(id, request) {
            Ok(start) => self.effects.lock().starts.push(start),
            Err(error) => self.fail(error),
        }
    }

    /// Finishes one of this service's waiting steps, as [`Service::finish`](crate::Service::finish)
    /// does.
    ///
    /// The attempt fails if the event is refused, or if this service has no such step that returns
    /// [`Deferred`](crate::Deferred).
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Event, Serialize, Deserialize)]
    /// # #[event("loans.asked")]
    /// # pub struct Asked;
    /// # #[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
    /// # #[event("loans.approved")]
    /// # pub struct Approved;
    /// # #[derive(Debug, PartialEq, Event, Serialize, Deserialize)]
    /// # #[event("loans.refused")]
    /// # pub struct Refused;
    /// saga! {
    ///     Loan {
    ///         Review: Asked => Approved | Refused;
    ///     }
    /// }
    ///
    /// // The step stores its token before it waits.
    /// let token = Call::for_test().in_saga::<Loan>("loan-7").token();
    ///
    /// let cx = Context::new(Call::for_test());
    /// cx.finish(Loan::Review, token, Ok(Approved));
    ///
    /// assert_eq!(cx.inspect().finished(Loan::Review, token), Some(Ok(Approved)));
    /// ```
    pub fn finish<T: Step>(&self, _step: T, token: Token, result: Result<T::Output, T::Rejection>) {
        match FinishStep::new::<T>(token, &result) {
            Ok(finishing) => self.effects.lock().finishes.push(finishing),
            Err(error) => self.fail(error),
        }
    }

    /// Asks the owner to abort the saga that this call belongs to. The owner may have committed it
    /// already. The attempt fails if the call belongs to no saga.
    ///
    /// ```
    /// # use pavane::prelude::*;
    /// # #[derive(Event, Serialize, Deserialize)]
    /// # #[event("loans.asked")]
    /// # pub struct Asked;
    /// # #[derive(Event, Serialize, Deserialize)]
    /// # #[event("loans.approved")]
    /// # pub struct Approved;
    /// # saga! { Loan { Review: Asked => Approved; } }
    /// let cx = Context::new(Call::for_test().in_saga::<Loan>("loan-7"));
    /// cx.abort("the applicant withdrew");
    ///
    /// assert_eq!(cx.inspect().abort_reason(), Some("the applicant withdrew"));
    /// ```
    pub fn abort(&self, why: impl Into<String>) {
        if self.call.origin.saga.is_none() {
            return self.fail(Error::Invalid("`abort` was called outside any saga".into()));
        }
        let why = cut_short(why.into());
        self.effects.lock().abort = Some(why);
    }

    fn fail(&self, error: Error) {
        self.effects.lock().fail(error);
    }
}

/// Encodes an event that is addressed to a key, and checks the key.
fn encode_for<E: Event>(key: &str, event: &E) -> Result<Payload, Error> {
    check_id(key)?;
    encode(event)
}
