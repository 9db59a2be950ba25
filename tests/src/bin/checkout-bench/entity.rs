//! The steps as entity handlers.

use std::collections::BTreeMap;

use pavane::prelude::*;

use crate::flow::*;

#[derive(Entity, Serialize, Deserialize)]
#[entity("order")]
struct Status(String);

#[derive(Default, Entity, Serialize, Deserialize)]
#[entity("total")]
struct Total(i64);

pub struct Orders;

#[pavane::handlers]
impl Orders {
    #[step(Checkout::Place, complete = confirm, compensate = cancel)]
    fn place(&self, order: &Order, #[key] status: &mut One<Status>) -> Outcome<Placed> {
        status.set(Status("created".into()));
        Ok(Placed(order.clone()))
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
        #[key(&placed.0.sku)] reserved: &mut One<Total>,
    ) -> Outcome<Reserved> {
        reserved.or_default().0 += placed.0.quantity;
        Ok(Reserved(placed.0.clone()))
    }

    fn release(&self, done: &Reserved, #[key(&done.0.sku)] reserved: &mut One<Total>) {
        reserved.or_default().0 -= done.0.quantity;
    }
}

pub struct Payments;

#[pavane::handlers]
impl Payments {
    #[step(Checkout::Charge, compensate = refund)]
    fn charge(
        &self,
        order: &Reserved,
        #[key(&order.0.customer)] charged: &mut One<Total>,
    ) -> Outcome<Charged, Declined> {
        if order.0.decline {
            return reject(Declined {});
        }
        charged.or_default().0 += order.0.cents;
        Ok(Charged(order.0.clone()))
    }

    fn refund(&self, done: &Charged, #[key(&done.0.customer)] charged: &mut One<Total>) {
        charged.or_default().0 -= done.0.cents;
    }
}

/// The counts of orders by status, or the sum of the service's totals under `name`.
pub async fn totals(service: &Service, name: Option<&str>) -> Result<BTreeMap<String, i64>> {
    let (mut totals, mut after) = (BTreeMap::new(), None);
    if let Some(name) = name {
        totals.insert(
            name.into(),
            service
                .list::<Total>(None, usize::MAX)
                .await?
                .iter()
                .map(|total| total.value.0)
                .sum(),
        );
    }
    loop {
        let page = service.list::<Status>(after.as_deref(), 10_000).await?;
        let Some(last) = page.last() else {
            return Ok(totals);
        };
        after = Some(last.key.clone());
        page.into_iter()
            .for_each(|order| *totals.entry(order.value.0).or_default() += 1);
    }
}
