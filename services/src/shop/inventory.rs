//! Prices an order, and holds every line of it or none.

use axum::extract::{Path, State};
use axum::routing::{get, put};
use axum::{Json, Router};
use pavane::prelude::*;
use pavane::web::Body;
use pavane::{Error, partner};

use super::flow::*;
use crate::amounts::{fit_together, transfer};
use crate::launch::Setting;
use crate::web::{found, require};

#[derive(Clone, Debug, Default, PartialEq, Entity, Serialize, Deserialize)]
#[entity("product")]
pub struct Product {
    pub price_cents: u64,
    pub available: u64,
    pub held: u64,
    pub sold: u64,
}

/// How much of one product one order holds.
#[derive(Debug, Default, Entity, Serialize, Deserialize)]
#[entity("hold")]
pub struct Hold(pub u64);

fn holds_of<'a>(lines: &'a [Line], order: &'a Call) -> impl Iterator<Item = String> + 'a {
    skus(lines).map(|sku| partner(sku, order.saga_id()))
}

pub struct Inventory;

#[pavane::handlers]
impl Inventory {
    #[step(Checkout::Reserve, complete = sell, compensate = release)]
    fn reserve(
        &self,
        order: &OrderPlaced,
        #[keys(skus(&order.lines))] products: &mut Many<Product>,
        #[keys(holds_of(&order.lines, call))] holds: &mut Many<Hold>,
        call: &Call,
    ) -> Outcome<StockReserved, StockRefused> {
        let mut total_cents = 0u128;
        for Line { sku, quantity } in &order.lines {
            // A rejection drops the holds on the lines before this one.
            let Some(product) = products[sku].as_mut() else {
                return reject(StockRefused::UnknownProduct { sku: sku.clone() });
            };
            if product.available < *quantity {
                return reject(StockRefused::OutOfStock { sku: sku.clone() });
            }
            transfer(*quantity, &mut product.available, &mut product.held)?;
            let Hold(held) = holds[partner(sku, call.saga_id())].or_default();
            *held = held.saturating_add(*quantity);
            total_cents =
                total_cents.saturating_add(u128::from(product.price_cents) * u128::from(*quantity));
        }
        Ok(StockReserved {
            customer: order.customer.clone(),
            lines: order.lines.clone(),
            total_cents,
        })
    }

    fn sell(
        &self,
        done: &StockReserved,
        #[keys(skus(&done.lines))] products: &mut Many<Product>,
        #[keys(holds_of(&done.lines, call))] holds: &mut Many<Hold>,
        call: &Call,
    ) -> Result<()> {
        end_holds(call, products, holds, |held, product| {
            transfer(held, &mut product.held, &mut product.sold)
        })
    }

    fn release(
        &self,
        done: &StockReserved,
        #[keys(skus(&done.lines))] products: &mut Many<Product>,
        #[keys(holds_of(&done.lines, call))] holds: &mut Many<Hold>,
        call: &Call,
    ) -> Result<()> {
        end_holds(call, products, holds, |held, product| {
            transfer(held, &mut product.held, &mut product.available)
        })
    }
}

/// Goes by the order's holds, and not by its event. An order whose step was resolved by hand holds nothing.
fn end_holds(
    order: &Call,
    products: &mut Many<Product>,
    holds: &mut Many<Hold>,
    end: fn(u64, &mut Product) -> Result<()>,
) -> Result<()> {
    for product in products.iter_mut() {
        if let Some(Hold(held)) = holds[partner(product.key(), order.saga_id())].take() {
            end(held, product.existing()?)?;
        }
    }
    Ok(())
}

/// Sets a product's price, and how much of it is available.
pub async fn list(
    inventory: &Service,
    sku: &str,
    price_cents: u64,
    stock: u64,
) -> Result<Product, Error> {
    let change = move |product: &mut One<Product>, cx: &mut Context| {
        cx.send(product.key(), &ProductListed { price_cents });
        let product = product.or_default();
        require(
            fit_together(&[stock, product.held, product.sold]),
            "stock is too large, with what is held and sold",
        )?;
        (product.price_cents, product.available) = (price_cents, stock);
        Ok(product.clone())
    };
    Ok(inventory.update(sku, change).await?.answer)
}

#[derive(Deserialize)]
struct Listing {
    price_cents: u64,
    stock: u64,
}

pub fn routes(inventory: Service, _: &Setting) -> Router {
    type Inventory = State<Service>;
    let set =
        async |State(inventory): Inventory, Path(sku): Path<String>, Body(it): Body<Listing>| {
            list(&inventory, &sku, it.price_cents, it.stock)
                .await
                .map(Json)
        };
    let show = async |State(inventory): Inventory, Path(sku): Path<String>| {
        found::<Product>(&inventory, &sku)
            .await
            .map(|it| Json(it.value))
    };
    let holds = async |State(inventory): Inventory, Path(sku): Path<String>| {
        let holds = inventory
            .partners::<Hold>(&sku, None, 1000)
            .await?
            .into_iter();
        Ok::<_, Error>(Json(std::collections::BTreeMap::from_iter(
            holds.map(|hold| (hold.key, hold.value)),
        )))
    };
    Router::new()
        .route("/products/{sku}", put(set).get(show))
        .route("/products/{sku}/holds", get(holds))
        .with_state(inventory)
}
