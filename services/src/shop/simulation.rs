//! Runs the shop in Pavane's simulator, and checks afterwards that its books balance.
//!
//! The simulator checks Pavane's own promises by itself. This file shows how to add the invariants
//! of a business: stock, money, parcels and mails must all agree with the confirmed orders.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use pavane::prelude::*;
use pavane::testing::Harness;

use super::SERVICES;
use super::analytics::ProductSales;
use super::flow::{Checkout, PlaceOrder};
use super::inventory::Product;
use super::notifications::Mail;
use super::payments::Account;
use super::shipping::Parcel;
use super::traffic::{self, ACCOUNTS, PRODUCTS};
use crate::launch::Settings;

/// How many orders are in flight at once.
const CALLERS: usize = 64;

/// The orders whose sagas were committed, by id.
type ConfirmedOrders = BTreeMap<String, PlaceOrder>;

/// Starts every service, and seeds the catalogue and the accounts.
pub async fn start_services(shop: &Harness) {
    for spec in SERVICES {
        // The harness calls this closure again whenever it restarts a replica.
        let add_handlers = move |builder| (spec.handlers)(builder, &Settings::default());
        shop.service(spec.name, add_handlers).await;
    }

    let seeded = seed(shop).await;
    shop.require(seeded.is_ok(), "the shop could not be seeded");
}

async fn seed(shop: &Harness) -> Result<()> {
    let inventory = shop.replica("inventory").await;
    let payments = shop.replica("payments").await;
    traffic::seed_products(&inventory).await?;
    traffic::seed_accounts(&payments).await
}

/// Places orders while faults strike, and then checks the books.
pub async fn place_orders_and_check(shop: &Harness, count: usize) {
    // `storm` injects faults for as long as the work runs, and then lets everything heal.
    let confirmed = shop.storm(place_orders(shop, count)).await;

    if let Err(error) = check_books(shop, &confirmed).await {
        shop.require(false, format!("the books could not be read: {error}"));
    }
}

async fn place_orders(shop: &Harness, count: usize) -> ConfirmedOrders {
    let mut results = stream::iter(0..count)
        .map(|number| place_order(shop, number))
        .buffer_unordered(CALLERS);

    let mut confirmed = ConfirmedOrders::new();
    while let Some(result) = results.next().await {
        if let Some((id, order)) = result {
            confirmed.insert(id, order);
        }
    }
    confirmed
}

/// Returns the order with its id if it was confirmed.
async fn place_order(shop: &Harness, number: usize) -> Option<(String, PlaceOrder)> {
    let id = format!("order-{number}");
    let order = traffic::random_order(|bound| shop.random(bound));

    // `insist` repeats the request through any crash, until it hears that the saga has settled.
    let verdict = shop.insist::<Checkout>(&id, &order).await;
    if verdict.is_committed() {
        Some((id, order))
    } else {
        None
    }
}

async fn check_books(shop: &Harness, confirmed: &ConfirmedOrders) -> Result<()> {
    check_products(shop, confirmed).await?;
    check_accounts(shop, confirmed).await?;
    check_parcels(shop, confirmed).await?;
    check_mails(shop, confirmed).await
}

/// Nothing is still held, and `inventory` and `analytics` both count exactly what was sold.
async fn check_products(shop: &Harness, confirmed: &ConfirmedOrders) -> Result<()> {
    for seed in PRODUCTS {
        let sku = seed.sku;
        let sold = confirmed.values().map(|order| units_of(sku, order)).sum();
        let expected = Product {
            price_cents: seed.price_cents,
            available: seed.stock.saturating_sub(sold),
            held: 0,
            sold,
        };

        let inventory = shop.replica("inventory").await;
        let found = inventory.get(sku).await?.map(|product| product.value);
        shop.require(
            found.as_ref() == Some(&expected),
            format!("{sku} is {found:?}, and should be {expected:?}"),
        );

        let analytics = shop.replica("analytics").await;
        let sales = analytics.view("sales")?.get::<ProductSales>(sku).await?;
        let counted = sales.map(|sales| sales.value.units);
        shop.require(
            counted == Some(sold),
            format!("analytics counts {counted:?} of {sku}, and {sold} were sold"),
        );
    }
    Ok(())
}

/// Nothing is still held, and each customer has paid for exactly their confirmed orders.
async fn check_accounts(shop: &Harness, confirmed: &ConfirmedOrders) -> Result<()> {
    for seed in ACCOUNTS {
        let customer = seed.customer;
        let spent_cents = confirmed
            .values()
            .filter(|order| order.customer == customer)
            .map(total_cents)
            .sum();
        let expected = Account {
            available_cents: seed.balance_cents.saturating_sub(spent_cents),
            held_cents: 0,
            spent_cents,
        };

        let payments = shop.replica("payments").await;
        let found = payments.get(customer).await?.map(|account| account.value);
        shop.require(
            found.as_ref() == Some(&expected),
            format!("{customer} has {found:?}, and should have {expected:?}"),
        );
    }
    Ok(())
}

async fn check_parcels(shop: &Harness, confirmed: &ConfirmedOrders) -> Result<()> {
    let shipping = shop.replica("shipping").await;
    let parcels = shipping.list::<Parcel>(None, usize::MAX).await?;

    let shipped_orders = parcels.iter().map(|parcel| &parcel.key);
    shop.require(
        shipped_orders.eq(confirmed.keys()),
        "the parcels are not those of the confirmed orders",
    );
    Ok(())
}

async fn check_mails(shop: &Harness, confirmed: &ConfirmedOrders) -> Result<()> {
    let notifications = shop.replica("notifications").await;
    let mails = notifications.list::<Mail>(None, usize::MAX).await?;

    let mailed_orders = mails.iter().map(|mail| &mail.key);
    let each_sent_once = mails.iter().all(|mail| mail.value.sent == 1);
    shop.require(
        mailed_orders.eq(confirmed.keys()) && each_sent_once,
        "the mails are not one for each confirmed order",
    );
    Ok(())
}

/// How many units of one product an order has, over all its lines.
fn units_of(sku: &str, order: &PlaceOrder) -> u64 {
    let lines = order.lines.iter().filter(|line| line.sku == sku);
    lines.map(|line| line.quantity).sum()
}

fn total_cents(order: &PlaceOrder) -> u64 {
    PRODUCTS
        .iter()
        .map(|product| product.price_cents * units_of(product.sku, order))
        .sum()
}
