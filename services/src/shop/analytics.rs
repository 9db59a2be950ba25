//! A view that joins confirmed orders with the catalogue. It can be added at any time, and fills itself from history.

use axum::extract::{Path, State};
use axum::routing::get;
use axum::{Json, Router};
use pavane::Error;
use pavane::prelude::*;
use serde_json::json;

use super::flow::*;
use crate::launch::Setting;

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

pub fn routes(analytics: Service, _: &Setting) -> Router {
    let one = async |State(analytics): State<Service>, Path(sku): Path<String>| {
        let sales = analytics
            .view("sales")?
            .get::<ProductSales>(&sku)
            .await?
            .map(|sales| sales.value)
            .unwrap_or_default();
        Ok::<_, Error>(Json(
            json!({ "orders": sales.orders, "units": sales.units }),
        ))
    };
    let all = async |State(analytics): State<Service>| {
        let all = analytics
            .view("sales")?
            .list::<ProductSales>(None, 1000)
            .await?
            .into_iter();
        Ok::<_, Error>(Json(std::collections::BTreeMap::from_iter(
            all.map(|sales| (sales.key, sales.value)),
        )))
    };
    Router::new()
        .route("/analytics/products/{sku}", get(one))
        .route("/analytics/products", get(all))
        .with_state(analytics)
}
