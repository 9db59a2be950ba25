//! The steps as entity handlers. Each changes one entity in its service's store.

use std::collections::BTreeMap;

use pavane::prelude::*;

use crate::flow::*;

/// The status of one order.
#[derive(Entity, Serialize, Deserialize)]
#[entity("order")]
struct Status(String);

/// The units reserved of one product, or the cents charged to one customer.
#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("total")]
#[serde(transparent)]
struct Total {
    amount: i64,
}

pub struct Orders;

#[pavane::handlers]
impl Orders {
    #[step(Checkout::Place, complete = confirm, compensate = cancel)]
    fn place(&self, order: &Order, #[key] status: &mut One<Status>) -> Outcome<Placed> {
        status.set(Status("created".into()));
        Ok(Placed {
            order: order.clone(),
        })
    }

    fn confirm(&self, #[key] status: &mut One<Status>) {
        status.set(Status("confirmed".into()));
    }

    fn cancel(&self, #[key] status: &mut One<Status>) {
        status.set(Status("cancelled".into()));
    }
}

pub struct Inventory;

#[pavane::handlers]
impl Inventory {
    #[step(Checkout::Reserve, compensate = release)]
    fn reserve(
        &self,
        placed: &Placed,
        #[key(&placed.order.sku)] units: &mut One<Total>,
    ) -> Outcome<Reserved> {
        units.or_default().amount += placed.order.quantity;
        Ok(Reserved {
            order: placed.order.clone(),
        })
    }

    fn release(&self, reserved: &Reserved, #[key(&reserved.order.sku)] units: &mut One<Total>) {
        units.or_default().amount -= reserved.order.quantity;
    }
}

pub struct Payments;

#[pavane::handlers]
impl Payments {
    #[step(Checkout::Charge, compensate = refund)]
    fn charge(
        &self,
        reserved: &Reserved,
        #[key(&reserved.order.customer)] cents: &mut One<Total>,
    ) -> Outcome<Charged, Declined> {
        if reserved.order.decline {
            return reject(Declined {});
        }
        cents.or_default().amount += reserved.order.cents;
        Ok(Charged {
            order: reserved.order.clone(),
        })
    }

    fn refund(&self, charged: &Charged, #[key(&charged.order.customer)] cents: &mut One<Total>) {
        cents.or_default().amount -= charged.order.cents;
    }
}

pub async fn orders_by_status(orders: &Service) -> Result<BTreeMap<String, i64>> {
    let mut counts = BTreeMap::new();
    let mut after = None;
    loop {
        let page = orders.list::<Status>(after.as_deref(), 10_000).await?;
        let Some(last) = page.last() else {
            return Ok(counts);
        };
        after = Some(last.key.clone());

        for order in page {
            let Status(status) = order.value;
            *counts.entry(status).or_default() += 1;
        }
    }
}

pub async fn sum_of_totals(service: &Service) -> Result<i64> {
    let totals = service.list::<Total>(None, usize::MAX).await?;
    Ok(totals.iter().map(|total| total.value.amount).sum())
}
