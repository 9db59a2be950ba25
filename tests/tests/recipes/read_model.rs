//! Keeps a read model that is built from other services' events.

use axum::Json;
use axum::extract::{Path, State};
use pavane::Error;
use pavane::prelude::*;

#[derive(Event, Serialize, Deserialize)]
#[event("inventory.sold")]
pub struct Sold {
    sku: String,
    units: u64,
}

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("product_sales")]
struct ProductSales {
    units: u64,
}

struct Sales;

#[pavane::view("sales")]
impl Sales {
    #[on]
    fn add(&self, sold: &Sold, #[key(&sold.sku)] sales: &mut One<ProductSales>) -> Result<()> {
        let sales = sales.or_default();
        let Some(units) = sales.units.checked_add(sold.units) else {
            return fatal("the count would be too large");
        };
        sales.units = units;
        Ok(())
    }
}

/// A route of the service that was given `.handle(Sales)`.
async fn units_sold(
    State(reports): State<Service>,
    Path(sku): Path<String>,
) -> Result<Json<u64>, Error> {
    let sales = reports.view("sales")?.get::<ProductSales>(&sku).await?;
    Ok(Json(sales.map_or(0, |sales| sales.value.units)))
}

mod tests {
    use pavane::testing::Harness;

    use super::*;

    fn pens(units: u64) -> Sold {
        let sku = "pen".into();
        Sold { sku, units }
    }

    async fn pens_sold(reports: &Service) -> Result<u64> {
        let Json(units) = units_sold(State(reports.clone()), Path("pen".into())).await?;
        Ok(units)
    }

    #[tokio::test]
    async fn a_view_that_is_added_later_counts_earlier_events_too_and_each_once() -> Result<()> {
        let test = Harness::new();
        let inventory = test.service("inventory", |service| service).await;
        test.service("reports", |service| service).await;
        inventory.emit(&pens(2)).await?;
        test.quiet().await;

        let reports = test
            .service("reports", |service| service.handle(Sales))
            .await;
        let latest = inventory.emit(&pens(3)).await?;
        reports.view("sales")?.seen(latest).await?;
        assert_eq!(pens_sold(&reports).await?, 5);

        test.redeliver_all().await;
        test.quiet().await;
        assert_eq!(pens_sold(&reports).await?, 5);
        Ok(())
    }
}
