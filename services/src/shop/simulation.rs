//! The shop in a storm, and the books that must balance afterwards.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use pavane::prelude::*;
use pavane::testing::Harness;

use super::analytics::ProductSales;
use super::flow::{Checkout, PlaceOrder};
use super::inventory::Product;
use super::notifications::Mail;
use super::payments::Account;
use super::shipping::Parcel;
use super::traffic::{self, ACCOUNTS, PRODUCTS};
use crate::launch::Setting;

const CALLERS: usize = 64;

/// Starts every service, and seeds the catalogue and the accounts.
pub async fn open(shop: &Harness) {
    let setting = Setting {
        deadline: std::time::Duration::ZERO,
        url: String::new(),
    };
    for part in super::PARTS {
        let setting = setting.clone();
        shop.service(part.name, move |service| (part.handlers)(service, &setting))
            .await;
    }
    let seeded = traffic::seed(
        Some(&shop.replica("inventory").await),
        Some(&shop.replica("payments").await),
    )
    .await;
    shop.require(seeded.is_ok(), "the shop could not be seeded");
}

/// Places orders in a storm, and checks the books.
pub async fn trade(shop: &Harness, sagas: usize) {
    let orders = stream::iter(0..sagas).map(async |number| {
        let (id, order) = (
            format!("order-{number}"),
            traffic::order(|bound| shop.random(bound)),
        );
        shop.insist::<Checkout>(&id, &order)
            .await
            .is_committed()
            .then_some((id, order))
    });
    let confirmed = shop
        .storm(orders.buffer_unordered(CALLERS).collect::<Vec<_>>())
        .await;
    let audited = audit(shop, confirmed.into_iter().flatten().collect()).await;
    shop.require(
        audited.is_ok(),
        format_args!("the books could not be read: {audited:?}"),
    );
}

async fn audit(shop: &Harness, confirmed: BTreeMap<String, PlaceOrder>) -> Result<()> {
    let lines = || {
        confirmed
            .values()
            .flat_map(|order| order.lines.iter().map(move |line| (order, line)))
    };
    for (sku, price_cents, stock) in PRODUCTS {
        let sold = lines()
            .filter(|(_, line)| line.sku == sku)
            .map(|(_, line)| line.quantity)
            .sum();
        let expected = Product {
            price_cents,
            available: stock.saturating_sub(sold),
            held: 0,
            sold,
        };
        let found = shop
            .replica("inventory")
            .await
            .get(sku)
            .await?
            .map(|product| product.value);
        shop.require(
            found.as_ref() == Some(&expected),
            format_args!("{sku} is {found:?}, and should be {expected:?}"),
        );
        let counted = shop
            .replica("analytics")
            .await
            .view("sales")?
            .get::<ProductSales>(sku)
            .await?
            .map(|sales| sales.value.units);
        shop.require(
            counted == Some(sold),
            format_args!("analytics counts {counted:?} of {sku}, and {sold} were sold"),
        );
    }
    let price = |sku: &str| {
        PRODUCTS
            .iter()
            .find(|product| product.0 == sku)
            .map_or(0, |product| product.1)
    };
    for (customer, balance) in ACCOUNTS {
        let spent_cents = lines()
            .filter(|(order, _)| order.customer == customer)
            .map(|(_, line)| price(&line.sku) * line.quantity)
            .sum();
        let expected = Account {
            available_cents: balance.saturating_sub(spent_cents),
            held_cents: 0,
            spent_cents,
        };
        let found = shop
            .replica("payments")
            .await
            .get(customer)
            .await?
            .map(|account| account.value);
        shop.require(
            found.as_ref() == Some(&expected),
            format_args!("{customer} has {found:?}, and should have {expected:?}"),
        );
    }
    let parcels = shop
        .replica("shipping")
        .await
        .list::<Parcel>(None, usize::MAX)
        .await?;
    shop.require(
        parcels
            .iter()
            .map(|parcel| &parcel.key)
            .eq(confirmed.keys()),
        "the parcels are not those of the confirmed orders",
    );
    let mails = shop
        .replica("notifications")
        .await
        .list::<Mail>(None, usize::MAX)
        .await?;
    let mails = mails.iter().map(|mail| (&mail.key, mail.value.sent));
    shop.require(
        mails.eq(confirmed.keys().map(|order| (order, 1))),
        "the mails are not one for each confirmed order",
    );
    Ok(())
}
