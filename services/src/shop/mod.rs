//! A shop. Start with `flow.rs`, which is all that its services share.

pub mod analytics;
pub mod customers;
pub mod flow;
pub mod inventory;
pub mod notifications;
pub mod orders;
pub mod payments;
pub mod shipping;
pub mod simulation;
pub mod traffic;

use crate::launch::Part;

pub const PARTS: [Part; 7] = [
    Part {
        name: "orders",
        handlers: |service, _| {
            service
                .handle(orders::Orders)
                .emits::<flow::OrderConfirmed>()
        },
        routes: orders::routes,
    },
    Part {
        name: "inventory",
        handlers: |service, _| {
            service
                .handle(inventory::Inventory)
                .emits::<flow::ProductListed>()
        },
        routes: inventory::routes,
    },
    Part {
        name: "payments",
        handlers: |service, _| service.handle(payments::Payments),
        routes: payments::routes,
    },
    Part {
        name: "shipping",
        handlers: |service, _| service.handle(shipping::Shipping),
        routes: shipping::routes,
    },
    Part {
        name: "notifications",
        handlers: |service, _| service.handle(notifications::Mailer),
        routes: notifications::routes,
    },
    Part {
        name: "customers",
        handlers: |service, _| {
            service
                .handle(customers::Directory)
                .emits::<flow::CustomerChanged>()
        },
        routes: customers::routes,
    },
    Part {
        name: "analytics",
        handlers: |service, _| service.handle(analytics::Sales),
        routes: analytics::routes,
    },
];
