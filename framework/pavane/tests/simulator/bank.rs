//! A bank whose transfers hold money, wait for a clerk, pass a pivot and send a text. Deposits come from foreign streams.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use pavane::prelude::*;
use pavane::protocol::Json;
use pavane::testing::{Action, Harness, Resolution, Target};
use pavane::{Foreign, Identity, ReadFrom, ServiceBuilder, Token};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::{DAY, events};

const TRANSFERS: i64 = 8;
const DEPOSITS: i64 = 20;
const ACCOUNT: &str = "account";

events!(
    Request = "request",
    Opened = "opened",
    Held = "held",
    Approved = "approved",
    Refused = "refused",
    Wired = "wired",
    Told = "told",
    Text = "text",
    Texted = "texted",
);

saga! {
    Transfer {
        Open:    Request  => Opened;
        Hold:    Opened   => Held;
        Approve: Held     => Approved | Refused;
        Wire:    Approved => Wired, pivot;
        Tell:    Wired    => Told, child = Sms;
    }
}
saga! { Sms { Send: Text => Texted; } }

#[derive(Event, Serialize, Deserialize)]
#[event("deposit")]
struct Deposit {
    id: i64,
    cents: i64,
}

#[derive(Debug, Default, PartialEq, Entity, Serialize, Deserialize)]
#[entity("account")]
struct Account {
    deposited: i64,
    held: i64,
    spent: i64,
}

struct Teller;

#[pavane::handlers]
impl Teller {
    #[step(Transfer::Open, compensate = none)]
    fn open(&self, request: &Request) -> Outcome<Opened> {
        Ok(Opened(request.0))
    }

    #[step(Transfer::Tell, then = told)]
    fn tell(&self, wired: &Wired) -> Child<Sms, Told> {
        Ok(Text(wired.0))
    }

    fn told(&self) -> Result<Told> {
        Ok(Told(0))
    }

    #[step(Sms::Send, compensate = none, at_most_once)]
    async fn send(&self, text: &Text) -> Outcome<Texted> {
        if text.0 == 1 {
            Err("the provider did not answer")?
        }
        Ok(Texted(0))
    }
}

/// The ledger's first build, for which transfers are free.
struct Waives;

#[pavane::handlers]
impl Waives {
    #[step(Transfer::Hold, compensate = none)]
    fn hold(&self) -> Outcome<Held> {
        Ok(Held(0))
    }
}

struct Holds;

#[pavane::handlers]
impl Holds {
    #[step(Transfer::Hold, complete = capture, compensate = release)]
    fn hold(&self, opened: &Opened, #[key(ACCOUNT)] account: &mut One<Account>) -> Outcome<Held> {
        account.or_default().held += opened.0;
        Ok(Held(opened.0))
    }

    fn capture(&self, held: &Held, #[key(ACCOUNT)] account: &mut One<Account>) {
        account.or_default().held -= held.0;
        account.or_default().spent += held.0;
    }

    fn release(&self, held: &Held, #[key(ACCOUNT)] account: &mut One<Account>) {
        account.or_default().held -= held.0;
    }
}

struct Deposits;

#[pavane::handlers]
impl Deposits {
    #[on]
    fn deposit(&self, deposit: &Deposit, #[key(ACCOUNT)] account: &mut One<Account>) {
        account.or_default().deposited += deposit.cents;
    }
}

fn ledger(service: ServiceBuilder) -> ServiceBuilder {
    let deposits = |stream, subject| {
        Foreign::new::<Deposit>(stream, subject, Identity::Field("/id"), ReadFrom::Beginning)
    };
    service
        .handle(Deposits)
        .consume(deposits("cards", "cards.in"))
        .consume(deposits("cheques", "cheques.in"))
}

/// Puts each transfer that needs approval into the clerk's tray.
struct Desk(mpsc::UnboundedSender<(Token, i64)>);

#[pavane::handlers]
impl Desk {
    #[step(Transfer::Approve, compensate = none)]
    fn approve(&self, held: &Held, call: &Call) -> Deferred<Approved, Refused> {
        let _ = self.0.send((call.token(), held.0));
        wait()
    }

    #[step(Transfer::Wire, compensate = none)]
    async fn wire(&self, approved: &Approved) -> Outcome<Wired> {
        sleep(Duration::from_millis(200)).await;
        Ok(Wired(approved.0))
    }
}

/// Starts the services, and returns the clerk's tray.
async fn open(test: &Harness) -> mpsc::UnboundedReceiver<(Token, i64)> {
    let (sender, tray) = mpsc::unbounded_channel();
    let desk = Arc::new(Desk(sender));
    test.work_queue("cheques");
    test.service("teller", |service| service.handle(Teller))
        .await;
    test.service("ledger", |service| ledger(service).handle(Holds))
        .await;
    test.service("desk", move |service| service.handle_shared(desk.clone()))
        .await;
    tray
}

async fn pause(test: &Harness, most_millis: u64) {
    sleep(Duration::from_millis(test.random(most_millis))).await;
}

/// Transfers and deposits in a storm.
pub async fn trade(test: &Harness) {
    let tray = open(test).await;
    trade_with(test, tray).await;
}

/// The same, while the ledger goes from a build that holds nothing to one that does.
pub async fn trade_through_a_deploy(test: &Harness) {
    let tray = open(test).await;
    test.service("ledger", |service| ledger(service).handle(Waives))
        .await;
    test.next_build("ledger", |service| ledger(service).handle(Holds));
    trade_with(test, tray).await;
}

async fn trade_with(test: &Harness, mut tray: mpsc::UnboundedReceiver<(Token, i64)>) {
    let clerk = stream::poll_fn(|cx| tray.poll_recv(cx)).for_each_concurrent(
        None,
        async |(token, cents)| {
            pause(test, 3000).await;
            let result = if test.random(4) == 0 {
                Err(Refused(cents))
            } else {
                Ok(Approved(cents))
            };
            test.finish(Transfer::Approve, token, result).await;
        },
    );
    let transfers = join_all((1..=TRANSFERS).map(async |cents| {
        let id = format!("transfer-{cents}");
        let request = async {
            pause(test, 6000).await;
            // A transfer whose text is parked does not settle until the operator has been.
            let _ = timeout(
                Duration::from_secs(12),
                test.insist::<Transfer>(&id, &Request(cents)),
            )
            .await;
        };
        let second_thoughts = async {
            if test.random(3) == 0 {
                pause(test, 8000).await;
                test.cancel::<Transfer>(&id).await;
            }
        };
        tokio::join!(biased; request, second_thoughts);
    }));
    let business = async {
        test.storm(async { tokio::join!(biased; transfers, deposit(test)) })
            .await;
        // The clerk may have had work since the storm.
        sleep(Duration::from_secs(3)).await;
        test.quiet().await;
        resolve_texts(test).await;
    };
    tokio::select! { biased;
        () = business => {}
        () = clerk => unreachable!("the desk keeps its end of the tray"),
    }
    audit(test, (1 << DEPOSITS) - 1).await;
}

/// Each amount is one bit of the total, so the books show which deposits are missing.
async fn deposit(test: &Harness) {
    for id in 0..DEPOSITS {
        pause(test, 600).await;
        let subject = if id % 2 == 0 {
            "cards.in"
        } else {
            "cheques.in"
        };
        test.publish_foreign(subject, &Deposit { id, cents: 1 << id })
            .await;
    }
}

/// Only the ledger runs, so every fault strikes it.
pub async fn take_deposits(test: &Harness) {
    test.work_queue("cheques");
    test.service("ledger", ledger).await;
    test.storm(deposit(test)).await;
    audit(test, (1 << DEPOSITS) - 1).await;
}

/// The operator finds that each text whose one attempt failed did arrive.
async fn resolve_texts(test: &Harness) {
    let parked = test.replica("teller").await.parked(100).await.unwrap();
    for text in parked
        .into_iter()
        .filter(|work| work.error.contains("past its pivot"))
    {
        let arrived = Resolution::Succeeded(Json::of(&Texted(0)).unwrap());
        let answer = test
            .order("teller", Action::Resolve(Target::Job(text.job), arrived))
            .await;
        test.require(
            answer.is_ok(),
            format_args!("a parked text could not be resolved: {answer:?}"),
        );
    }
}

async fn audit(test: &Harness, deposited: i64) {
    let spent = test.events::<Wired>().iter().map(|wired| wired.0).sum();
    let expected = Account {
        deposited,
        held: 0,
        spent,
    };
    let found = test
        .replica("ledger")
        .await
        .get::<Account>(ACCOUNT)
        .await
        .unwrap();
    let found = found.map(|account| account.value).unwrap_or_default();
    test.require(
        found == expected,
        format_args!("the books say {found:?}, and should say {expected:?}"),
    );
}

/// The ledger holds money for two transfers, and is down until their verdicts have long left the stream.
pub async fn weeks_without_the_ledger(test: &Harness) {
    let mut tray = open(test).await;
    let mut tokens = Vec::new();
    for cents in [2, 3] {
        test.start::<Transfer>(&format!("transfer-{cents}"), &Request(cents))
            .await;
        tokens.push(
            std::iter::from_fn(|| tray.try_recv().ok())
                .last()
                .expect("the transfer waits")
                .0,
        );
    }
    test.stop("ledger");
    test.storm(async {
        test.finish(Transfer::Approve, tokens[0], Ok(Approved(2)))
            .await;
        test.finish(Transfer::Approve, tokens[1], Err(Refused(3)))
            .await;
        sleep(Duration::from_secs(3)).await;
    })
    .await;
    resolve_texts(test).await;
    test.advance(15 * DAY).await;
    test.restart("ledger").await;
    test.storm(sleep(Duration::from_secs(3))).await;
    test.advance(DAY).await;
    audit(test, 0).await;
}
