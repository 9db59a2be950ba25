//! Scenarios on the services of the [bank](services): transfers, deposits, a deploy, and weeks
//! without the ledger.
//!
//! Each ends by comparing the ledger's account with the events that were published.

mod services;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use pavane::protocol::Json;
use pavane::testing::{Action, Harness, Resolution, Target};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use self::services::*;
use crate::DAY;

const TRANSFERS: i64 = 8;
const DEPOSITS: i64 = 20;
/// Each deposit is one bit of the total, so the books show which deposits are missing.
const ALL_DEPOSITED: i64 = (1 << DEPOSITS) - 1;
const CLERK_MILLIS: u64 = 3000;

/// The transfers that wait for the clerk.
type Approvals = mpsc::UnboundedReceiver<Approval>;

/// Transfers and deposits in a storm.
pub async fn trade(test: &Harness) {
    let approvals = start_services(test).await;
    trade_with_clerk(test, approvals).await;
}

/// Transfers and deposits in a storm, while the ledger goes from a build that holds nothing to one
/// that does.
pub async fn trade_through_a_deploy(test: &Harness) {
    let approvals = start_services(test).await;
    test.service("ledger", |service| ledger(service).handle(FreeTransfers))
        .await;
    test.next_build("ledger", |service| ledger(service).handle(HeldTransfers));
    trade_with_clerk(test, approvals).await;
}

/// Deposits in a storm. Only the ledger runs, so every fault hits it.
pub async fn take_deposits(test: &Harness) {
    test.work_queue("cheques");
    test.service("ledger", ledger).await;
    test.storm(make_deposits(test)).await;
    check_books(test, ALL_DEPOSITED).await;
}

/// The ledger holds money for two transfers, and is down until their verdicts have long left the
/// stream.
pub async fn weeks_without_the_ledger(test: &Harness) {
    let mut approvals = start_services(test).await;
    let approved = start_waiting_transfer(test, 2, &mut approvals).await;
    let refused = start_waiting_transfer(test, 3, &mut approvals).await;

    test.stop("ledger");
    test.storm(async {
        test.finish(
            Transfer::Approve,
            approved.token,
            Ok(Approved(approved.cents)),
        )
        .await;
        test.finish(
            Transfer::Approve,
            refused.token,
            Err(Refused(refused.cents)),
        )
        .await;
        sleep(Duration::from_secs(3)).await;
    })
    .await;
    resolve_parked_texts(test).await;
    test.advance(15 * DAY).await;

    test.restart("ledger").await;
    test.storm(sleep(Duration::from_secs(3))).await;
    test.advance(DAY).await;
    check_books(test, 0).await;
}

async fn start_services(test: &Harness) -> Approvals {
    let (sender, approvals) = mpsc::unbounded_channel();
    let desk = Arc::new(Desk { approvals: sender });

    test.work_queue("cheques");
    test.service("teller", |service| service.handle(Teller))
        .await;
    test.service("ledger", |service| ledger(service).handle(HeldTransfers))
        .await;
    test.service("desk", move |service| service.handle_shared(desk.clone()))
        .await;
    approvals
}

async fn start_waiting_transfer(test: &Harness, cents: i64, approvals: &mut Approvals) -> Approval {
    test.start::<Transfer>(&format!("transfer-{cents}"), &Request(cents))
        .await;

    // The desk's handler may have run more than once for an earlier transfer.
    loop {
        let approval = approvals.try_recv().expect("the transfer waits");
        if approval.cents == cents {
            return approval;
        }
    }
}

async fn sleep_up_to(test: &Harness, millis: u64) {
    sleep(Duration::from_millis(test.random(millis))).await;
}

async fn trade_with_clerk(test: &Harness, mut approvals: Approvals) {
    let clerk = stream::poll_fn(|cx| approvals.poll_recv(cx))
        .for_each_concurrent(None, |approval| approve_or_refuse(test, approval));

    let business = async {
        let transfers = join_all((1..=TRANSFERS).map(|cents| make_transfer(test, cents)));
        test.storm(async { tokio::join!(biased; transfers, make_deposits(test)) })
            .await;

        // The clerk may have been given work since the storm.
        sleep(Duration::from_millis(CLERK_MILLIS)).await;
        test.quiet().await;
        resolve_parked_texts(test).await;
    };

    tokio::select! {
        biased;
        () = business => {}
        () = clerk => unreachable!("the desk keeps its end of the channel"),
    }
    check_books(test, ALL_DEPOSITED).await;
}

/// The clerk refuses one transfer in four.
async fn approve_or_refuse(test: &Harness, approval: Approval) {
    sleep_up_to(test, CLERK_MILLIS).await;
    let result = if test.random(4) == 0 {
        Err(Refused(approval.cents))
    } else {
        Ok(Approved(approval.cents))
    };
    test.finish(Transfer::Approve, approval.token, result).await;
}

/// One customer in three also cancels the transfer, which may be before it has started.
async fn make_transfer(test: &Harness, cents: i64) {
    let id = format!("transfer-{cents}");
    let start = async {
        sleep_up_to(test, 6000).await;
        // A transfer whose text is parked settles only once an operator has resolved it, after the
        // storm.
        let request = Request(cents);
        let settled = test.insist::<Transfer>(&id, &request);
        let _ = timeout(Duration::from_secs(12), settled).await;
    };
    let cancel = async {
        if test.random(3) == 0 {
            sleep_up_to(test, 8000).await;
            test.cancel::<Transfer>(&id).await;
        }
    };
    tokio::join!(biased; start, cancel);
}

async fn make_deposits(test: &Harness) {
    for id in 0..DEPOSITS {
        sleep_up_to(test, 600).await;
        let subject = if id % 2 == 0 {
            "cards.in"
        } else {
            "cheques.in"
        };
        test.publish_foreign(subject, &Deposit { id, cents: 1 << id })
            .await;
    }
}

/// An operator finds that each text whose one attempt failed did arrive.
async fn resolve_parked_texts(test: &Harness) {
    let teller = test.replica("teller").await;
    for parked in teller.parked(100).await.unwrap() {
        if !parked.error.contains("past its pivot") {
            continue;
        }
        let arrived = Resolution::Succeeded(Json::of(&Texted(0)).unwrap());
        let resolve = Action::Resolve(Target::Job(parked.job), arrived);
        let answer = test.order("teller", resolve).await;
        test.require(
            answer.is_ok(),
            format_args!("a parked text could not be resolved: {answer:?}"),
        );
    }
}

/// The account has these deposits, holds nothing, and has spent what was wired.
async fn check_books(test: &Harness, deposited: i64) {
    let expected = Account {
        deposited,
        held: 0,
        spent: test.events::<Wired>().iter().map(|wired| wired.0).sum(),
    };

    let ledger = test.replica("ledger").await;
    let found = match ledger.get::<Account>(ACCOUNT).await.unwrap() {
        Some(account) => account.value,
        None => Account::default(),
    };
    test.require(
        found == expected,
        format_args!("the books say {found:?}, and should say {expected:?}"),
    );
}
