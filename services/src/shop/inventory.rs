//! The `inventory` service prices an order, and holds the stock for every line of it or for none.
//!
//! It serves the step `Reserve`. Held stock is sold if the saga is committed, and becomes available
//! again if the saga is aborted. This file shows a step that changes many entities at once, and
//! entities that belong to a pair of keys.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::routing::{get, put};
use axum::{Json, Router};
use pavane::prelude::*;
use pavane::web::Body;
use pavane::{Error, partner};

use super::flow::*;
use crate::amounts::{sum_fits, transfer};
use crate::web::{LIST_LIMIT, get_or_404};

/// A product's price and stock. Its key is the SKU.
#[derive(Clone, Debug, Default, PartialEq, Entity, Serialize, Deserialize)]
#[entity("product")]
pub struct Product {
    pub price_cents: u64,
    pub available: u64,
    pub held: u64,
    pub sold: u64,
}

/// How much of one product one order holds. Its key is `partner(sku, order_id)`, which joins the
/// two so that [`Service::partners`] can list all the holds on a product.
#[derive(Debug, Default, Entity, Serialize, Deserialize)]
#[entity("hold")]
#[serde(transparent)]
pub struct Hold {
    pub quantity: u64,
}

fn hold_keys(lines: &[Line], order_id: &str) -> Vec<String> {
    skus(lines).map(|sku| partner(sku, order_id)).collect()
}

pub struct Inventory;

#[pavane::handlers]
impl Inventory {
    /// Holds the stock. Pavane loads the entities that `#[keys]` names before it calls this, and
    /// no other handler can change them in between.
    #[step(Checkout::Reserve, complete = sell, compensate = release)]
    fn reserve(
        &self,
        order: &OrderPlaced,
        #[keys(skus(&order.lines))] products: &mut Many<Product>,
        #[keys(hold_keys(&order.lines, call.saga_id()))] holds: &mut Many<Hold>,
        call: &Call,
    ) -> Outcome<StockReserved, StockRefused> {
        let mut total_cents: u128 = 0;

        for line in &order.lines {
            let sku = &line.sku;

            // A rejection drops everything that the handler has written, so the earlier lines
            // need no cleaning up.
            let Some(product) = products[sku].as_mut() else {
                return reject(StockRefused::UnknownProduct { sku: sku.clone() });
            };
            if product.available < line.quantity {
                return reject(StockRefused::OutOfStock { sku: sku.clone() });
            }
            transfer(line.quantity, &mut product.available, &mut product.held)?;

            // Several lines may name the same product, and then they share one hold.
            let hold = holds[partner(sku, call.saga_id())].or_default();
            hold.quantity = hold.quantity.saturating_add(line.quantity);

            // The product of two `u64` always fits in a `u128`.
            let line_cents = u128::from(product.price_cents) * u128::from(line.quantity);
            total_cents = total_cents.saturating_add(line_cents);
        }

        Ok(StockReserved {
            customer: order.customer.clone(),
            lines: order.lines.clone(),
            total_cents,
        })
    }

    /// Runs once the saga is committed, and is given the event that `reserve` returned.
    ///
    /// The quantities come from the holds, and not from that event. If an operator resolved the
    /// step by hand, there is an event although `reserve` never ran and nothing is held.
    fn sell(
        &self,
        reserved: &StockReserved,
        #[keys(skus(&reserved.lines))] products: &mut Many<Product>,
        #[keys(hold_keys(&reserved.lines, call.saga_id()))] holds: &mut Many<Hold>,
        call: &Call,
    ) -> Result<()> {
        for product in products.iter_mut() {
            // Taking the value out of an entity deletes the entity.
            if let Some(hold) = holds[partner(product.key(), call.saga_id())].take() {
                let product = product.existing()?;
                transfer(hold.quantity, &mut product.held, &mut product.sold)?;
            }
        }
        Ok(())
    }

    /// Runs if the saga is aborted after `reserve` succeeded. Like `sell`, it goes by the holds.
    fn release(
        &self,
        reserved: &StockReserved,
        #[keys(skus(&reserved.lines))] products: &mut Many<Product>,
        #[keys(hold_keys(&reserved.lines, call.saga_id()))] holds: &mut Many<Hold>,
        call: &Call,
    ) -> Result<()> {
        for product in products.iter_mut() {
            if let Some(hold) = holds[partner(product.key(), call.saga_id())].take() {
                let product = product.existing()?;
                transfer(hold.quantity, &mut product.held, &mut product.available)?;
            }
        }
        Ok(())
    }
}

/// Sets a product's price, and how much of it is available.
pub async fn set_product(
    inventory: &Service,
    sku: &str,
    price_cents: u64,
    stock: u64,
) -> Result<Product, Error> {
    // `update` changes an entity from outside any saga. The change and its event commit together,
    // and neither is kept if the closure returns an error.
    let change = move |product: &mut One<Product>, cx: &mut Context| {
        cx.send(product.key(), &ProductListed { price_cents });

        let product = product.or_default();
        if !sum_fits(&[stock, product.held, product.sold]) {
            let problem = "stock is too large, with what is held and sold";
            return Err(Error::Invalid(problem.to_owned()).into());
        }
        product.price_cents = price_cents;
        product.available = stock;
        Ok(product.clone())
    };

    let updated = inventory.update(sku, change).await?;
    Ok(updated.answer)
}

pub fn routes(inventory: Service) -> Router {
    Router::new()
        .route("/products/{sku}", put(put_product).get(get_product))
        .route("/products/{sku}/holds", get(get_holds))
        .with_state(inventory)
}

#[derive(Deserialize)]
struct Listing {
    price_cents: u64,
    stock: u64,
}

async fn put_product(
    State(inventory): State<Service>,
    Path(sku): Path<String>,
    Body(listing): Body<Listing>,
) -> Result<Json<Product>, Error> {
    let product = set_product(&inventory, &sku, listing.price_cents, listing.stock).await?;
    Ok(Json(product))
}

async fn get_product(
    State(inventory): State<Service>,
    Path(sku): Path<String>,
) -> Result<Json<Product>, Error> {
    let product = get_or_404::<Product>(&inventory, &sku).await?;
    Ok(Json(product.value))
}

/// The holds on a product, by the id of the order.
async fn get_holds(
    State(inventory): State<Service>,
    Path(sku): Path<String>,
) -> Result<Json<BTreeMap<String, Hold>>, Error> {
    let mut by_order = BTreeMap::new();
    for hold in inventory.partners::<Hold>(&sku, None, LIST_LIMIT).await? {
        by_order.insert(hold.key, hold.value);
    }
    Ok(Json(by_order))
}
