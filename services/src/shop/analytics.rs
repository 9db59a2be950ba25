//! The `analytics` service counts the sales of each product.
//!
//! It has no step in the saga. This file shows a view: a read model that gets each event once, in
//! the order of the stream. This view joins the events of two other services. A view can be added
//! at any time, and fills itself from the events that were published before it existed.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use pavane::Error;
use pavane::prelude::*;
use serde_json::{Value, json};

use super::flow::*;
use crate::web::LIST_LIMIT;

/// What one product has sold in confirmed orders. Its key is the SKU.
#[derive(Debug, Default, Entity, Serialize, Deserialize)]
#[entity("product_sales")]
pub struct ProductSales {
    pub price_cents: Option<u64>,
    pub orders: u64,
    pub units: u64,
}

pub struct Sales;

#[pavane::view("sales")]
impl Sales {
    /// A bare `#[key]` is the key that the event was sent with, which here is the SKU.
    #[on]
    fn listed(&self, listed: &ProductListed, #[key] sales: &mut One<ProductSales>) {
        sales.or_default().price_cents = Some(listed.price_cents);
    }

    #[on]
    fn confirmed(
        &self,
        order: &OrderConfirmed,
        #[keys(skus(&order.lines))] sales: &mut Many<ProductSales>,
    ) {
        // `Many` holds each key once, so a product that is on several lines counts as one order.
        for product in sales.iter_mut() {
            let product = product.or_default();
            product.orders = product.orders.saturating_add(1);
        }
        for line in &order.lines {
            let product = sales[&line.sku].or_default();
            product.units = product.units.saturating_add(line.quantity);
        }
    }
}

pub fn routes(analytics: Service) -> Router {
    Router::new()
        .route("/analytics/products/{sku}", get(get_product_sales))
        .route("/analytics/products", get(get_all_sales))
        .with_state(analytics)
}

async fn get_product_sales(
    State(analytics): State<Service>,
    Path(sku): Path<String>,
) -> Result<Json<Value>, Error> {
    let view = analytics.view("sales")?;
    let sales = match view.get::<ProductSales>(&sku).await? {
        Some(sales) => sales.value,
        None => ProductSales::default(),
    };

    let body = json!({ "orders": sales.orders, "units": sales.units });
    Ok(Json(body))
}

async fn get_all_sales(
    State(analytics): State<Service>,
) -> Result<Json<BTreeMap<String, ProductSales>>, Error> {
    let view = analytics.view("sales")?;

    let mut by_sku = BTreeMap::new();
    for sales in view.list::<ProductSales>(None, LIST_LIMIT).await? {
        by_sku.insert(sales.key, sales.value);
    }
    Ok(Json(by_sku))
}
