//! The shop's books stay sound when an operator resolves a step that never ran.

use std::time::Duration;

use pavane::prelude::*;
use pavane::protocol::{Action, Json, Resolution, Target};
use pavane::testing::{Fault, Harness};
use pavane::{Phase, Step};
use pavane_examples::shop::flow::*;
use pavane_examples::shop::inventory::{self, Inventory, Product};
use pavane_examples::shop::orders::Orders;
use pavane_examples::shop::payments::{self, Account, Payments};
use pavane_examples::shop::shipping::Shipping;

struct Shop {
    test: Harness,
    orders: Service,
    inventory: Service,
    payments: Service,
}

fn order() -> PlaceOrder {
    PlaceOrder {
        customer: "ann".into(),
        country: "NZ".into(),
        lines: vec![Line {
            sku: "tea".into(),
            quantity: 1,
        }],
    }
}

impl Shop {
    async fn open() -> Result<Self> {
        let test = Harness::new();
        let orders = test
            .service("orders", |service| service.handle(Orders))
            .await;
        test.service("shipping", |service| service.handle(Shipping))
            .await;
        let inventory = test
            .service("inventory", |service| service.handle(Inventory))
            .await;
        let payments = test
            .service("payments", |service| service.handle(Payments))
            .await;
        inventory::set_product(&inventory, "tea", 100, 10).await?;
        payments::set_balance(&payments, "ann", 1000).await?;
        Ok(Self {
            test,
            orders,
            inventory,
            payments,
        })
    }

    /// Places an order, delays one of its steps, and meanwhile resolves that step by hand with
    /// `event`. Then it places an ordinary order, which must be confirmed.
    async fn resolve<T: Step>(
        &self,
        service: &Service,
        step: T,
        handler: &str,
        event: T::Output,
    ) -> Result<()> {
        self.test
            .inject(step, Phase::Forward, Fault::Delay(Duration::from_secs(10)));
        self.test.start::<Checkout>("by hand", &order()).await;
        self.test.quiet().await;
        let run = self
            .orders
            .saga::<Checkout>("by hand")
            .await?
            .expect("it has started")
            .token();
        let job = Target::Step(run, handler.into());
        self.test
            .order(
                service.name(),
                Action::Resolve(job, Resolution::Succeeded(Json::of(&event)?)),
            )
            .await?;
        self.test.quiet().await;

        let verdict = self.test.run::<Checkout>("ordinary", &order()).await;
        assert!(verdict.is_committed());
        Ok(())
    }
}

#[tokio::test]
async fn money_that_was_never_held_is_not_captured() -> Result<()> {
    let shop = Shop::open().await?;
    let held = PaymentHeld {
        customer: "ann".into(),
        cents: 100,
    };
    shop.resolve(&shop.payments, Checkout::Charge, "checkout.Charge", held)
        .await?;

    // Only the ordinary order has been paid for.
    let account = shop.payments.get::<Account>("ann").await?.unwrap();
    let expected = Account {
        available_cents: 900,
        held_cents: 0,
        spent_cents: 100,
    };
    assert_eq!(account.value, expected);

    let parked = shop.payments.parked(1).await?;
    assert!(parked[0].error.contains("resolved by hand"));
    Ok(())
}

#[tokio::test]
async fn stock_that_was_never_held_is_not_sold() -> Result<()> {
    let shop = Shop::open().await?;
    let reserved = StockReserved {
        customer: "ann".into(),
        lines: order().lines,
        total_cents: 100,
    };
    shop.resolve(
        &shop.inventory,
        Checkout::Reserve,
        "checkout.Reserve",
        reserved,
    )
    .await?;

    // Only the ordinary order has been sold.
    let product = shop.inventory.get::<Product>("tea").await?.unwrap();
    let expected = Product {
        price_cents: 100,
        available: 9,
        held: 0,
        sold: 1,
    };
    assert_eq!(product.value, expected);
    Ok(())
}
